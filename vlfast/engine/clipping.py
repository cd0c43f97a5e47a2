"""Clips each tensor of a flat gradient by itself, in a few launches however many they are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class TensorClipper:
    def __init__(self, grad: Tensor, starts: Sequence[int], largest: float) -> None:
        """Tensor i lies from `starts[i]` to the next start. Any gap before that holds zeros."""
        block = math.gcd(*starts, len(grad))
        bounds = torch.tensor([*starts, len(grad)]) // block
        self._blocks, self._largest = grad.view(-1, block), largest
        self._bounds = bounds.to(grad.device)
        self._owners = torch.repeat_interleave(bounds.diff()).to(grad.device)  # [blocks]

    def clip(self) -> None:
        squares = torch.linalg.vector_norm(self._blocks, dim=1).double().square_()
        # Unlike index_add, this sums in a fixed order, so the ranks' weights stay identical.
        norms = torch.segment_reduce(squares, "sum", offsets=self._bounds, unsafe=True).sqrt_()
        scales = (self._largest / (norms + 1e-6)).clamp_(max=1).to(self._blocks.dtype)
        self._blocks.mul_(scales.index_select(0, self._owners)[:, None])
