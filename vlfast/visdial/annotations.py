"""VisDial's dialog and dense-relevance files, checked and held as columns."""

import struct
from array import array
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.files import listing, parse_image_id, read_json
from vlfast.errors import InputError

DIALOGS_LAYOUT = (
    'A dialog file is {"data": {"questions": [text], "answers": [text], "dialogs": [{"image_id", '
    '"caption", "dialog": [{"question", "answer", "answer_options", "gt_index"}]}]}}, whose '
    "rounds hold indices from 0."
)
DENSE_LAYOUT = 'A dense file is [{"image_id", "round_id", "gt_relevance" or "relevance"}].'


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
    options: NDArray[np.int32]  # [scored, options], indices into answers
    gt_index: NDArray[np.int32]  # or -1

    @property
    def option_count(self) -> int:
        return self.options.shape[1]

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
            options = [self.answers[option] for option in self.options[row].tolist()]
            rounds[self.scored[row] - start]["options"] = options
        return {
            "image_id": self.image_ids.item(dialog),
            "caption": self.captions[dialog],
            "dialog": rounds,
        }


@dataclass(frozen=True)
class Dense:
    path: Path
    rounds: dict[int, tuple[int, NDArray[np.float32]]]  # by image id: round id, relevance


@dataclass(frozen=True)
class Relevance:
    rows: NDArray[np.int64]  # [dense rounds], ascending indices of scored rounds
    values: NDArray[np.float32]  # [dense rounds, options]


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


class _DenseRound(msgspec.Struct):
    image_id: int | str
    round_id: int
    gt_relevance: list[float] | None = None
    relevance: list[float] | None = None


def read_dialogs(path: Path) -> Dialogs:
    data: _Data = read_json(path, _DialogFile, DIALOGS_LAYOUT).data
    if not data.dialogs:
        raise InputError(f"{path} has no dialogs. {DIALOGS_LAYOUT}")
    decoder = msgspec.json.Decoder(_Dialog, strict=False)
    columns = _Columns(data)
    for number, raw in enumerate(data.dialogs):
        try:
            dialog = decoder.decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            remedy = "Save it as UTF-8." if isinstance(error, UnicodeError) else DIALOGS_LAYOUT
            raise InputError(f"{path}, dialogs[{number}]: {error}. {remedy}") from None
        try:
            columns.add(dialog)
        except InputError as error:
            raise InputError(
                f"{path}, dialogs[{number}] (image {dialog.image_id}): {error}"
            ) from None

    repeated = [image_id for image_id, count in Counter(columns.image_ids).items() if count > 1]
    if repeated:
        raise InputError(
            f"{path} has more than one dialog for image {listing(repeated)}. Dense annotations "
            "and ranks are matched by image id, so keep one dialog an image."
        )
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
    """Checks dialogs one at a time, and gathers the fields of `Dialogs`."""

    def __init__(self, data: _Data) -> None:
        self.data = data
        self.image_ids: list[int] = []
        self.captions: list[str] = []
        self.starts = [0]
        self.question, self.answer, self.round_id = array("i"), array("i"), array("i")
        self.scored, self.options, self.gt_index = array("q"), array("i"), array("i")
        self.option_count = 0

    def add(self, dialog: _Dialog) -> None:
        rounds = dialog.dialog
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
        self.image_ids.append(parse_image_id(dialog.image_id))
        self.captions.append(dialog.caption)
        self.starts.append(len(self.question))

    def _add_round(self, turn: _Round, round_id: int, is_test: bool, is_last: bool) -> None:
        answer = turn.answer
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
        self.question.append(turn.question)
        self.answer.append(-1 if answer is None else answer)
        self.round_id.append(round_id)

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
        self.option_count = self.option_count or len(options)
        if len(options) != self.option_count:
            raise InputError(
                f"has {len(options)} options, but earlier rounds have {self.option_count}. "
                "Give every round the same number."
            )
        self.scored.append(len(self.question))
        self.options.frombytes(struct.pack(f"{len(options)}i", *options))  # faster than fromlist
        self.gt_index.append(gt_index)


def _check_index(name: str, index: int, count: int) -> None:
    if not 0 <= index < count:
        raise InputError(f"has {name} {index}, which must be an index from 0 to {count - 1}.")


def read_dense(path: Path) -> Dense:
    rounds: dict[int, tuple[int, NDArray[np.float32]]] = {}
    for number, entry in enumerate(read_json(path, list[_DenseRound], DENSE_LAYOUT)):
        try:
            image_id = parse_image_id(entry.image_id)
            values = entry.gt_relevance or entry.relevance
            if not values:
                raise InputError(f"It has no relevance. {DENSE_LAYOUT}")
            if entry.relevance and entry.relevance != values:
                raise InputError("Its gt_relevance and relevance differ. Keep one of them.")
            if not all(0 <= value <= 1 for value in values):
                raise InputError("Its relevance must lie between 0 and 1. Rescale it.")
            if image_id in rounds:
                raise InputError("That image has an earlier entry. Keep one round an image.")
        except InputError as error:
            raise InputError(f"{path}, entry {number} (image {entry.image_id}): {error}") from None
        rounds[image_id] = entry.round_id, np.array(values, np.float32)
    return Dense(path, rounds)


def join_dense(dialogs: Dialogs, dense: Dense) -> Relevance:
    """Finds each dense round among the scored rounds, by image id and round id."""
    places = {image_id: dialog for dialog, image_id in enumerate(dialogs.image_ids.tolist())}
    absent = [image_id for image_id in dense.rounds if image_id not in places]
    if len(absent) == len(dense.rounds):
        raise InputError(
            f"None of the {len(absent):,} images in {dense.path} has a dialog in {dialogs.path}. "
            "Give the dense annotations of the same split."
        )
    if absent:
        say(
            f"{len(absent):,} of the {len(dense.rounds):,} images in {dense.path} have no dialog "
            f"in {dialogs.path}, and are left out: {listing(absent, 5)}."
        )

    bounds = dialogs.scored_starts
    round_ids = dialogs.scored_round_ids
    rows, values = [], []
    for image_id, dialog in places.items():
        if image_id not in dense.rounds:
            continue
        round_id, relevance = dense.rounds[image_id]
        candidates = round_ids[bounds[dialog] : bounds[dialog + 1]].tolist()
        if round_id not in candidates:
            raise InputError(
                f"{dense.path}, image {image_id}: round_id is {round_id}, but the rounds with "
                f"answer_options in {dialogs.path} are: {listing(candidates) or 'none'}. Count "
                "rounds from 1, and give the dialog file that was annotated."
            )
        if len(relevance) != dialogs.option_count:
            raise InputError(
                f"{dense.path}, image {image_id}: {len(relevance)} relevance values for the "
                f"{dialogs.option_count} options in {dialogs.path}. Give one value an option."
            )
        rows.append(bounds[dialog] + candidates.index(round_id))
        values.append(relevance)
    return Relevance(np.array(rows, np.int64), np.stack(values))
