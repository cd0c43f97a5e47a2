"""Scores every option of many rounds."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vlfast.arrays import Indices
from vlfast.engine import ranks
from vlfast.engine.scoring import score_groups
from vlfast.errors import InputError
from vlfast.metrics import round_metrics
from vlfast.models.examples import Example, stack_options
from vlfast.models.losses import ranking_score
from vlfast.models.model import Model
from vlfast.models.packing import Chunk, pack
from vlfast.models.splitting import split_rounds
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.settings import InputSettings

FIRST_ROWS = 32_768  # of the first group, which the GPU has to wait for


@dataclass(frozen=True)
class ScoringBatch:
    chunks: list[Chunk]
    slots: Tensor  # [rounds, options]: each option's place among the chunks' distinct options
    absent: Tensor | None = None  # [rounds, options], where rounds have fewer options than others

    @classmethod
    def of(
        cls, examples: list[Example], inputs: InputSettings, max_rows: int, bucketed: bool = False
    ) -> "ScoringBatch":
        shared, layers = inputs.shared, inputs.option_layers
        chunks = itertools.chain(*split_rounds(examples, shared, max_rows))
        slots, absent = stack_options([example.round.slots for example in examples])
        counts = slots.max(1, keepdims=True) + 1
        return cls(
            [pack(pieces, shared, None, bucketed, option_layers=layers) for pieces in chunks],
            torch.from_numpy(slots + counts.cumsum(0) - counts),
            None if absent is None else torch.from_numpy(absent),
        )

    @torch.no_grad()
    def score(self, model: Model) -> Tensor:
        """[rounds, options], and -inf beyond a round's own."""
        logits = torch.cat([model(chunk.inputs).match for chunk in self.chunks])
        scores = ranking_score(logits)[self.slots]
        return scores if self.absent is None else scores.masked_fill(self.absent, -math.inf)


def score_rounds(
    model: Model, reader: RoundReader, items: Indices, max_rows: int, workers: int
) -> Tensor:
    """[items, options] on the model's device, in file order, and -inf beyond a round's options."""

    def build(group: Indices) -> ScoringBatch:
        return ScoringBatch.of(reader.read(group), reader.inputs, max_rows)

    def score(batch: ScoringBatch) -> Tensor:
        scores = batch.score(model)
        missing = reader.options - scores.shape[1]
        return functional.pad(scores, (0, missing), value=-math.inf) if missing else scores

    groups = list(_groups(reader, items, min(ranks.gather(max_rows))))
    scores = score_groups(
        groups,
        build,
        score,
        model.device,
        workers,
        "score",
        "rounds",
        (reader.split, reader.table["sample"]),
    )

    if broken := scores.isnan().any(1).nonzero().flatten().tolist():
        image, number = (reader.table[name][items[broken[0]]] for name in ("image_id", "round_id"))
        raise InputError(
            f"The model scored NaN in {len(broken)} rounds of {reader.split.folder}, first for "
            f"image {image}, round {number}. Its weights are damaged; use another checkpoint."
        )
    return scores


def measure(
    scores: Tensor | NDArray[np.floating], reader: RoundReader, items: Indices
) -> dict[str, float]:
    """The metrics of `score_rounds`' result. Every round must have a true answer."""
    dense = np.flatnonzero(reader.table["dense"][items])
    labels = (dense, reader.relevance(items[dense])) if len(dense) else ()
    return round_metrics(scores, reader.table["gt_index"][items], *labels)


def _groups(reader: RoundReader, items: Indices, max_rows: int) -> Iterable[Indices]:
    """Runs of items that fill one chunk each, judging by their lengths in the index."""
    totals = np.concatenate([[0], reader.most_rows(items, reader.options).cumsum()])
    start, rows = 0, min(FIRST_ROWS, max_rows)
    while start < len(items):
        end = max(int(np.searchsorted(totals, totals[start] + rows, "right")) - 1, start + 1)
        yield items[start:end]
        start, rows = end, min(2 * rows, max_rows)
