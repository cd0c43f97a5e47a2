"""Captions or questions to a split: one sample an image, and one item a sentence about it.

Samples ascend by image id. For Conceptual Captions that is a hash, so each shard is a random draw.
Those from WebDataset tars keep the tars' order.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.features.stored import Members, RegionSource
from vlfast.data.manifest import MANIFEST, Manifest
from vlfast.data.samples import Sample, encode
from vlfast.data.sharding import word_pieces, write_samples
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.workers import in_order, slices
from vlfast.data.writer import SplitWriter, write_split
from vlfast.errors import InputError
from vlfast.pretrain.answers import ANNOTATORS, TYPES, common_answers, normalise, read_answers
from vlfast.pretrain.captions import read_captions
from vlfast.pretrain.questions import Annotation, read_annotations, read_questions
from vlfast.pretrain.settings import CC, LEAST_CONSENSUS, TABLE, VQA
from vlfast.vision.flags import CaptionFlags, RegionFlags
from vlfast.vision.regions import open_regions

LABELLED_AT_ONCE = 8192  # questions


def shard_cc(
    captions: Path,
    out: Path,
    split: str,
    tokenizer: Tokenizer,
    regions: RegionFlags,
    overwrite: bool = False,
) -> None:
    """Writes the split `out/split`, without the rows that have no image."""
    with write_split(out, split, overwrite, {"--captions": captions}) as writer:
        given = read_captions(captions)
        source = _open(regions, given.image_ids[~given.ambiguous], skip_missing=True)
        rows = np.flatnonzero(np.isin(given.image_ids, source.image_ids))
        ambiguous = int(given.ambiguous.sum())
        missing = len(given.texts) - len(rows) - ambiguous
        details = {"rows_without_image": missing, "rows_with_shared_id": ambiguous}
        texts = [given.texts[row] for row in rows.tolist()]
        manifest = _write(writer, CC, source, given.image_ids[rows], texts, tokenizer, {}, details)
    say(
        f"Wrote {out / split}: {len(rows):,} captions of {manifest.samples:,} images, "
        f"{manifest.feature_width}-wide features. Skipped {missing:,} rows with no image, and "
        f"{ambiguous:,} whose id another URL has too."
    )


def shard_webdataset(
    out: Path, split: str, tokenizer: Tokenizer, regions: CaptionFlags, overwrite: bool = False
) -> None:
    """As `shard_cc`, from pictures with their captions in the tars of `regions.webdataset`."""
    from vlfast.vision.tars import NO_PICTURE, TarFeatures

    with write_split(out, split, overwrite, {}) as writer:  # which resumes by the tars' content
        source = TarFeatures(regions, regions.webdataset)
        image_ids, texts = np.asarray(source.caption_images), source.captions
        details = {"rows_without_image": source.skipped[NO_PICTURE], "rows_with_shared_id": 0}
        manifest = _write(writer, CC, source, image_ids, texts, tokenizer, {}, details)
    say(
        f"Wrote {out / split}: {len(texts):,} captions of {manifest.samples:,} images, "
        f"{manifest.feature_width}-wide features."
    )


def shard_vqa(
    questions: Sequence[Path],
    out: Path,
    split: str,
    tokenizer: Tokenizer,
    regions: RegionFlags,
    annotations: Sequence[Path] = (),
    answers: Path | None = None,
    hold_out: int = 0,
    overwrite: bool = False,
) -> None:
    """Writes the split `out/split`. With `hold_out`, the last file's highest ids go to `val`."""
    if not questions:
        raise InputError("Give --questions at least one file.")
    if hold_out and split == "val":
        raise InputError("--hold-out writes val beside another split. Pass --split train.")
    inputs = {"--questions": questions, "--annotations": annotations}
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(write_split(out, name, overwrite, inputs))
            for name in ([split, "val"] if hold_out else [split])
        }
        files = read_questions(questions)
        every = [one for file in files for one in sorted(file, key=lambda one: one.question_id)]
        if not 0 <= hold_out < len(files[-1]):
            raise InputError(
                f"--hold-out must be from 0 to below the {len(files[-1]):,} questions of "
                f"{questions[-1]}, not {hold_out}."
            )
        votes = read_annotations(annotations, every) if annotations else {}
        details = _answer_list(answers, votes, None if split == "train" else out / "train")
        parts = every[: len(every) - hold_out], every[len(every) - hold_out :]
        image_ids = [np.array([one.image_id for one in part], np.int64) for part in parts]
        sources = [_open(regions, ids) for ids in image_ids[: len(writers)]]

        notes = []
        for name, part, ids, source in zip(writers, parts, image_ids, sources, strict=False):
            columns = {"question_id": np.array([one.question_id for one in part], np.int64)}
            if votes:
                columns |= _labels([votes[one.question_id] for one in part], details["answers"])
            texts = [one.question for one in part]
            manifest = _write(writers[name], VQA, source, ids, texts, tokenizer, columns, details)
            labels = "no annotations"
            if votes:
                share = (columns["votes"] >= 0).any(1).mean()
                labels = f"{share:.1%} answered by one of {len(details['answers']):,} answers"
            notes.append(
                f"Wrote {out / name}: {len(part):,} questions on {manifest.samples:,} images, "
                f"{labels}, {manifest.feature_width}-wide features."
            )
    say("\n".join(notes))


def _answer_list(
    path: Path | None, votes: Mapping[int, Annotation], train: Path | None
) -> dict[str, Any]:
    """The user's list, or else that of the `train` split, or else the annotations' own."""
    if path:
        return {"answers": read_answers(path), "built_answers": False}
    if train and (train / MANIFEST).is_file() and (before := Manifest.read(train)).method == VQA:
        return before.details
    answers = common_answers((v.multiple_choice_answer for v in votes.values()), LEAST_CONSENSUS)
    if votes and not answers:
        raise InputError(
            f"No answer is the consensus on {LEAST_CONSENSUS} questions or more. Give a list of "
            "answers with --answers."
        )
    return {"answers": answers, "built_answers": True}


def _labels(annotations: list[Annotation], answers: list[str]) -> dict[str, NDArray[Any]]:
    """Each person's answer as its class, or -1 if it is not in the list."""
    classes = {normalise(answer): label for label, answer in enumerate(answers)}
    label = functools.cache(lambda answer: classes.get(normalise(answer), -1))

    def votes(part: slice) -> NDArray[np.int32]:
        labels = [label(vote.answer) for one in annotations[part] for vote in one.answers]
        return np.array(labels, np.int32).reshape(-1, ANNOTATORS)

    kinds = {name: kind for kind, name in enumerate(TYPES)}
    return {
        "votes": np.vstack(list(in_order(votes, slices(len(annotations), LABELLED_AT_ONCE)))),
        "answer_type": np.array(
            [kinds.get(one.answer_type, kinds["other"]) for one in annotations], np.int8
        ),
    }


def _open(
    regions: RegionFlags, image_ids: NDArray[np.int64], skip_missing: bool = False
) -> RegionSource:
    source = open_regions(regions, np.unique(image_ids).tolist(), skip_missing=skip_missing)
    if source is None:
        raise InputError("Pretraining needs the images' regions. Give --features or --images.")
    return source


def _write(
    writer: SplitWriter,
    method: str,
    source: RegionSource,
    image_ids: NDArray[np.int64],
    texts: list[str],
    tokenizer: Tokenizer,
    columns: dict[str, NDArray[Any]],
    details: dict[str, Any],
) -> Manifest:
    """`image_ids`, `texts` and `columns` have a row for each sentence, in any order."""
    images = np.array(source.image_ids, np.int64)
    ascending = images.argsort()
    samples = ascending[images.searchsorted(image_ids, sorter=ascending)]
    order = samples.argsort(kind="stable")
    texts = [texts[row] for row in order.tolist()]
    _, firsts, samples = np.unique(samples[order], return_index=True, return_inverse=True)
    bounds = np.append(firsts, len(texts))  # of each image's sentences
    pieces, offsets = word_pieces(tokenizer, texts)

    def make(sample: int, members: Members) -> Sample:
        first, end = bounds[sample : sample + 2].tolist()
        record = {"image_id": images.item(sample), "sentences": texts[first:end]}
        tokens = pieces[offsets[first] : offsets[end]]
        return encode(f"{images.item(sample):012d}", record, {"tokens": tokens} | members)

    kept = writer.resume(**source.inputs, image_ids=images, word_pieces=(pieces, offsets, bounds))
    write_samples(writer, range(kept, len(images)), make, source, "Sharding", "images")

    items: dict[str, NDArray[Any]] = {
        "sample": samples.astype(np.int32),
        "image_id": image_ids[order],
        "start": offsets[:-1] - offsets[firsts][samples],  # among the sample's tokens
        "length": np.diff(offsets),
    }
    items |= {name: column[order] for name, column in columns.items()}
    return writer.finish(method, {TABLE: items}, tokenizer, source.feature_source, details)
