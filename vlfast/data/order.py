"""Which items each step trains on: a pure function of the seed and the step."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.errors import InputError


class Order:
    """Each epoch shuffles the shards, then the items within each `window` of shards.

    `item_shards` gives the shard of each item. With no window, all items are shuffled together.
    The last partial batch is dropped, unless it is the only one.
    """

    def __init__(
        self, item_shards: NDArray[Any], batch_size: int, seed: int, window: int | None = None
    ) -> None:
        if not len(item_shards):
            raise InputError("There are no items to train on. Check the data set and the recipe.")
        if batch_size < 1:
            raise InputError(f"The batch size is {batch_size}. It must be at least 1.")
        if window is not None and window < 1:
            raise InputError(f"The window is {window} shards. It must be at least 1.")
        self._shards = np.unique(item_shards, return_inverse=True)[1]  # those with items, from 0
        self._batch_size = batch_size
        self._seed = seed % 2**64
        self._window = window
        self._epochs: dict[int, NDArray[np.int64]] = {}
        self._lock = threading.Lock()
        self.steps_per_epoch = max(len(item_shards) // batch_size, 1)

    def batch(self, step: int) -> tuple[int, NDArray[np.int64]]:
        """The epoch and the item indices of a step. Steps and epochs count from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        with self._lock:
            if epoch not in self._epochs:
                if len(self._epochs) == 2:  # threads that read ahead straddle one boundary
                    del self._epochs[next(iter(self._epochs))]
                self._epochs[epoch] = self._shuffle(epoch)
            items = self._epochs[epoch]
        return epoch, items[position * self._batch_size :][: self._batch_size].copy()

    def _shuffle(self, epoch: int) -> NDArray[np.int64]:
        # NumPy keeps a bit generator's raw stream the same across versions, but not its shuffles.
        bits = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=(epoch,)))
        items = np.argsort(bits.random_raw(len(self._shards)), kind="stable")
        if self._window is None:
            return items
        places = np.argsort(bits.random_raw(self._shards.max() + 1), kind="stable")
        return items[np.argsort(places[self._shards[items]] // self._window, kind="stable")]
