"""The end of every block: LayerNorm(residual + dropout(x + bias))."""

from torch import Tensor
from torch.nn import functional


def add_norm(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    dropout: float = 0.0,
) -> Tensor:
    """`x`, `residual` [rows, width] and `bias` have the compute dtype; the rest at least float32."""
    return add_norm_reference(x, bias, residual, gain, shift, eps, dropout)


def add_norm_reference(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    dropout: float = 0.0,
) -> Tensor:
    total = functional.dropout(x + bias, dropout).add_(residual)
    return functional.layer_norm(total, gain.shape, gain.to(x.dtype), shift.to(x.dtype), eps)
