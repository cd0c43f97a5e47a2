"""VCR's image folder: each question names an image, and a JSON file of its boxes and polygons."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import progress, say
from vlfast.data.features.boxes import check_boxes
from vlfast.data.files.documents import listing, read_json, read_json_lines
from vlfast.errors import InputError
from vlfast.vcr.annotations import Question
from vlfast.vcr.cnn.extraction import Scene
from vlfast.vcr.cnn.pictures import Boxes
from vlfast.vision.images import load_image

PATHS = "With --images, each question needs img_fn and metadata_fn: paths below that folder."
LAYOUT = (
    'It must be {"boxes": [[x1, y1, x2, y2, confidence]], "segms": [[[[x, y]]]]}, with a box and a '
    "list of polygons for each of the question's objects, in the image's pixels."
)


class _Paths(msgspec.Struct, gc=False):
    img_fn: str
    metadata_fn: str


class _Boxes(msgspec.Struct, gc=False):
    boxes: list[Annotated[list[float], msgspec.Meta(min_length=4, max_length=5)]]
    width: float | None = None
    height: float | None = None


class _Outlines(_Boxes, gc=False):
    segms: list[list[list[tuple[float, float]]] | None] | None = None


@dataclass(frozen=True)
class _Entry:
    question: Question  # the first about the image
    image: Path
    metadata: Path

    def check(self, boxes: Boxes, width: float, height: float) -> None:
        try:
            check_boxes(boxes, width, height)
        except InputError as error:
            raise InputError(
                f"{self.metadata}, for {self.image} of question {self.question.annot_id}: {error}"
            ) from None


class ImageFiles:
    """Checks at once that every file is there, and that the metadata fit the questions."""

    def __init__(
        self, folder: Path, annotations: Path, questions: Sequence[Question], polygons: bool
    ) -> None:
        self._schema = _Outlines if polygons else _Boxes  # the polygons are most of a file
        self._entries = _entries(folder, annotations, questions)
        self.paths = {number: entry.image for number, entry in self._entries.items()}
        files = [path for entry in self._entries.values() for path in (entry.image, entry.metadata)]
        if missing := [path for path in files if not path.is_file()]:
            raise InputError(
                f"{folder} lacks {len(missing):,} of the {len(files):,} files that {annotations} "
                f"names: {listing(missing, 5)}. Give --images the unpacked vcr1images folder."
            )
        stamps = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
        self.stamps: NDArray[np.int64] = np.array(stamps).reshape(-1, 4)  # a row an image

        bare = 0
        with progress("Checking metadata", len(self._entries), "images") as advance:
            for entry in self._entries.values():
                bare += self._read(entry)[2].count([])
                advance()
        if polygons and bare:
            say(f"{bare:,} objects have no polygon of three points or more: their masks are empty.")

    def load(self, number: int) -> Scene:
        """Safe on several threads at once."""
        entry = self._entries[number]
        (stated, boxes, polygons), image = self._read(entry), load_image(entry.image)
        height, width, _ = image.shape
        if stated.width not in (None, width) or stated.height not in (None, height):
            problem = f"describes one of {stated.width or width:g}x{stated.height or height:g}"
            raise InputError(
                f"{entry.image}, of question {entry.question.annot_id}, is {width}x{height} when "
                f"upright, but {entry.metadata} {problem}. Give the image on which the boxes were "
                "drawn, neither resized nor turned."
            )
        entry.check(boxes, width, height)
        return Scene(image, boxes, polygons)

    def _read(self, entry: _Entry) -> tuple[_Boxes, Boxes, list[list[list[tuple[float, float]]]]]:
        stated, count = read_json(entry.metadata, self._schema, LAYOUT), len(entry.question.objects)
        with np.errstate(over="ignore"):
            boxes = np.array([box[:4] for box in stated.boxes], np.float32).reshape(-1, 4)
        outlines = getattr(stated, "segms", None) or [None] * count
        sound = np.isfinite(boxes).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1)
        if len(boxes) != count:
            problem = f"has {len(boxes)} boxes for {count} objects"
        elif len(outlines) != count:
            problem = f"has {len(outlines)} lists of polygons for {count} objects"
        elif not sound.all():
            problem = f"has the box {stated.boxes[sound.argmin()]}, which is not two corners"
        else:
            if stated.width and stated.height:
                entry.check(boxes, stated.width, stated.height)
            return stated, boxes, [[p for p in own or () if len(p) >= 3] for own in outlines]
        raise InputError(
            f"{entry.metadata}, of question {entry.question.annot_id}, {problem}. {LAYOUT}"
        )


def _entries(folder: Path, annotations: Path, questions: Sequence[Question]) -> dict[int, _Entry]:
    """By image number, in the order of first appearance."""
    entries: dict[int, _Entry] = {}
    named: dict[int, _Paths] = {}
    lines = read_json_lines(annotations, _Paths, PATHS)
    for question, (line, paths) in zip(questions, lines, strict=True):
        if named.setdefault(number := question.image, paths) != paths:
            raise InputError(
                f"{annotations}, line {line}: question {question.annot_id} names other files than "
                f"{entries[number].question.annot_id}, which is about the same image, "
                f"{question.img_id}. Give different images different numbers."
            )
        if number not in entries:
            names = (name.strip().replace("\\", "/") for name in (paths.img_fn, paths.metadata_fn))
            entries[number] = _Entry(question, *(folder / name for name in names))
    return entries
