"""VisDial's saved scores, and the sweep between two models. It imports no torch."""

import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.metrics import metrics_by_round, option_ranks, round_metrics
from vlfast.scores import (
    EVALUATE_AGAIN,
    TEXT_HASH,
    TOKEN_HASH,
    Array,
    Files,
    Scores,
    join,
    mix,
    options_hash,
    require_confidence,
    sample,
    softmax,
)
from vlfast.visdial.annotations import dialog_name, read_dialogs
from vlfast.visdial.dense import join_dense, read_dense
from vlfast.visdial.stored import StoredRounds
from vlfast.visdial.submission import ranks_bytes, read_ranks, row_ranks_bytes

SMALL_MEMBERS = "relevance", "json", "tokens", "offsets"
IDS = "image_id", "dialog_number", "round_id"  # the second only where dialogs share an image
RANKS = "ranks.json"
# Finer at the ends: a small share of a confident model already reorders a diffuse one's options.
SWEEP_WEIGHTS = (0.0, 0.01, 0.02, 0.05, *(n / 10 for n in range(1, 10)), 0.95, 0.98, 0.99, 1.0)

# Kept between a run's validations, since reading every dialog takes a good share of one's time.
_described: WeakKeyDictionary[Split, tuple[Array, "RoundScores"]] = WeakKeyDictionary()


class RoundScores(Scores):
    """`dense` is a round's row of `relevance` and `option_text`, or -1.

    `option_text` points into the text's `answers`, and its `dialogs` are the sampled examples.
    Flat rows have an `id`, and an `option_count` unless all have as many options.
    """

    method, noun, logits = "visdial", "round", ("scores",)

    @classmethod
    def of(
        cls,
        scores: Array,
        table: dict[str, Array],
        relevance: Array,
        dialog: Callable[[int], dict[str, Any]],
    ) -> Self:
        """`table` has the rounds' `IDS`, gt_index and dense flags, and `relevance`
        the flagged rounds' rows. `dialog(round)` is that round's dialog, as a shard records it.
        """
        dense = np.flatnonzero(table["dense"])
        rows = np.full(len(scores), -1, np.int32)
        rows[dense] = np.arange(len(dense))
        answers: dict[str, int] = {}
        option_text = np.full((len(dense), scores.shape[1]), -1, np.int32)
        hashes, row_ids = np.zeros(len(scores), np.uint32), []
        for item, number in enumerate(table["round_id"].tolist()):
            record = dialog(item)
            (turn,) = (turn for turn in record["dialog"] if turn["round_id"] == number)
            if "id" in record:
                row_ids.append(record["id"])
            if "options" in turn:
                hashes[item] = options_hash(turn["options"])
            if rows[item] >= 0:
                own = [answers.setdefault(option, len(answers)) for option in turn["options"]]
                option_text[rows[item], : len(own)] = own
        answered = np.flatnonzero(table["gt_index"] >= 0)
        images, firsts = np.unique(table["image_id"][answered], return_index=True)
        examples = [dialog(item) for item in answered[firsts[sample(images.tolist())]].tolist()]
        # Shards keep the options' text of few dialogs, and a small part of a split may miss them.
        examples = [one for one in examples if any("options" in turn for turn in one["dialog"])]
        columns = *IDS, "gt_index", "option_count"
        arrays = {name: table[name] for name in columns if name in table} | {
            **({"id": np.array(row_ids)} if row_ids else {}),
            "scores": scores,
            "dense": rows,
            TEXT_HASH: hashes,
            "relevance": np.asarray(relevance, np.float32).reshape(option_text.shape),
            "option_text": option_text,
        }
        return cls(arrays, {"answers": list(answers), "dialogs": examples})

    @classmethod
    def of_split(cls, scores: Array, split: Split, items: Array) -> Self:
        if split not in _described or not np.array_equal(_described[split][0], items):
            _described[split] = items, cls._read(scores, split, items)
        _, earlier = _described[split]
        scored = cls(earlier.arrays | {"scores": scores}, earlier.text)
        places = split.items["rounds"].get("place")  # in the file, where that is another order
        return scored if places is None else scored.take(places[items].argsort())

    @classmethod
    def _read(cls, scores: Array, split: Split, items: Array) -> Self:
        split.hold(*SMALL_MEMBERS)
        stored = StoredRounds(split)
        table = {name: column[items] for name, column in stored.table.items()}
        relevance = stored.relevance(items[table["dense"] > 0])
        scored = cls.of(scores, table, relevance, stored.records(items))
        scored.arrays[TOKEN_HASH] = _token_hashes(split, table, stored.option_counts[items])
        scored.text["built_options"] = split.manifest.details["built_options"]
        return scored

    @classmethod
    def of_ranks(cls, path: Path, dialogs_path: Path, dense_path: Path | None) -> Self:
        """An EvalAI file's ranks, negated to serve as scores."""
        dialogs = read_dialogs(dialogs_path)
        scores = -read_ranks(path, dialogs, dialogs_path)
        dense, relevance = np.zeros(len(scores), bool), np.empty(0, np.float32)
        if dense_path:
            joined = join_dense(dialogs, read_dense(dense_path))
            dense[joined.rows], relevance = True, joined.values
        table: dict[str, Array] = dialogs.scored_ids | {
            "gt_index": dialogs.gt_index,
            "dense": dense,
        }
        owners, record = dialogs.scored_dialogs, functools.lru_cache(1)(dialogs.record)
        scored = cls.of(scores, table, relevance, lambda item: record(owners.item(item)))
        return replace(scored, only_ranks=True)

    def ids(self) -> list[str]:
        if "id" in self.arrays:
            return self.arrays["id"].tolist()
        return [
            f"{dialog_name(image, dialog)} round {turn}" for image, dialog, turn in self._keys()
        ]

    def _keys(self) -> Iterator[tuple[int, int | None, int]]:
        columns = (self.arrays[n].tolist() if n in self.arrays else [None] * len(self) for n in IDS)
        return zip(*columns, strict=True)

    def axes(self) -> dict[str, tuple[str | int, ...]]:
        return {
            "scores": ("items", "options"),
            **dict.fromkeys(("image_id", "round_id", "gt_index", "dense"), ("items",)),
            **{n: ("items",) for n in ("dialog_number", "id", "option_count") if n in self.arrays},
            **dict.fromkeys(("relevance", "option_text"), ("dense", "options")),
        }

    def option_counts(self) -> Array:
        return self.arrays.get("option_count", np.full(len(self), self.arrays["scores"].shape[1]))

    def absent(self) -> NDArray[np.bool_]:
        return np.arange(self.arrays["scores"].shape[1]) >= self.option_counts()[:, None]

    def check(self) -> None:
        super().check()
        dense, options = self.arrays["relevance"].shape
        limits = {"gt_index": options, "dense": dense, "option_text": len(self.text["answers"])}
        for name, limit in limits.items():
            if self.arrays[name].max(initial=-1) >= limit:
                raise InputError(
                    f"In {self.source}, {name} must be below {limit}. {EVALUATE_AGAIN}"
                )

    def conflicts(self, other: Self) -> NDArray[np.bool_]:
        own, its = self.arrays, other.arrays
        if own["scores"].shape != its["scores"].shape:
            return np.ones(len(self), bool)
        differ = own["gt_index"] != its["gt_index"]
        differ |= self.option_counts() != other.option_counts()
        both = (own["dense"] >= 0) & (its["dense"] >= 0)
        one, two = (arrays["relevance"][arrays["dense"][both]] for arrays in (own, its))
        differ[both] |= (one != two).any(1)
        return differ

    def detail(self) -> int:
        return int((self.arrays["dense"] >= 0).sum())

    def dense(self, table: str = "relevance") -> tuple[Array, Array]:
        """The dense rounds, and their rows of `relevance` or `option_text`."""
        items = np.flatnonzero(self.arrays["dense"] >= 0)
        return items, self.arrays[table][self.arrays["dense"][items]]

    def answered(self) -> Self:
        known = self.arrays["gt_index"] >= 0
        return self if known.all() else self.take(known)

    def values(self) -> dict[str, NDArray[np.float64]]:
        known, values = self.arrays["gt_index"] >= 0, {}
        if known.any():
            for name, some in metrics_by_round(*self.answered().labelled()).items():
                values[name] = np.full(len(self), np.nan)
                values[name][known] = some
        return values

    def metrics(self) -> dict[str, float]:
        return round_metrics(*answered.labelled()) if len(answered := self.answered()) else {}

    def derived(self) -> Files:
        if self.only_ranks:  # the user has that file
            return {}
        ranks = option_ranks(self.arrays["scores"])
        if "id" in self.arrays:
            return {RANKS: row_ranks_bytes(self.ids(), ranks, self.option_counts())}
        return {RANKS: ranks_bytes(self._keys(), ranks)}

    def explain(self, out: Path) -> None:
        if len(self.answered()):
            return
        if "id" in self.arrays:
            say(f"These rows have no labels, and so no metrics. Their ranks are in {out / RANKS}.")
        else:
            say(f"These rounds have no true answers. Submit {out / RANKS} to EvalAI.")

    def labelled(self) -> list[Array]:
        """The arguments of `round_metrics`."""
        dense = self.dense() if self.detail() else ()
        return [self.arrays["scores"], self.arrays["gt_index"], *dense]


def _token_hashes(split: Split, table: dict[str, Array], counts: Array) -> NDArray[np.uint32]:
    @functools.lru_cache(1)
    def text(sample: int) -> tuple[Array, Array]:
        return split.read(sample, "tokens").astype(np.int32), split.read(sample, "offsets")

    hashes = []
    columns = table["sample"], table["first_option"], counts
    for number, first, options in zip(*(column.tolist() for column in columns), strict=True):
        tokens, offsets = text(number)
        bounds = offsets[first : first + options + 1]
        parts = bounds - bounds[0], tokens[bounds[0] : bounds[-1]]
        hashes.append(zlib.crc32(b"".join(part.tobytes() for part in parts)))
    return np.array(hashes, np.uint32)


def parse_sweep(content: bytes) -> list[dict[str, float]]:
    """The rows of a sweep.json, or none if another program wrote it."""
    try:
        rows = msgspec.json.decode(content, type=list[dict[str, float]])
    except (msgspec.DecodeError, RecursionError):
        return []
    return rows if tuple(row.get("weight") for row in rows) == SWEEP_WEIGHTS else []


def sweep(first: RoundScores, second: RoundScores) -> list[dict[str, float]]:
    """The metrics of the two models' ensemble, by the second one's `weight`."""
    require_confidence([first, second])
    first, second = (member.answered() for member in join([first, second]))
    if not len(first):
        raise InputError(
            "These rounds have no true answers to sweep on. Sweep on val, and here drop --sweep "
            "and pass the chosen --weights."
        )
    ends = {0.0: first.arrays["scores"], 1.0: second.arrays["scores"]}
    one, two = map(softmax, ends.values())
    _, *labels = first.labelled()
    rows = []
    for weight in SWEEP_WEIGHTS:
        scores = ends[weight] if weight in ends else mix([(one, 1 - weight), (two, weight)])
        rows.append({"weight": weight} | round_metrics(scores, *labels))
    return rows
