"""Batch norm over all ranks' rows. Unlike `nn.SyncBatchNorm`, it runs on CPUs too."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from vlfast.engine import ranks

Norm = nn.BatchNorm1d | nn.BatchNorm2d


def share_batch_norms(model: nn.Module, counted: bool) -> None:
    """Changes how the model's own train. `counted` is false on a rank whose batch is a stand-in."""
    for norm in model.modules():
        if isinstance(norm, Norm):
            norm.forward = functools.partial(_forward, norm, counted)  # type: ignore[method-assign]


def _forward(norm: Norm, counted: bool, input: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, input)
    # Sums are in float64, so that one exchange serves: the variance is a difference of them.
    if input.dim() == 2:
        rows = input.double()
        moments = torch.stack([torch.ones_like(rows), rows, rows.square()]).sum(1)
        mean, scale = _statistics(norm, moments * counted)
        return ((rows - mean) * scale).to(input.dtype) * norm.weight + norm.bias

    # Feature maps are too large for float64, so each rank first takes its own statistics.
    maps = input.to(norm.weight.dtype)
    variance, mean = (part.double() for part in torch.var_mean(maps, (0, 2, 3), correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    mean, scale = _statistics(norm, moments * (counted * maps[:, 0].numel()))
    scale = scale * norm.weight
    scale, shift = (
        part.to(maps.dtype)[:, None, None] for part in (scale, norm.bias - mean * scale)
    )
    return torch.addcmul(shift, maps, scale).to(input.dtype)


def _statistics(norm: Norm, moments: Tensor) -> tuple[Tensor, Tensor]:
    """All ranks' mean and inverse deviation, from this one's count, sum and sum of squares."""
    count, total, squares = _Sum.apply(moments)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if norm.track_running_stats:
        assert norm.running_mean is not None and norm.running_var is not None
        assert norm.num_batches_tracked is not None and norm.momentum is not None
        with torch.no_grad():
            dtype = norm.running_mean.dtype
            norm.running_mean.lerp_(mean.to(dtype), norm.momentum)
            norm.running_var.lerp_((variance * count / (count - 1)).to(dtype), norm.momentum)
            norm.num_batches_tracked += 1
    return mean, (variance + norm.eps).rsqrt()


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over the ranks too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        ranks.start_sum(values)()
        return values

    backward = forward
