"""Lets a backward kernel add a parameter's gradient straight to the optimiser's float32 sum.

Returned to autograd instead, each gradient would cross memory twice more, and round to bf16.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Lookup = Callable[[Tensor], Tensor | None]

_lookup: Lookup | None = None  # a global, since autograd runs backward on threads of its own


@contextmanager
def summing_into(lookup: Lookup) -> Iterator[None]:
    """`lookup` gives a parameter's sum, if it has one. Autograd then sees None for its gradient."""
    global _lookup
    before, _lookup = _lookup, lookup
    try:
        yield
    finally:
        _lookup = before


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)


class GradientSum:
    """Where a backward pass adds to a parameter's gradient: the optimiser's sum, or zeros."""

    def __init__(self, parameter: Tensor) -> None:
        total = _lookup(parameter) if _lookup else None
        self._dtype = parameter.dtype if total is None else None
        self.total = (
            parameter.new_zeros(parameter.shape, dtype=torch.float32) if total is None else total
        )

    def for_autograd(self) -> Tensor | None:
        return None if self._dtype is None else self.total.to(self._dtype)
