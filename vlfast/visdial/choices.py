"""Users' flat rows to splits. Each row is a dialog whose last round alone is scored."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from vlfast import scores
from vlfast.console import say
from vlfast.data.files.documents import named_image_id
from vlfast.data.rows.images import FeatureIds, image_name
from vlfast.data.rows.reader import read_rows
from vlfast.data.rows.row import Row
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.writer import write_split
from vlfast.errors import InputError
from vlfast.visdial.annotations import Dialogs
from vlfast.visdial.sharding import write_dialogs
from vlfast.vision.flags import RegionFlags
from vlfast.vision.regions import open_regions


def shard_choices(
    path: Path,
    out: Path,
    split: str,
    tokenizer: Tokenizer,
    regions: RegionFlags,
    columns: Sequence[str] = (),
    hold_out: float = 0.0,
    overwrite: bool = False,
) -> None:
    """Writes the split `out/split`, and `out/val` with the rows of a share `hold_out` of images."""
    if not 0 <= hold_out < 1:
        raise InputError(f"--hold-out is a share below 1, such as 0.1, not {hold_out:g}.")
    if hold_out and split == "val":
        raise InputError("--hold-out writes val beside another split. Pass --split train.")
    names = [split, "val"] if hold_out else [split]
    inputs = {"--rows": path, "--columns": columns, "--hold-out": hold_out}
    with ExitStack() as stack:
        writers = [stack.enter_context(write_split(out, n, overwrite, inputs)) for n in names]
        rows = _checked(path, columns)
        image_ids, files = _images(rows, regions)
        held = _held_out(path, rows, image_ids, hold_out) if hold_out else set()
        parts: list[list[int]] = [[] for _ in names]
        for number, image_id in enumerate(image_ids):
            parts[image_id in held].append(number)
        distinct = [list(dict.fromkeys(image_ids[n] for n in part)) for part in parts]
        sources = [open_regions(regions, ids, files=files) for ids in distinct]

        notes = []
        for name, writer, part, source in zip(names, writers, parts, sources, strict=True):
            own = [rows[n] for n in part]
            dialogs = _as_dialogs(path, own, [image_ids[n] for n in part])
            relevance = {
                n: np.array(row.relevance, np.float32) for n, row in enumerate(own) if row.relevance
            }
            dense = np.array(list(relevance), np.int64)
            manifest = write_dialogs(writer, name, dialogs, tokenizer, source, dense, relevance)
            counts = sorted({int(dialogs.option_counts.min()), dialogs.option_count})
            span, kind = " to ".join(map(str, counts)), "text only"
            if source:
                kind = f"{manifest.samples:,} images with {manifest.feature_width}-wide features"
            notes.append(
                f"Wrote {out / name}: {len(own):,} rows of {span} options, "
                f"{(dialogs.gt_index >= 0).sum():,} with a label, {len(relevance):,} with "
                f"relevance, {kind}."
            )
    say("\n".join(notes))
    if all(_label(row) < 0 for row in rows):
        say("No row has a label. If a column holds them, name it with --columns label=THEIRS.")
    if hold_out and all(row.image is None for row in rows):
        say(
            "No row names an image, so single rows were held out. If they are about images, keep "
            "each image on one side with --columns image=THEIRS."
        )


def _checked(path: Path, columns: Sequence[str]) -> list[Row]:
    rows: dict[str, Row] = {}
    for row in read_rows(path, columns):
        if (first := rows.setdefault(str(row.id), row)) is not row:
            raise InputError(
                f"{row.where}: Its id {row.id!r} is also that of {first.where}. Give each row its "
                "own. A spreadsheet rounds long numbers, unless their column is formatted as text."
            )
        if "\0" in str(row.id):  # NumPy's strings would drop it
            raise InputError(f"{row.where}: Its id holds a NUL character. Remove that.")
        if len(row.options) < 2:
            raise InputError(
                f"{row.where}: Its only option is {row.options[0][:60]!r}. Give at least two, each "
                "as an entry of its own."
            )
    if inferred := sum(row.label is None and _label(row) >= 0 for row in rows.values()):
        say(f"{inferred:,} rows have no label, and get their first most relevant option as one.")
    return list(rows.values())


def _label(row: Row) -> int:
    if row.label is not None:
        return row.label
    return int(np.argmax(row.relevance)) if row.relevance and any(row.relevance) else -1


def _images(rows: Sequence[Row], regions: RegionFlags) -> tuple[list[int], dict[int, Path]]:
    """Each row's image id, and with --images each id's file."""
    if regions.features:
        return list(map(FeatureIds(), rows)), {}
    if not regions.images:
        return [_id_of(_subject(row)) for row in rows], {}
    from vlfast.vision.images import Pictures

    pictures, by_name, by_file = Pictures(regions.images), dict[str, int](), dict[Path, int]()
    for row in rows:
        if (name := image_name(row)) not in by_name:
            try:
                file = pictures.find(name)
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
            by_name[name] = by_file.setdefault(file.resolve(), _id_of(name))
    return [by_name[row.image] for row in rows], {n: file for file, n in by_file.items()}


def _subject(row: Row) -> str:
    """What the rows have in common that must stay in one split: an image, or else all the text."""
    if row.image is not None:
        return image_name(row)
    return msgspec.json.encode([row.caption, row.history, row.question, row.options]).decode()


def _id_of(name: str) -> int:
    is_number = re.fullmatch("[1-9][0-9]{0,17}", name)
    return int(name) if is_number else named_image_id(name.encode())


def _held_out(path: Path, rows: Sequence[Row], image_ids: Sequence[int], share: float) -> set[int]:
    """It goes by the images' names alone, so any source of regions gives the same split."""
    names: dict[int, str] = {}
    for row, image_id in zip(rows, image_ids, strict=True):
        names.setdefault(image_id, _subject(row))
    if len(names) < 2:
        raise InputError(f"All rows of {path} are about one image. Add more, or drop --hold-out.")
    count, ids = min(max(round(share * len(names)), 1), len(names) - 1), list(names)
    return {ids[place] for place in scores.sample(list(names.values()), count)}


def _as_dialogs(path: Path, rows: Sequence[Row], image_ids: Sequence[int]) -> Dialogs:
    questions: dict[str, int] = {}
    answers: dict[str, int] = {}
    gt_index = [_label(row) for row in rows]
    options = np.full((len(rows), max(len(row.options) for row in rows)), -1, np.int32)
    turns = []
    for row, own, label in zip(rows, options, gt_index, strict=True):
        own[: len(row.options)] = [answers.setdefault(text, len(answers)) for text in row.options]
        said = [(asked, answers.setdefault(text, len(answers))) for asked, text in row.history]
        said.append((row.question, own.item(label) if label >= 0 else -1))
        for round_id, (asked, answer) in enumerate(said, 1):
            turns.append((questions.setdefault(asked, len(questions)), answer, round_id))
    question, answer, round_id = np.array(turns, np.int32).T
    starts = np.cumsum([0, *(len(row.history) + 1 for row in rows)])
    return Dialogs(
        path,
        list(questions),
        list(answers),
        np.array(image_ids, np.int64),
        [row.caption for row in rows],
        starts,
        question,
        answer,
        round_id,
        starts[1:] - 1,
        options,
        np.array(gt_index, np.int32),
        [(str(row.id), row.image) for row in rows],
    )
