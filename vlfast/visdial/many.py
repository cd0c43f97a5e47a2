"""Ranks a stream of rows, holding only a few groups of them at a time.

The caller's thread reads rows and extracts their pictures, other threads tokenise and pack the
next groups, and one group's scores are read while the device works on the following one.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vlfast.data.rows.row import Row
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.loader import prefetch
from vlfast.errors import InputError
from vlfast.models.examples import Example, Image
from vlfast.models.model import Model
from vlfast.visdial.given_images import GivenImages, Recent, as_picture, picture_key, regions_key
from vlfast.visdial.questions import KnownTexts, Question, Ranked, build_rounds, ranking
from vlfast.visdial.rounds import round_rules
from vlfast.visdial.scoring import FIRST_ROWS, ScoringBatch
from vlfast.visdial.settings import PAPER_REGIONS, InputSettings

if TYPE_CHECKING:
    from vlfast.vision.images import Picture

WORKERS = 2  # tokenising has threads of its own
GROUP_PICTURES = 32  # that wait to be extracted
CHARACTERS = 4  # of a token, roughly


@dataclass
class _Slot:
    """The place of an image's rows, which rows with the same picture share."""

    image: Image | None = None
    values: list[Any] | None = None  # of the regions that it was given as


@dataclass
class _Group:
    questions: list[Question] = field(default_factory=list)
    slots: list[_Slot] = field(default_factory=list)
    waiting: list[tuple[_Slot, "Picture"]] = field(default_factory=list)
    rows: int = 0  # of tokens and regions, judging by the characters


@dataclass(frozen=True)
class Stream:
    model: Model
    inputs: InputSettings
    tokenizer: Tokenizer
    images: GivenImages
    max_rows: int

    def rank(self, rows: Iterable[Row]) -> Generator[list[Ranked], None, None]:
        texts = KnownTexts(self.tokenizer)
        rules = round_rules(self.inputs, self.model.config, self.tokenizer)

        def build(group: _Group) -> ScoringBatch:
            rounds = build_rounds(group.questions, texts.tokens(group.questions), rules)
            examples = list(map(Example, rounds, (slot.image for slot in group.slots)))
            return ScoringBatch.of(examples, self.inputs, self.max_rows)

        asked: list[list[Question]] = []  # of the groups that are being built

        def groups() -> Iterator[_Group]:
            for group in self._groups(rows):
                asked.append(group.questions)
                yield group

        earlier: Iterable[list[Ranked]] = ()
        with closing(prefetch(build, groups(), self.model.device, WORKERS)) as batches:
            for batch in batches:
                latest = _rankings(asked.pop(0), *_to_host(batch.score(self.model)))
                yield from earlier
                earlier = latest
        yield from earlier

    def _groups(self, rows: Iterable[Row]) -> Iterator[_Group]:
        recent, last = Recent[_Slot](), _Slot()
        group, room = _Group(), min(FIRST_ROWS, self.max_rows)
        for row in rows:
            dialog = [row.caption, *itertools.chain(*row.history), row.question]
            question = Question(dialog, row.options)
            try:
                last = self._slot(row.image, last, recent, group)
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
            size = self._rows(question, last.image)
            if group.questions and group.rows + size > room:
                yield self._extracted(group)
                group, room = _Group(), min(2 * room, self.max_rows)
            group.questions.append(question)
            group.slots.append(last)
            group.rows += size
            if len(group.waiting) == GROUP_PICTURES:
                yield self._extracted(group)
                group = _Group()
        if group.questions:
            yield self._extracted(group)

    def _slot(self, given: Any, last: _Slot, recent: Recent[_Slot], group: _Group) -> _Slot:
        """Nothing in it changes if the caller goes on to reuse its arrays or its picture."""
        if not self.images.needed:
            return last
        if given is None:
            raise InputError("It has no image, which this two-stream model needs. Add one.")
        if isinstance(given, Image):  # from feature files
            return _Slot(given)
        if (picture := as_picture(given)) is None:
            if (values := regions_key(given)) and values == last.values:
                return last
            image = self.images.read(given)
            assert image is not None
            return _Slot(Image(image.features.copy(), image.boxes.copy()), values)
        if (slot := recent.get(key := picture_key(picture))) is None:
            slot = recent.put(key, _Slot())
            group.waiting.append((slot, picture if isinstance(picture, Path) else picture.copy()))
        return slot

    def _extracted(self, group: _Group) -> _Group:
        if group.waiting:
            slots, pictures = zip(*group.waiting, strict=True)
            for slot, image in zip(slots, self.images.extract(pictures), strict=True):
                slot.image = image
            group.waiting.clear()
        return group

    def _rows(self, question: Question, image: Image | None) -> int:
        inputs = self.inputs
        context, own = (sum(map(len, texts)) // CHARACTERS + len(texts) for texts in question)
        context = min(context, inputs.context_length if inputs.shared else inputs.max_length)
        regions = len(image.boxes) if image else PAPER_REGIONS * self.images.needed
        return (context + regions) * (1 if inputs.shared else len(question.options)) + own


def _to_host(scores: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    """The copy, and what to wait for before reading it."""
    copy = scores.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(scores.device).record_event() if scores.is_cuda else None


def _rankings(
    questions: list[Question], scores: Tensor, copied: torch.cuda.Event | None
) -> Iterator[list[Ranked]]:
    if copied is not None:
        copied.synchronize()
    for (_, options), padded in zip(questions, scores.numpy(), strict=True):
        yield ranking(options, padded[: len(options)])
