"""A question as users give it, in text: its round of tokens, and its ranked options."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.ops.dispatch import extension

KNOWN_TEXTS = 65_536  # about 15 MB

Tokens = tuple[NDArray[np.int32], NDArray[np.int32]]  # as `Tokenizer.encode` gives them


class Ranked(NamedTuple):
    option: str
    score: float  # z0 - z1


class Question(NamedTuple):
    dialog: list[str]  # the caption, each earlier question and answer, then the question
    options: list[str]

    @classmethod
    def of(
        cls, caption: str, history: Sequence[Sequence[str]], question: str, options: Sequence[str]
    ) -> "Question":
        if not _is_list(options) or not len(options):
            raise InputError("options must be a list of at least one answer.")
        if not (_is_list(history) and all(_is_list(pair) and len(pair) == 2 for pair in history)):
            raise InputError("history must be a list of (question, answer) pairs.")
        dialog, options = [caption, *itertools.chain(*history), question], list(options)
        if {*map(type, dialog), *map(type, options)} != {str}:
            for text in dialog + options:
                if not isinstance(text, str):
                    raise InputError(f"Expected text, got {text!r}. Pass a string.")
        return cls(dialog, options)

    @property
    def texts(self) -> list[str]:
        return self.dialog + self.options


def build_rounds(
    questions: Iterable[Question], tokens: Iterable[Tokens], rules: dict[str, int]
) -> list[Any]:
    """The extension's rounds, given the tokens of each question's `texts`."""
    requests = [
        (*own, len(dialog) // 2 - 1, len(dialog), len(options), -1, 0)
        for (dialog, options), own in zip(questions, tokens, strict=True)
    ]
    return extension.build_rounds(requests, **rules)


def ranking(options: list[str], scores: NDArray[np.float32]) -> list[Ranked]:
    """Best first. Ties keep their order."""
    order = (-scores).argsort(kind="stable")
    values = scores[order].tolist()
    require_numbers(values[-1])  # NaN sorts last
    pairs = zip(map(options.__getitem__, order.tolist()), values, strict=True)
    return list(map(tuple.__new__, itertools.repeat(Ranked), pairs))  # Ranked() is Python code


def require_numbers(score: float) -> None:
    if math.isnan(score):
        raise InputError("The model scored NaN. Its weights are damaged; use another checkpoint.")


class KnownTexts:
    """Tokenises a text once while it keeps coming, as common answers and a history do."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}

    def tokens(self, questions: Sequence[Question]) -> list[Tokens]:
        """Any thread may call this."""
        if len(known := self._known) > KNOWN_TEXTS:
            self._known = known = {}  # not cleared, since other threads are reading it
        each = [question.texts for question in questions]
        new = list(set().union(*each).difference(known))
        ids, offsets = self._tokenizer.encode(new)
        content, spans = ids.tobytes(), itertools.pairwise((offsets * ids.itemsize).tolist())
        known.update(zip(new, (content[start:end] for start, end in spans), strict=True))
        return [_joined([*map(known.__getitem__, texts)]) for texts in each]


def _joined(parts: list[bytes]) -> Tokens:
    ids = np.frombuffer(b"".join(parts), np.int32)
    ends = np.fromiter(itertools.accumulate(map(len, parts), initial=0), np.int32, len(parts) + 1)
    return ids, ends // ids.itemsize


def _is_list(value: object) -> bool:
    return not isinstance(value, str | bytes | dict) and hasattr(value, "__len__")
