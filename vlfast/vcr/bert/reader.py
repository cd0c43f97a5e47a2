"""Reads a split's pairs of a query and a response, of which each question has eight."""

import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.data.reader import Split
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.examples import Example
from vlfast.models.provenance import require_match
from vlfast.vcr.annotations import CHOICES, TASKS
from vlfast.vcr.bert.pairs import PairFormat
from vlfast.vcr.splits import require_labels, require_switch

PAIRS = len(TASKS) * CHOICES  # of a question


class PairReader:
    """Pairs are numbered by question, then task, then choice."""

    def __init__(self, split: Split, model: Checkpoint) -> None:
        self.split, self.format = split, PairFormat(model)
        require_labels(split)
        require_match(model, split)
        names = model.inputs.get("distinct_names"), split.manifest.details["distinct_names"]
        require_switch("distinct_names", *names, model.source, split.folder)
        split.hold(*(f"{task}_pieces" for task in TASKS))

        def column(name: str) -> Indices:  # [questions, tasks, ...]
            return np.stack([split.items[task][name] for task in TASKS], 1)

        def by_pair(values: Indices) -> Indices:
            return values.reshape(-1, 2, CHOICES).swapaxes(1, 2).reshape(-1, 2)

        lengths = column("piece_lengths")
        starts = column("first_piece")[..., None] + lengths.cumsum(2) - lengths
        self.lengths, self._starts = by_pair(lengths), by_pair(starts)  # [pairs, 2]
        self.samples = column("sample").repeat(CHOICES)  # [pairs]
        self.labels = column("label")
        self.correct = (self.labels[..., None] == np.arange(CHOICES)).ravel()  # [pairs]

    def read(self, pairs: list[int]) -> list[Example]:
        columns = (values[pairs].tolist() for values in (self.samples, self._starts, self.lengths))
        sentences: list[NDArray[np.int32]] = []
        for pair, sample, (query, response), lengths in zip(pairs, *columns, strict=True):
            member = f"{TASKS[pair % PAIRS // CHOICES]}_pieces"
            pieces = self.split.read(sample, member, query, response + lengths[1] - query)
            sentences += pieces[: lengths[0]], pieces[response - query :]
        return self.format.examples(sentences)
