"""The first half of every feed-forward block: GELU(x·weightᵀ + bias), with the exact erf form."""

import torch
from torch import Tensor
from torch.nn import functional


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x` [rows, in], `weight` [out, in] and `bias` [out] have the compute dtype."""
    return linear_gelu_reference(x, weight, bias)


def linear_gelu_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    hidden = functional.linear(x, weight, bias)
    return functional.gelu(hidden) if hidden.requires_grad else torch.ops.aten.gelu_(hidden)
