"""What the detector found in each image, and the released new tags that point to it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pybase64

from vlfast.data.files.documents import read_entries, read_lines
from vlfast.data.files.pickles import load_plain
from vlfast.data.sources import VISUAL_GENOME_CLASSES
from vlfast.errors import InputError
from vlfast.vcr.annotations import CHOICES, NewTags, Question, image_number

TSV_LAYOUT = (
    "A row is an image number, a count, and base64 of that many little-endian int64 class ids, "
    "separated by tabs, in a UTF-8 file with no header."
)
TEST_NAMES = ("new_tag_features_light_weight_test.tsv", "new_tag_features_light_weight_test_.tsv")

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Matches = dict[_Index, Annotated[list[_Index], msgspec.Meta(min_length=1)]]
_PerChoice = Annotated[list[_Matches], msgspec.Meta(min_length=CHOICES, max_length=CHOICES)]


def locate(path: Path) -> Path:
    """The file that `--detections` means. The test split's was released with a stray underscore."""
    if path.name in TEST_NAMES and not path.exists():
        return next(filter(Path.exists, map(path.with_name, TEST_NAMES)), path)
    return path


class Detections:
    """The class of each detection, for every image that the questions ask about."""

    def __init__(self, path: Path, questions: Sequence[Question]) -> None:
        self.path = path = locate(path)
        listed: dict[int, list[int]] = {}
        for number, line in read_lines(path):
            if fields := [field.strip('"') for field in line.decode(errors="replace").split()]:
                try:
                    image, classes = _parse_row(fields)
                except (ValueError, InputError) as error:
                    raise InputError(
                        f"{path}, line {number}, {line[:30]!r}: {str(error).rstrip('.')}. "
                        + TSV_LAYOUT
                    ) from None
                if listed.setdefault(image, classes) != classes:
                    raise InputError(
                        f"{path}, line {number}: image {image} comes twice, with different "
                        "detections. Each split numbers its images from 0: keep their files apart."
                    )
        for question in questions:
            if question.image not in listed:
                raise InputError(
                    f"{path} has no row for image {question.img_id}, of question "
                    f"{question.annot_id}. Give the complete file of this split."
                )
        self.classes = {question.image: listed[question.image] for question in questions}

    def labels(self, vocabulary: Path, visual_genome: bool) -> dict[int, list[str]]:
        names = read_vocabulary(vocabulary)
        if visual_genome and len(names) != VISUAL_GENOME_CLASSES:
            raise InputError(
                f"{vocabulary} has {len(names):,} lines, but the released detector's "
                f"objects_vocab.txt has {VISUAL_GENOME_CLASSES:,}, with no header or background "
                "class. Give that file, or name your own detector with --feature-source."
            )
        for image, classes in self.classes.items():
            if classes and max(classes) >= len(names):
                raise InputError(
                    f"{self.path}: image {image} has class {max(classes)}, but {vocabulary} has "
                    f"{len(names):,} lines. Give the vocabulary whose line k, from 0, is class k."
                )
        return {image: [names[k] for k in classes] for image, classes in self.classes.items()}


def read_vocabulary(path: Path) -> list[str]:
    """Each line's label: the first of its synonyms."""
    return [re.split("[,\t]", entry)[0].strip('" ').lower() for entry in read_entries(path)]


def read_released_tags(
    folder: Path,
    questions: Sequence[Question],
    counts: Mapping[int, int],
    detections: Detections | None,
) -> list[list[NewTags]]:
    """The new tags of each question's `sentences`. `counts` has each image's detections."""
    kinds = {"question": _Matches, "answer": _PerChoice, "rationale": _PerChoice}
    files = {
        (path := folder / f"{kind}_annotid2detidx.pkl"): _read_pickle(path, dict[str, schema])  # type: ignore[valid-type]
        for kind, schema in kinds.items()
    }
    tags = []
    for question in questions:
        for path, content in files.items():
            if question.annot_id not in content:
                raise InputError(
                    f"{path} has no question {question.annot_id}. Give this split's folder, or "
                    "find the tags afresh with --detections and --object-vocab."
                )
        asked, answers, rationales = (content[question.annot_id] for content in files.values())
        tags.append([asked, *answers, *rationales])
        classes = detections.classes[question.image] if detections else None
        for sentence, matches in zip(question.sentences, tags[-1], strict=True):
            for position, found in matches.items():
                if position >= len(sentence) or not isinstance(sentence[position], str):
                    problem = f"token {position} of {sentence} is not a word"
                elif max(found) >= counts[question.image]:
                    problem = f"its image has no detection {max(found)}"
                elif classes and len({classes[detection] for detection in found}) > 1:
                    problem = f"detections {found} are not of one class"
                else:
                    continue
                raise InputError(
                    f"The new tags in {folder} do not fit question {question.annot_id}: {problem}. "
                    "Use the unedited annotations, detections and features of the same split."
                )
    return tags


def _parse_row(fields: list[str]) -> tuple[int, list[int]]:
    image, count, encoded = [*fields, "", ""][:3]
    if len(fields) != (2 if count == "0" else 3):
        raise ValueError(f"it has {len(fields)} columns")
    number = image_number(image)
    classes = np.frombuffer(pybase64.b64decode(encoded, validate=True), "<i8").tolist()
    if len(classes) != float(count):
        raise ValueError(f"it counts {count} detections but lists {len(classes)}")
    if min(classes, default=0) < 0:
        raise ValueError("it has a negative class id")
    return number, classes


def _read_pickle(path: Path, schema: Any) -> Any:
    try:
        return msgspec.convert(load_plain(path.read_bytes()), schema)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. --tag-pickles is a folder such as "
            "val_pickles_first_sense_match."
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} is not a pickle of plain new tags: {error}. Fetch it again, or find the tags "
            "afresh with --detections and --object-vocab."
        ) from None
