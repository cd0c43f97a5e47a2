"""What both stages give the training loop, short of their batches and losses."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.checkpoint.saved import resume_or_start
from vlfast.data.reader import Split
from vlfast.data.sources import VISUAL_GENOME
from vlfast.engine.experiment import method_name
from vlfast.engine.task import Splits
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.packing import Chunk
from vlfast.models.region_limit import PUBLISHED_ROWS, most_rows
from vlfast.models.start import start_for, with_heads, with_inputs
from vlfast.models.task import EncoderTask
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.settings import LIMITS, VQA, Limits, PretrainRecipe

R = TypeVar("R", bound=PretrainRecipe)


@dataclass(frozen=True)
class SentenceBatch:
    chunk: Chunk
    labels: Tensor  # CC: [sentences], 1 for another image's caption. VQA: [sentences, 10] votes


class SentenceTask(EncoderTask[R]):
    def __init__(self, recipe: R, resume: Path | None = None) -> None:
        self.method = method_name(recipe)
        split, val = splits = Splits.open(recipe, self.method)
        start = resume_or_start(recipe, resume, load_checkpoint, lambda: self._start(recipe, split))
        self.reader = self._reader(split, start)
        self.val_reader = self._reader(val, start) if val else None
        self.shard_source = split
        self.item_shards = split.sample_shards[self.reader.table["sample"]]

        super().__init__(recipe, splits, start)
        self.graphed = self._capturable()

    def sizes(self, items: Indices) -> Indices:
        return self.reader.sizes(items)

    def _reader(self, split: Split, start: Checkpoint) -> SentenceReader:
        return SentenceReader(split, start)

    def _start(self, recipe: R, split: Split) -> Checkpoint:
        start = start_for(split, recipe, True, recipe.adapt)
        start, meanings = self._with_head(start, recipe, split)
        regions = recipe.max_regions
        published = start.feature_source == VISUAL_GENOME and most_rows(split) == PUBLISHED_ROWS
        if regions is None and self.method == VQA and published:
            regions = LIMITS[VQA].max_regions
        limits = asdict(Limits(recipe.max_length, regions))
        return with_inputs(start, recipe, {self.method: limits} | meanings)

    def _with_head(
        self, start: Checkpoint, recipe: R, split: Split
    ) -> tuple[Checkpoint, dict[str, Any]]:
        """With the stage's own head, if it has one, and what a checkpoint records of that."""
        return with_heads(start), {}

    def _parts(self, sizes: Indices) -> Sequence[Indices]:
        """The positions of each pass. They are equally many, so that passes take few shapes."""
        count = min(-(-int(sizes.sum()) // self.max_rows), len(sizes))
        while True:
            parts = np.array_split(np.arange(len(sizes)), count)
            if all(len(at) == 1 or sizes[at].sum() <= self.max_rows for at in parts):
                return parts
            count += 1
