"""The inconsistency loss: which items give way to corrupted dialogs, and those dialogs' batches."""

import functools
import threading
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.data.order import Order
from vlfast.engine.task import Pass
from vlfast.errors import InputError
from vlfast.models.inputs import Inputs
from vlfast.models.packing import pack
from vlfast.models.splitting import split_rounds
from vlfast.ops.dispatch import extension
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.settings import VisDialRecipe

LOSS = "inconsistency"


@dataclass(frozen=True)
class CorruptedBatch:
    inputs: Inputs  # every token is one of its masked rows
    # [tokens, 2], one-hot, with class 1 for corrupted; filler is zero. Its two dimensions also
    # keep these batches' graphs apart from those of clean ones, which end in word labels.
    targets: Tensor


class Corruption:
    def __init__(
        self, recipe: VisDialRecipe, reader: RoundReader, items: Indices, shards: Indices
    ) -> None:
        """`items` are the training rounds, and `shards` hold them."""
        self._recipe, self._reader, self._items = recipe, reader, items
        table, least = reader.table, extension.LEAST_CORRUPTED_ROUNDS
        late = (table["round"] + 1 >= least) & (table["gt_index"] >= 0)
        self._long = np.isin(reader.dialogs[items], reader.dialogs[late])
        if not self._long.any():
            raise InputError(
                f"The inconsistency loss needs dialogs of {least} rounds, and "
                f"{reader.split.folder} has none. Pass --inconsistency None."
            )
        if reader.inputs.history_rounds + 1 < least:
            raise InputError(f"The inconsistency loss needs --history-rounds {least - 1} or more.")
        self._order = Order(shards, recipe.batch_size, recipe.seed, recipe.shuffle_window)
        self._chosen = functools.lru_cache(2)(self._choose)
        self._lock = threading.Lock()

    def chosen(self, epoch: int) -> NDArray[np.bool_]:
        """Per training item, whether it is corrupted. No split of a batch can change that."""
        with self._lock:
            return self._chosen(epoch)

    def passes(
        self, epoch: int, items: Indices, copies: int, max_rows: int, graphed: bool
    ) -> list[Pass[CorruptedBatch]]:
        """`copies` corrupted sequences from each item's dialog."""
        reader, recipe = self._reader, self._recipe
        jumbled = recipe.inconsistency == "jumbled"
        examples = reader.read_corrupted(self._items[items], jumbled, copies, recipe.seed, epoch)
        passes = []
        for (pieces,) in split_rounds(examples, reader.inputs.shared, max_rows):
            chunk = pack(pieces, reader.inputs.shared, bucketed=graphed)
            targets = (chunk.word_labels[:, None] == torch.arange(2)).float()
            batch = CorruptedBatch(chunk.inputs, targets)
            passes.append(Pass(batch, {LOSS: chunk.masked_words}, graphed))
        return passes

    def _choose(self, epoch: int) -> NDArray[np.bool_]:
        chosen, steps = np.zeros_like(self._long), self._order.steps_per_epoch
        for step in range(epoch * steps, (epoch + 1) * steps):
            batch = self._order.batch(step)[1]
            if self._recipe.corrupt == "half":  # an odd batch's last item takes turns
                chosen[batch[1 - step % 2 :: 2]] = True
            else:
                chosen[batch] = step % 2
        return chosen & self._long
