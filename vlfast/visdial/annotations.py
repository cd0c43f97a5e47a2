"""VisDial's dialog files, checked and held as columns."""

import functools
import struct
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.data.files.documents import parse_image_id, read_json
from vlfast.data.workers import in_order, slices
from vlfast.errors import InputError

DIALOGS_LAYOUT = (
    'A dialog file is {"data": {"questions": [text], "answers": [text], "dialogs": [{"image_id", '
    '"caption", "dialog": [{"question", "answer", "answer_options", "gt_index"}]}]}}, whose '
    "rounds hold indices from 0."
)
DIALOGS_AT_ONCE = 256  # that a worker process checks

DialogNumber = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Dialogs:
    """A dialog file. Its *scored* rounds have options; of a test dialog, only the last is."""

    path: Path
    questions: list[str]
    answers: list[str]
    # Per dialog:
    image_ids: NDArray[np.int64]
    captions: list[str]
    starts: NDArray[np.int64]  # [dialogs + 1]; dialog d has rounds starts[d] to starts[d + 1]
    # Per round:
    question: NDArray[np.int32]  # index into questions
    answer: NDArray[np.int32]  # index into answers, or -1
    round_id: NDArray[np.int32]  # from 1, as submissions report it
    # Per scored round:
    scored: NDArray[np.int64]  # ascending indices of rounds
    options: NDArray[np.int32]  # [scored, options], indices into answers, and then -1
    gt_index: NDArray[np.int32]  # or -1
    rows: list[tuple[str, str | None]] | None = None  # of flat rows, each one's id and image

    @property
    def option_count(self) -> int:
        """The most that a round has."""
        return self.options.shape[1]

    @functools.cached_property
    def option_counts(self) -> NDArray[np.int64]:
        if self.rows is None:
            return np.full(len(self.scored), self.option_count)
        return (self.options >= 0).sum(1)

    @property
    def scored_starts(self) -> NDArray[np.int64]:
        """[dialogs + 1]: like `starts`, among the scored rounds."""
        return np.searchsorted(self.scored, self.starts)

    @property
    def scored_dialogs(self) -> NDArray[np.int64]:
        return np.searchsorted(self.starts, self.scored, "right") - 1

    @property
    def scored_image_ids(self) -> NDArray[np.int64]:
        return self.image_ids[self.scored_dialogs]

    @property
    def scored_round_ids(self) -> NDArray[np.int32]:
        return self.round_id[self.scored]

    @functools.cached_property
    def numbers(self) -> NDArray[np.int32] | None:
        """Each dialog's place among those of its image, from 1. None if no two share one."""
        seen = Counter[int]()
        numbers = []
        for image_id in self.image_ids.tolist():
            seen[image_id] += 1
            numbers.append(seen[image_id])
        return np.array(numbers, np.int32) if len(seen) < len(numbers) else None

    @property
    def scored_ids(self) -> dict[str, NDArray[Any]]:
        """The columns that name each scored round."""
        ids: dict[str, NDArray[Any]] = {"image_id": self.scored_image_ids}
        if self.numbers is not None:
            ids["dialog_number"] = self.numbers[self.scored_dialogs]
        return ids | {"round_id": self.scored_round_ids}

    @functools.cached_property
    def by_image(self) -> dict[int, list[int]]:
        """Each image's dialogs, in the order in which the file first has them."""
        places: dict[int, list[int]] = {}
        for dialog, image_id in enumerate(self.image_ids.tolist()):
            places.setdefault(image_id, []).append(dialog)
        return places

    def name(self, dialog: int) -> str:
        number = None if self.numbers is None else self.numbers.item(dialog)
        return dialog_name(self.image_ids.item(dialog), number)

    def find(self, image_id: int, number: int | None, source: Path) -> int | None:
        """The dialog that an entry of `source` means, if it is here."""
        places = self.by_image.get(image_id, [])
        if number is None and len(places) > 1:
            raise InputError(
                f"{self.path} has {len(places)} dialogs about image {image_id}, and {source} does "
                'not say which it means. Give such entries a "dialog_number": the dialog\'s place '
                "among those of its image, from 1."
            )
        return places[(number or 1) - 1] if (number or 1) <= len(places) else None

    def record(self, dialog: int, with_options: bool = True) -> dict[str, Any]:
        """As a shard stores a dialog, and a report quotes it."""
        start, end = self.starts[dialog : dialog + 2].tolist()
        rounds: list[dict[str, Any]] = [
            {
                "round_id": round_id,
                "question": self.questions[question],
                "answer": self.answers[answer] if answer >= 0 else None,
            }
            for round_id, question, answer in zip(
                self.round_id[start:end].tolist(),
                self.question[start:end].tolist(),
                self.answer[start:end].tolist(),
                strict=True,
            )
        ]
        for row in range(*self.scored.searchsorted([start, end])) if with_options else ():
            options = [self.answers[n] for n in self.options[row].tolist() if n >= 0]
            rounds[self.scored[row] - start]["options"] = options
        return {
            **(dict(zip(("id", "image"), self.rows[dialog], strict=True)) if self.rows else {}),
            "image_id": self.image_ids.item(dialog),
            **({} if self.numbers is None else {"dialog_number": self.numbers.item(dialog)}),
            "caption": self.captions[dialog],
            "dialog": rounds,
        }


class _Round(msgspec.Struct):
    question: int
    answer: int | None = None
    answer_options: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    gt_index: int | None = None


class _Dialog(msgspec.Struct):
    image_id: int | str
    caption: str
    dialog: list[_Round]
    round_id: int | None = None  # of the last round, before a test dialog was shortened


class _Data(msgspec.Struct):
    questions: list[str]
    answers: list[str]
    dialogs: list[msgspec.Raw]  # parsed one by one: train's options take 5 GB as Python ints


class _DialogFile(msgspec.Struct):
    data: _Data


def dialog_name(image_id: int, number: int | None) -> str:
    return f"image {image_id}" + (f" dialog {number}" if number else "")


def read_dialogs(path: Path) -> Dialogs:
    data: _Data = read_json(path, _DialogFile, DIALOGS_LAYOUT).data
    if not data.dialogs:
        raise InputError(f"{path} has no dialogs. {DIALOGS_LAYOUT}")
    parts, columns = slices(len(data.dialogs), DIALOGS_AT_ONCE), _Columns()

    def read(part: slice) -> _Columns | None:
        with suppress(InputError):
            return _Checker(path, data, _Columns()).add_all(part)
        return None

    for part, own in zip(parts, in_order(read, parts), strict=True):
        if not (own and columns.extend(own)):  # finds the first fault, given the earlier dialogs
            _Checker(path, data, columns).add_all(part)
    return Dialogs(
        path,
        data.questions,
        data.answers,
        np.array(columns.image_ids, np.int64),
        columns.captions,
        np.array(columns.starts, np.int64),
        np.asarray(columns.question),
        np.asarray(columns.answer),
        np.asarray(columns.round_id),
        np.asarray(columns.scored),
        np.asarray(columns.options).reshape(len(columns.scored), columns.option_count),
        np.asarray(columns.gt_index),
    )


class _Columns:
    """The fields of `Dialogs`, as they grow."""

    def __init__(self) -> None:
        self.image_ids: list[int] = []
        self.captions: list[str] = []
        self.starts = array("q", [0])
        self.question, self.answer, self.round_id = array("i"), array("i"), array("i")
        self.scored, self.options, self.gt_index = array("q"), array("i"), array("i")
        self.option_count = 0

    def extend(self, later: "_Columns") -> bool:
        """False, with nothing added, if the two have different numbers of options."""
        self.option_count = self.option_count or later.option_count
        if later.option_count not in (0, self.option_count):
            return False
        for rounds, more in (self.starts, later.starts[1:]), (self.scored, later.scored):
            rounds.frombytes((np.asarray(more) + len(self.question)).tobytes())
        for name in (
            "image_ids",
            "captions",
            "question",
            "answer",
            "round_id",
            "options",
            "gt_index",
        ):
            getattr(self, name).extend(getattr(later, name))
        return True


class _Checker:
    """Checks dialogs one at a time, and adds them to `columns`."""

    def __init__(self, path: Path, data: _Data, columns: _Columns) -> None:
        self.path, self.data, self.columns = path, data, columns

    def add_all(self, part: slice) -> _Columns:
        decoder = msgspec.json.Decoder(_Dialog, strict=False)
        for number, raw in enumerate(self.data.dialogs[part], part.start):
            try:
                dialog = decoder.decode(raw)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                remedy = "Save it as UTF-8." if isinstance(error, UnicodeError) else DIALOGS_LAYOUT
                raise InputError(f"{self.path}, dialogs[{number}]: {error}. {remedy}") from None
            try:
                self._add(dialog)
            except InputError as error:
                raise InputError(
                    f"{self.path}, dialogs[{number}] (image {dialog.image_id}): {error}"
                ) from None
        return self.columns

    def _add(self, dialog: _Dialog) -> None:
        rounds, columns = dialog.dialog, self.columns
        if not rounds:
            raise InputError("It has no rounds. Remove it.")
        is_test = rounds[-1].answer is None and rounds[-1].gt_index is None
        dropped = 0
        if is_test and dialog.round_id is not None:
            dropped = dialog.round_id - len(rounds)
            if not 0 <= dropped < 2**30:
                raise InputError(
                    f"Its round_id is {dialog.round_id}, but it has {len(rounds)} rounds. "
                    "Give the number, from 1, that its last round had in the whole dialog."
                )
        for number, turn in enumerate(rounds, 1):
            try:
                self._add_round(turn, number + dropped, is_test, is_last=number == len(rounds))
            except InputError as error:
                raise InputError(f"Round {number} {error}") from None
        columns.image_ids.append(parse_image_id(dialog.image_id))
        columns.captions.append(dialog.caption)
        columns.starts.append(len(columns.question))

    def _add_round(self, turn: _Round, round_id: int, is_test: bool, is_last: bool) -> None:
        answer, columns = turn.answer, self.columns
        _check_index("question", turn.question, len(self.data.questions))
        if answer is not None:
            _check_index("answer", answer, len(self.data.answers))
        if turn.answer_options:
            gt_index = self._true_option(turn, turn.answer_options)
            if answer is None and gt_index >= 0:
                answer = turn.answer_options[gt_index]
            if is_last or not is_test:
                self._add_options(turn.answer_options, gt_index)
        if answer is None and not (is_last and turn.answer_options):
            raise InputError(
                "has no answer. Only a dialog's last round may lack one, and it then needs "
                "answer_options."
            )
        columns.question.append(turn.question)
        columns.answer.append(-1 if answer is None else answer)
        columns.round_id.append(round_id)

    def _true_option(self, turn: _Round, options: list[int]) -> int:
        answers = self.data.answers
        _check_index("option", max(options), len(answers))
        if turn.gt_index is not None:
            _check_index("gt_index", turn.gt_index, len(options))
            chosen = answers[options[turn.gt_index]]
            if turn.answer is not None and chosen != answers[turn.answer]:
                raise InputError(
                    f"has the answer {answers[turn.answer]!r}, but gt_index {turn.gt_index} points "
                    f"at {chosen!r}. It must be the answer's place in answer_options, from 0."
                )
            return turn.gt_index
        if turn.answer is None:
            return -1
        if turn.answer not in options:
            raise InputError("does not have its answer among its answer_options. Add it.")
        return options.index(turn.answer)

    def _add_options(self, options: list[int], gt_index: int) -> None:
        columns = self.columns
        columns.option_count = columns.option_count or len(options)
        if len(options) != columns.option_count:
            raise InputError(
                f"has {len(options)} options, but earlier rounds have {columns.option_count}. "
                "Give every round the same number."
            )
        columns.scored.append(len(columns.question))
        columns.options.frombytes(struct.pack(f"{len(options)}i", *options))  # fromlist is slower
        columns.gt_index.append(gt_index)


def _check_index(name: str, index: int, count: int) -> None:
    if not 0 <= index < count:
        raise InputError(f"has {name} {index}, which must be an index from 0 to {count - 1}.")
