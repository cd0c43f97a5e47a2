"""Which items each step trains on: a pure function of the seed and the step."""

import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlfast.errors import InputError

BLOCK = 1 << 16  # items handled at once, so that memory follows the window and not the set


class Stage(NamedTuple):
    """Shards that a reader needs together."""

    shards: list[int]
    end: int  # how many batches it has taken once it no longer needs them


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
        self._item_shards = item_shards
        length = int(item_shards.max()) + 1
        self._counts = np.zeros(length, np.int64)  # of each shard's items
        for first in range(0, len(item_shards), BLOCK):
            self._counts += np.bincount(item_shards[first : first + BLOCK], minlength=length)
        self.shards = np.flatnonzero(self._counts)  # those with items
        self._batch_size = min(batch_size, len(item_shards))
        self._seed = seed % 2**64
        self.window = window
        # Threads that read ahead straddle one boundary.
        self._windows = functools.lru_cache(2)(self._shuffle_shards)
        self._items = functools.lru_cache(2)(self._shuffle_items)
        self._lock = threading.Lock()
        self.steps_per_epoch = len(item_shards) // self._batch_size

    def batch(self, step: int) -> tuple[int, NDArray[np.int64]]:
        """The epoch and the item indices of a step. Steps and epochs count from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        start, end = position * self._batch_size, (position + 1) * self._batch_size
        with self._lock:
            bounds = self._windows(epoch)[1]
            first, last = np.searchsorted(bounds, [start, end - 1], "right") - 1
            parts = [
                self._items(epoch, window)[max(start - bounds[window], 0) : end - bounds[window]]
                for window in range(first, last + 1)
            ]
        return epoch, np.concatenate(parts, dtype=np.int64)

    def stages(self, start: int, stop: int) -> Iterator[Stage]:
        """The windows that the steps from `start` to before `stop` read, in turn."""
        size, steps = self._batch_size, self.steps_per_epoch
        for epoch in range(start // steps, -(-stop // steps)):
            windows, bounds = self._shuffle_shards(epoch)
            for shards, (low, high) in zip(windows, itertools.pairwise(bounds), strict=True):
                first = max(epoch * steps + low // size, start)
                end = min(epoch * steps + min(-(-high // size), steps), stop)
                if first < end:
                    yield Stage(shards.tolist(), int(end - start))

    def _bits(self, epoch: int) -> np.random.PCG64:
        """A sort key for each item, then one for each shard."""
        # NumPy keeps a bit generator's raw stream the same across versions, but not its shuffles.
        return np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=(epoch,)))

    def _shuffle_shards(self, epoch: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
        """Each window's shards, and where in the epoch the windows start and end."""
        keys = self._bits(epoch).advance(len(self._item_shards)).random_raw(len(self.shards))
        shards = self.shards[np.argsort(np.argsort(keys, kind="stable"))]
        size = self.window or len(shards)
        windows = np.split(shards, range(size, len(shards), size))
        return windows, np.cumsum([0, *(self._counts[window].sum() for window in windows)])

    def _shuffle_items(self, epoch: int, window: int) -> NDArray[np.unsignedinteger]:
        shards, total = self._windows(epoch)[0][window], len(self._item_shards)
        inside = np.isin(np.arange(len(self._counts)), shards)
        count, end, bits = self._counts[shards].sum(), 0, self._bits(epoch)
        items, keys = np.empty(count, np.min_scalar_type(total)), np.empty(count, np.uint64)
        for first in range(0, total, BLOCK):
            chosen = np.flatnonzero(inside[self._item_shards[first : first + BLOCK]])
            if len(chosen):
                start, end = end, end + len(chosen)
                items[start:end], keys[start:end] = first + chosen, bits.random_raw(BLOCK)[chosen]
            else:
                bits.advance(BLOCK)
        return items[np.argsort(keys, kind="stable")]
