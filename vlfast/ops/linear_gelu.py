"""The first half of every feed-forward block: GELU(x·weightᵀ + bias), with the exact erf form."""

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.ops import dispatch


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x` [rows, in], `weight` [out, in] and `bias` [out] have the compute dtype.

    The fused path serves scoring only, and runs bias and GELU in cuBLASLt's epilogue. That GELU is
    the tanh approximation, up to 4.8e-4 from the erf form. bf16 rounds a value of 0.25 by as much,
    but finer types would show the difference, so they keep the plain path.
    """
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (x, weight, bias))
    obstacle = None if x.dtype == torch.bfloat16 else "it needs bfloat16 rows"
    if not needs_grad and dispatch.use_kernel("linear_gelu", x, obstacle):
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return linear_gelu_reference(x, weight, bias)


def linear_gelu_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    hidden = functional.linear(x, weight, bias)
    return functional.gelu(hidden) if hidden.requires_grad else torch.ops.aten.gelu_(hidden)
