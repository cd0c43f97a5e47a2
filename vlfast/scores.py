"""A model's scores with their ids and labels, as scores.npz keeps them. It imports no torch."""

import hashlib
import io
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.files.documents import listing
from vlfast.data.files.saving import json_bytes, replacing
from vlfast.errors import InputError

FORMAT_VERSION = 1
SCORES, METRICS, ANSWERS, SWEEP = "scores.npz", "metrics.json", "answers.json", "sweep.json"
# Of each item's options in their order, or 0 if unknown. Older files have neither array.
TEXT_HASH, TOKEN_HASH = HASHES = "text_hash", "token_hash"
EXAMPLES = 10  # dialogs or questions whose text is kept
EVALUATE_AGAIN = "Write it again with `python -m vlfast.evaluate`."

Array = NDArray[Any]
Files = dict[str, bytes]  # by name
S = TypeVar("S", bound="Scores")


class Outcome(ABC):
    """What an evaluation found."""

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    @abstractmethod
    def files(self) -> Files:
        """All that its folder gets."""

    @abstractmethod
    def explain(self, out: Path) -> None:
        """Tells the user about the files that `out` now holds."""


@dataclass(frozen=True)
class Scores(Outcome):
    """An item is a round or a question. A label of -1 is unknown, as in a test split."""

    arrays: dict[str, Array]
    text: dict[str, Any]  # what the report quotes of the data set
    source: str = "the scores"  # for messages
    only_ranks: bool = False  # whether the scores are negated ranks, which hold no confidence

    method: ClassVar[str]
    noun: ClassVar[str]  # of the items
    logits: ClassVar[tuple[str, ...]]  # the arrays that a model fills, with options last

    def __len__(self) -> int:
        return len(self.arrays["image_id"])

    @property
    def tasks(self) -> list[str]:
        return [name for name in self.logits if name in self.arrays]

    @abstractmethod
    def ids(self) -> list[str]:
        """The items' names."""

    @abstractmethod
    def axes(self) -> dict[str, tuple[str | int, ...]]:
        """The shape that each array must have. Equal names are equal sizes."""

    @abstractmethod
    def conflicts(self, other: Self) -> NDArray[np.bool_]:
        """Which items have other labels in `other`, which holds the same ones in this order."""

    @abstractmethod
    def values(self) -> dict[str, NDArray[np.float64]]:
        """Each metric of each item, or NaN. Without labels there are no metrics."""

    @abstractmethod
    def derived(self) -> Files:
        """The method's own files in an evaluation's folder."""

    def files(self) -> Files:
        return {SCORES: self._content(), METRICS: json_bytes(self.metrics())} | self.derived()

    def reordered(self, other: Self) -> NDArray[np.bool_]:
        """Which items have other options in `other`, or the same ones in another order.

        Shards keep the text of few dialogs. Tokens are known for all, but they compare only if
        both came from one tokenizer, which the items with text show.
        """
        (text, same_text), (tokens, same_tokens) = (self._compare(other, name) for name in HASHES)
        one_tokenizer = same_text.any() and same_tokens[same_text].all()
        return (text | (tokens & one_tokenizer)) & ~same_text & ~same_tokens

    def _compare(self, other: Self, name: str) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Where both have this hash, and where it is also the same."""
        own, its = (scores.arrays.get(name, np.zeros(len(self))) for scores in (self, other))
        known = (own != 0) & (its != 0)
        return known, known & (own == its)

    def _shapes(self) -> dict[str, tuple[str | int, ...]]:
        return self.axes() | {name: ("items",) for name in HASHES if name in self.arrays}

    def detail(self) -> int:
        """Of several files of the same items, the labels come from the one with the most."""
        return 0

    def absent(self) -> NDArray[np.bool_]:
        """Where the logits are -inf, since an item has fewer options than others."""
        return np.zeros((), bool)

    def take(self, items: Array) -> Self:
        by_item = (name for name, axes in self._shapes().items() if axes[:1] == ("items",))
        return replace(self, arrays=self.arrays | {n: self.arrays[n][items] for n in by_item})

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self._content())

    def _content(self) -> bytes:
        text = np.frombuffer(msgspec.json.encode(self.text), np.uint8)
        return npz_bytes(self.method, **self.arrays, only_ranks=self.only_ranks, text=text)

    def check(self) -> None:
        """Raises unless the arrays, which came from a file, fit together."""
        sizes: dict[str | int, int] = {}
        for name, axes in self._shapes().items():
            if name not in self.arrays:
                raise InputError(f"{self.source} lacks the array {name}. {EVALUATE_AGAIN}")
            shape = self.arrays[name].shape
            needed = [
                axis if isinstance(axis, int) else sizes.setdefault(axis, size)
                for axis, size in zip(axes, shape, strict=False)
            ]
            if len(shape) != len(axes) or list(shape) != needed:
                raise InputError(
                    f"In {self.source}, {name} has shape {list(shape)}, which does not suit the "
                    f"other arrays. {EVALUATE_AGAIN}"
                )
        ids = self.ids()
        if not ids or not self.tasks or len(set(ids)) < len(ids):
            raise InputError(f"{self.source} must score each {self.noun} once. {EVALUATE_AGAIN}")
        for task in self.tasks:
            logits = self.arrays[task]
            if logits.dtype.kind != "f":
                raise InputError(f"In {self.source}, {task} must hold floats. {EVALUATE_AGAIN}")
            wrong = np.where(self.absent(), logits != -np.inf, ~np.isfinite(logits))
            if len(broken := np.nonzero(wrong)[0]):
                raise InputError(
                    f"{self.source} has NaN or infinity for {ids[broken[0]]}. {EVALUATE_AGAIN}"
                )


class Measured(dict[str, float]):
    """A validation's metrics, which can also give the scores behind them."""

    def __init__(self, metrics: dict[str, float], scores: Callable[[], Scores]) -> None:
        super().__init__(metrics)
        self.scores = scores

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # only the metrics pass between processes


def npz_bytes(method: str, **arrays: Any) -> bytes:
    np.savez(file := io.BytesIO(), format_version=FORMAT_VERSION, method=method, **arrays)
    return file.getvalue()


def options_hash(options: object) -> int:
    """For `TEXT_HASH`."""
    return zlib.crc32(msgspec.json.encode(options))


def sample(ids: Sequence[object], count: int = EXAMPLES) -> list[int]:
    """The places of a uniform sample. It depends on the ids alone, so all models share it."""
    draws = [hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in ids]
    return sorted(range(len(ids)), key=draws.__getitem__)[:count]


def join(members: Sequence[S], partial: bool = False) -> list[S]:
    """The members with the same labels, and their items in the first one's order.

    They must hold the same items, unless `partial` keeps just those that all have.
    """
    first = members[0]
    places = [{name: row for row, name in enumerate(member.ids())} for member in members]
    shared = [name for name in places[0] if all(name in rows for rows in places)]
    for member, rows in zip(members, places, strict=True):
        if member.method != first.method:
            raise InputError(
                f"{first.source} holds {first.method} scores, and {member.source} holds "
                f"{member.method} scores. Give those of one method."
            )
        if not shared or (not partial and len(rows) > len(shared)):
            pairs = zip(members, places, strict=True)
            absent = ((other, [n for n in rows if n not in own]) for other, own in pairs)
            other, missing = max(absent, key=lambda pair: len(pair[1]))
            raise InputError(
                f"{other.source} lacks {len(missing):,} of the {len(rows):,} {first.noun}s in "
                f"{member.source}: {listing(missing, 3)}. Evaluate all on the same split."
            )
    members = [
        member.take(np.array([rows[name] for name in shared]))
        for member, rows in zip(members, places, strict=True)
    ]
    for one, other in itertools.combinations(members, 2):
        if len(wrong := np.flatnonzero(one.conflicts(other) | one.reordered(other))):
            raise InputError(
                f"{one.source} and {other.source} have different options or labels, or their "
                f"options in different orders, first for {shared[wrong[0]]}. Evaluate all on "
                "shards of the same file."
            )
    labels, text = dict[str, Array](), dict[str, Any]()
    for member in sorted(members, key=lambda member: member.detail()):
        labels |= {name: own for name, own in member.arrays.items() if name not in first.logits}
        text |= member.text
    return [
        replace(member, arrays=labels | {n: member.arrays[n] for n in member.tasks}, text=text)
        for member in members
    ]


def ensemble(members: Sequence[S], weights: Sequence[float] = ()) -> S:
    """Averages each task's probabilities over the members that have it, by default evenly."""
    if len(members) == 1:
        return members[0]
    require_confidence(members)
    unchecked = [m.source for m in members if TEXT_HASH not in m.arrays and not m.metrics()]
    members, mixed = join(members), {}
    if unchecked:
        say(
            f"The order of the options is not recorded in {listing(unchecked)}, and is taken to be "
            "the same. To have it checked, evaluate those models again."
        )
    shares = list(zip(members, weights or [1.0] * len(members), strict=True))
    for task in members[0].logits:
        having = [(member.arrays[task], share) for member, share in shares if task in member.arrays]
        counted = [(logits, share) for logits, share in having if share]
        if having and not counted:
            raise InputError(f"--weights gives every {task} model 0. Give one of them more.")
        if len(counted) == 1:
            mixed[task] = counted[0][0]  # as it is, since rounding could add ties
        elif counted:
            logs = mix([(softmax(logits), share) for logits, share in counted])
            mixed[task] = np.where(members[0].absent(), -np.inf, logs)
    return replace(members[0], arrays=members[0].arrays | mixed, source="the ensemble")


def require_confidence(members: Sequence[Scores]) -> None:
    for member in members:
        if member.only_ranks:
            raise InputError(
                f"{member.source} came from a ranks file, so it has no probabilities to average. "
                "Evaluate the model's checkpoint instead."
            )


def softmax(logits: Array) -> NDArray[np.float64]:
    powers = np.exp(logits - logits.max(-1, keepdims=True).astype(np.float64))
    return powers / powers.sum(-1, keepdims=True)


def mix(parts: Sequence[tuple[Array, float]]) -> NDArray[np.float32]:
    """The log of the weighted mean of these probabilities."""
    total = sum(weight for _, weight in parts)
    mean = sum(probabilities * (weight / total) for probabilities, weight in parts)
    return np.log(np.maximum(mean, np.finfo(np.float64).tiny)).astype(np.float32)
