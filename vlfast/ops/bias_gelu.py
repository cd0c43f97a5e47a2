"""What follows a matrix product on a CPU: the bias and exact GELU, and their gradients.

These are the kernels behind `linear`, which holds the definition and chooses the path. Matrices
are [rows, width], in float32 or bfloat16.
"""

import torch
from torch import Tensor

from vlfast.ops.dispatch import address, launch_cpu, rows_obstacle


def bias_gelu(hidden: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Writes GELU(hidden + bias) to `out`, which may be `hidden`, and returns it."""
    hidden, bias = hidden.contiguous(), _floats(bias)
    sizes = _sizes([hidden, out], [bias])
    launch_cpu("bias_gelu_forward_cpu", *map(address, (hidden, bias, out)), *sizes)
    return out


def bias_backward(
    grad: Tensor, hidden: Tensor | None, total: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """Returns the gradient before GELU, and adds its column sums to the float32 `total`.

    `hidden + bias` was GELU's input. Without `hidden` there was no GELU.
    """
    grad, bias = grad.contiguous(), _floats(bias)
    out = grad if hidden is None else torch.empty_like(grad)
    sizes = _sizes([grad, hidden], [total, bias])
    launch_cpu("bias_gelu_backward_cpu", *map(address, (grad, total, hidden, bias, out)), *sizes)
    return out


def _floats(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float().contiguous()


def _sizes(matrices: list[Tensor | None], vectors: list[Tensor | None]) -> tuple[int, int, bool]:
    """The rows, the width and whether they are bf16, if the kernels can take every tensor."""
    first = matrices[0]
    assert first is not None
    if obstacle := rows_obstacle(first):
        raise ValueError(f"The GELU kernel cannot run: {obstacle}.")
    rows, width = first.shape
    kinds = (matrices, first.dtype, (rows, width)), (vectors, torch.float32, (width,))
    for tensors, dtype, shape in kinds:
        for t in (tensor for tensor in tensors if tensor is not None):
            if not (t.is_cpu and t.is_contiguous() and (t.dtype, t.shape) == (dtype, shape)):
                raise ValueError(
                    f"The GELU kernel needs contiguous {dtype} {list(shape)} on the CPU, "
                    f"not {t.dtype} {list(t.shape)} on {t.device}."
                )
    return rows, width, first.dtype == torch.bfloat16
