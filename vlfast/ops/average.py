"""Averages each run of neighbouring rows into one row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Runs:
    """Filler rows have no share, so filler runs come out as zeros and pass no gradient back."""

    starts: Tensor  # [runs] each one's first row
    owners: Tensor  # [rows] each one's run
    shares: Tensor  # [rows] one over the length of that run

    @classmethod
    def of(cls, lengths: NDArray[np.int32], rows: int, runs: int) -> "Runs":
        """With filler up to these sizes. Filler rows need at least one filler run."""
        # One thread sums a whole run, so the filler rows are spread over all the filler runs.
        spread = np.diff(np.linspace(0, rows - lengths.sum(), runs - len(lengths) + 1, dtype=int))
        counts = np.concatenate([lengths, spread])
        shares = np.concatenate([1 / lengths, np.zeros(len(spread))])
        starts, owners = counts.cumsum() - counts, np.arange(runs).repeat(counts)
        return cls(*map(torch.from_numpy, (starts, owners, shares.repeat(counts))))


def average(rows: Tensor, runs: Runs) -> Tensor:
    """From [rows, width] to [runs, width], summing in at least float32."""
    return _Average.apply(rows, runs.starts, runs.owners, runs.shares.to(rows.dtype))


class _Average(torch.autograd.Function):
    """One pass over the rows each way. `embedding_bag`'s own backward pass would sort them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, starts: Tensor, owners: Tensor, shares: Tensor) -> Tensor:
        each = torch.arange(len(rows), device=rows.device)
        ctx.save_for_backward(each, owners, shares)
        return _sums(rows, each, starts, shares)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        each, owners, shares = ctx.saved_tensors
        return _sums(grad, owners, each, shares), None, None, None


def _sums(table: Tensor, index: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    table = table.detach().contiguous()
    return functional.embedding_bag(index, table, starts, mode="sum", per_sample_weights=weights)
