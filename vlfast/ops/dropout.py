"""Dropout by itself, where no other op's pass includes it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.ops import dispatch


def drop(rows: Tensor, rate: float) -> Tensor:
    """Of [rows, width]. On a GPU, torch's own is as fast as a kernel of ours would be."""
    on_cpu = rate > 0 and not dispatch.on_gpu(rows)
    if on_cpu and dispatch.use_kernel("dropout", rows, dispatch.rows_obstacle(rows)):
        return _Dropout.apply(rows, rate, dispatch.dropout_seed(rows, rate))
    return functional.dropout(rows, rate)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, rate: float, seed: Tensor) -> Tensor:
        ctx.rate, ctx.seed = rate, seed
        rows = rows.contiguous()
        out = torch.empty_like(rows)
        settings = *rows.shape, rows.dtype == torch.bfloat16, rate, seed.data_ptr()
        dispatch.launch_cpu("dropout_cpu", rows.data_ptr(), out.data_ptr(), *settings)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, ctx.rate, ctx.seed), None, None
