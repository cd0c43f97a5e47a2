"""BERT's text embedding: LayerNorm of the sum of a row from each of three tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.ops import dispatch
from vlfast.ops.add_norm import norm_backward, width_obstacle
from vlfast.ops.gradient_sums import GradientSum


def embed(
    tables: Sequence[Tensor],
    indices: Sequence[Tensor],
    gain: Tensor,
    shift: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """[rows, width] in `dtype`, computed in the tables' precision. For an index outside its
    table, the CUDA kernel gives NaN and the other paths raise.
    """
    if dispatch.use_kernel("embed", gain, _obstacle((gain, shift, *tables), indices, dtype)):
        return _Embed.apply(eps, indices, torch.is_grad_enabled(), gain, shift, *tables).to(dtype)
    return embed_reference(tables, indices, gain, shift, eps).to(dtype)


def embed_reference(
    tables: Sequence[Tensor], indices: Sequence[Tensor], gain: Tensor, shift: Tensor, eps: float
) -> Tensor:
    rows = functional.embedding(indices[0], tables[0])
    for table, index in zip(tables[1:], indices[1:], strict=True):
        rows += functional.embedding(index, table)
    return functional.layer_norm(rows, gain.shape, gain, shift, eps)


def _obstacle(
    floats: Sequence[Tensor], indices: Sequence[Tensor], dtype: torch.dtype
) -> str | None:
    width, rows, device = len(floats[0]), len(indices[0]), floats[0].device
    gpu = dispatch.on_gpu(floats[0])
    if gpu and dtype != torch.bfloat16:
        return "it needs bfloat16 rows"
    if any((t.dtype, t.shape[-1], t.device) != (torch.float32, width, device) for t in floats):
        return "it needs float32 tables of one width"
    if any((t.dtype, t.shape, t.device) != (torch.int32, (rows,), device) for t in indices):
        return "it needs int32 indices of one length"
    return width_obstacle(width) if gpu else None


def _lookups(tables: Sequence[Tensor], indices: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    pairs = zip(tables, indices, strict=True)
    return [(table.data_ptr(), len(table), index.data_ptr()) for table, index in pairs]


class _Embed(torch.autograd.Function):
    """Gives bf16 rows on a GPU, and float32 ones on a CPU."""

    @staticmethod
    def forward(
        ctx: Any, eps: float, indices: Sequence[Tensor], save: bool, *parameters: Tensor
    ) -> Tensor:
        gain, shift, *tables = map(dispatch.aligned, parameters)
        indices = [index.contiguous() for index in indices]
        gpu = dispatch.on_gpu(gain)
        out = gain.new_empty(len(indices[0]), len(gain), dtype=torch.bfloat16 if gpu else None)
        saved = (torch.empty_like(out), gain.new_empty(len(out))) if save else (None, None)
        addresses = map(dispatch.address, (gain, shift, out, *saved))
        arguments = _lookups(tables, indices), *addresses, *out.shape, eps
        if gpu:
            dispatch.launch("embed_forward", out, *arguments)
        else:
            dispatch.launch_cpu("embed_forward_cpu", *arguments)
        ctx.save_for_backward(*saved, *indices)
        ctx.parameters = parameters
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        normalised, inverse_std, *indices = ctx.saved_tensors
        gain, shift, *tables = ctx.parameters
        sums = GradientSum(gain), GradientSum(shift)
        totals = torch.zeros_like(gain), *(one.total for one in sums)  # there is no bias
        grad = norm_backward(out_grad, normalised, inverse_std, gain, 0.0, None, *totals)[0].float()
        table_grads = (_dense_grads if dispatch.on_gpu(grad) else _add_rows)(grad, tables, indices)
        return None, None, None, *(one.for_autograd() for one in sums), *table_grads


def _dense_grads(
    grad: Tensor, tables: Sequence[Tensor], indices: Sequence[Tensor]
) -> list[Tensor | None]:
    return [
        torch.ops.aten.embedding_dense_backward(grad, index, len(table), -1, False)
        if table.requires_grad
        else None
        for table, index in zip(tables, indices, strict=True)
    ]


def _add_rows(
    grad: Tensor, tables: Sequence[Tensor], indices: Sequence[Tensor]
) -> list[Tensor | None]:
    """Touches only the rows that were looked up, which are few of a vocabulary's."""
    sums = {i: GradientSum(table) for i, table in enumerate(tables) if table.requires_grad}
    lookups = _lookups([one.total for one in sums.values()], [indices[i] for i in sums])
    dispatch.launch_cpu("embed_backward_cpu", lookups, grad.data_ptr(), *grad.shape)
    return [sums[i].for_autograd() if i in sums else None for i in range(len(tables))]
