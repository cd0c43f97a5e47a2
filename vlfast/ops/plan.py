"""The plan: which keys each packed query row attends to. One serves every layer of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.ops.dispatch import extension

STOCK_TILE = 64  # query rows per block of the stock path, where rows have own ranges

Lengths = Sequence[int] | NDArray[np.integer] | Tensor
Device = torch.device | str


@dataclass(frozen=True)
class PaddedBlocks:
    """A plan as `scaled_dot_product_attention` takes it."""

    count: int
    # An index is None where the rows already lie in its order, as equal runs of regions do.
    queries: Tensor | None  # [blocks · longest query count] rows
    keys: Tensor | None  # [blocks · longest key count] rows
    mask: Tensor | None  # [blocks, 1, 1 or queries, keys], true where a query sees a key
    slots: Tensor | None  # [query_rows], each row's place among the blocks' queries
    filler: Tensor | None  # [query_rows, 1], true for rows in no run


@dataclass(frozen=True)
class AttentionPlan:
    """Each run of query rows attends to one common key range, and each row also to its own.

    Ranges are half-open. Runs ascend, and no two share a query or a key. A run with no queries
    is filler; any other has at least one common key. A run's own ranges follow its common range
    and, where not empty, never move backwards. Rows outside every run are filler and get zeros.

    The kernel reads only `work` and the integers. Those and the shape of `work` depend only on
    (len(runs), query_rows, key_rows, own is None), so a captured graph can replay a new plan.
    """

    runs: NDArray[np.int32]  # [runs, 4]: query start, query end, key start, key end
    own: NDArray[np.int32] | None  # [query_rows, 2]: key start, key end
    query_rows: int
    key_rows: int
    work: Tensor  # int32, laid out in csrc/attention/work.h
    query_tiles: int
    key_tiles: int
    _blocks: dict[torch.device, PaddedBlocks] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def build(
        cls, runs: NDArray[np.int32], own: NDArray[np.int32] | None, query_rows: int, key_rows: int
    ) -> "AttentionPlan":
        """Raises ValueError if the ranges break the rules above. Releases the GIL."""
        work, *tiles = extension.attention_work(runs, own, query_rows, key_rows)
        return cls(runs, own, query_rows, key_rows, torch.from_numpy(work), *tiles)

    @classmethod
    def from_lengths(
        cls, lengths: Lengths, key_lengths: Lengths | None = None, device: Device = "cpu"
    ) -> "AttentionPlan":
        """For sequences that lie back to back. Each attends to itself, or to its run of keys."""
        queries = _bounds("lengths", lengths)
        keys = queries if key_lengths is None else _bounds("key_lengths", key_lengths)
        if len(keys) != len(queries):
            raise ValueError("lengths and key_lengths must have one entry for each sequence")
        runs = np.stack([queries[:-1], queries[1:], keys[:-1], keys[1:]], 1)
        return cls.build(runs, None, int(queries[-1]), int(keys[-1])).to(device)

    @classmethod
    def from_shared_lengths(
        cls, contexts: Lengths, options: Sequence[Lengths], device: Device = "cpu"
    ) -> "AttentionPlan":
        """For contexts that are each followed by their options, which see it and themselves."""
        sizes = np.diff(_bounds("contexts", contexts))
        if len(options) != len(sizes):
            raise ValueError("options must have one list of lengths for each context")
        runs, own, start = [], [np.empty((0, 2), np.int32)], 0
        for size, lengths in zip(sizes.tolist(), options, strict=True):
            bounds = start + size + _bounds("options", lengths)
            spans = np.stack([bounds[:-1], bounds[1:]], 1)
            own += [np.zeros((size, 2), np.int32), spans.repeat(np.diff(bounds), 0)]
            runs.append((start, bounds[-1], start, start + size))
            start = int(bounds[-1])
        table = np.array(runs, np.int32).reshape(-1, 4)
        return cls.build(table, np.concatenate(own), start, start).to(device)

    def to(self, device: Device) -> "AttentionPlan":
        """With `work` on that device, where the kernel needs it."""
        return replace(self, work=self.work.to(device))

    def padded(self, device: torch.device) -> PaddedBlocks:
        if device not in self._blocks:
            self._blocks[device] = self._pad(device)
        return self._blocks[device]

    def _pad(self, device: torch.device) -> PaddedBlocks:
        runs = self.runs[self.runs[:, 1] > self.runs[:, 0]].astype(np.int64)
        if self.own is not None:  # short blocks, so that each spans few own ranges
            runs = np.array(
                [
                    (first, min(first + STOCK_TILE, end), *common)
                    for start, end, *common in runs.tolist()
                    for first in range(start, end, STOCK_TILE)
                ]
            )
        start, end, key_start, key_end = runs.T[:, :, None]
        queries = start + np.arange((end - start).max())
        real = queries < end
        queries = np.minimum(queries, end - 1)
        common = key_end - key_start

        if self.own is None:
            column = np.arange(common.max())
            mask = (column < common)[:, None]
            keys = np.minimum(key_start + column, key_end - 1)
        else:
            low, high = self.own[queries].transpose(2, 0, 1)
            span_start = np.where(low < high, low, self.key_rows).min(1, keepdims=True)
            span_end = np.where(low < high, high, 0).max(1, keepdims=True)
            count = common + np.maximum(span_end - span_start, 0)
            column = np.arange(count.max())
            keys = column + np.where(column < common, key_start, span_start - common)
            keys = np.where(column < count, keys, key_start)
            owned = (keys[:, None] >= low[:, :, None]) & (keys[:, None] < high[:, :, None])
            mask = (column < common)[:, None] | owned

        slots = np.full(self.query_rows, -1)
        slots[queries[real]] = np.flatnonzero(real)
        filler = slots[:, None] < 0

        def move(array: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        def index(places: NDArray[np.int64], rows: int) -> Tensor | None:
            return None if np.array_equal(places.ravel(), np.arange(rows)) else move(places.ravel())

        return PaddedBlocks(
            len(runs),
            index(queries, self.query_rows),
            index(keys, self.key_rows),
            None if mask.all() else move(mask[:, None]),
            index(np.maximum(slots, 0), queries.size),
            move(filler) if filler.any() else None,
        )


def _bounds(name: str, lengths: Lengths) -> NDArray[np.int32]:
    """Where each run starts, then where the last one ends."""
    values = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    whole = values.ndim == 1 and (values.dtype.kind in "iu" or not values.size)
    if not whole or (values < 0).any() or values.sum(dtype=np.float64) >= 2**31:
        raise ValueError(f"{name} must be a list of whole numbers from 0, with a sum under 2**31")
    return np.concatenate([[0], values.cumsum()]).astype(np.int32)
