"""NLTK's part-of-speech tagger, with its weights as one matrix.

A word's scores are the sum of fourteen rows. They are added in float64 and in NLTK's order, so
even near-ties go as they do in `nltk.pos_tag`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlfast.vcr.tags import nltk_data

CACHED_WORDS = 1 << 17  # VCR has fewer


class _Word(NamedTuple):
    """The weight rows that a word brings to itself and to its neighbours."""

    normal: str
    suffix: int
    initial: int
    itself: int
    as_previous: int
    suffix_as_previous: int
    as_second_previous: int
    as_next: int
    suffix_as_next: int
    as_second_next: int


class Tagger:
    def __init__(self) -> None:
        from nltk.tag import PerceptronTagger

        nltk_data.require(nltk_data.TAGGER)
        source = PerceptronTagger()
        self._tags = sorted(source.classes, reverse=True)  # NLTK gives a tie to the later name
        self._certain: dict[str, str] = source.tagdict
        self._start: list[str] = source.START

        weights: dict[str, dict[str, float]] = source.model.weights
        columns = {tag: column for column, tag in enumerate(self._tags)}
        self._rows = {feature: row for row, feature in enumerate(weights, 1)}  # 0: unknown
        self._weights = np.zeros((1 + len(weights), len(columns)))
        self._weights[
            np.repeat(list(self._rows.values()), [len(row) for row in weights.values()]),
            [columns[tag] for row in weights.values() for tag in row],
        ] = [weight for row in weights.values() for weight in row.values()]

        normalize = type(source)(load=False).normalize  # keeps no second copy of the weights alive
        self._word = functools.lru_cache(CACHED_WORDS)(lambda w: self._describe(w, normalize(w)))
        self._history = functools.cache(self._history_rows)
        self._before, self._after = (
            [self._describe(mark, mark) for mark in marks] for marks in (source.START, source.END)
        )

    def tag(self, words: Sequence[str], count: int | None = None) -> list[str]:
        """The Penn tags of the first `count` words, by default of all."""
        context = [*self._before, *map(self._word, words), *self._after]
        previous, earlier = self._start
        tags = []
        for place, text in enumerate(words[:count]):
            if not (tag := self._certain.get(text)):
                second_last, last, word, following, second_following = context[place : place + 5]
                bias, *history = self._history(previous, earlier)
                rows = [
                    bias,
                    word.suffix,
                    word.initial,
                    *history,
                    word.itself,
                    self._rows.get(f"i-1 tag+i word {previous} {word.normal}", 0),
                    last.as_previous,
                    last.suffix_as_previous,
                    second_last.as_second_previous,
                    following.as_next,
                    following.suffix_as_next,
                    second_following.as_second_next,
                ]
                tag = self._tags[np.add.reduce(self._weights.take(rows, 0)).argmax()]
            tags.append(tag)
            previous, earlier = tag, previous
        return tags

    def _history_rows(self, previous: str, earlier: str) -> list[int]:
        pair = f"i tag+i-2 tag {previous} {earlier}"
        return self._find("bias", f"i-1 tag {previous}", f"i-2 tag {earlier}", pair)

    def _describe(self, text: str, normal: str) -> _Word:
        own = f"i suffix {text[-3:]}", f"i pref1 {text[:1]}", f"i word {normal}"
        behind = f"i-1 word {normal}", f"i-1 suffix {normal[-3:]}", f"i-2 word {normal}"
        ahead = f"i+1 word {normal}", f"i+1 suffix {normal[-3:]}", f"i+2 word {normal}"
        return _Word(normal, *self._find(*own, *behind, *ahead))

    def _find(self, *features: str) -> list[int]:
        return [self._rows.get(feature, 0) for feature in features]
