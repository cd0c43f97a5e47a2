"""Batch norm over all ranks' rows. Unlike `nn.SyncBatchNorm`, it runs on CPUs too."""

from typing import Any

import torch
from torch import Tensor, nn

from vlfast.engine import ranks


def share_batch_norms(model: nn.Module, counted: bool) -> None:
    """Replaces the model's own. `counted` is false on a rank whose batch is a stand-in."""
    norms = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.BatchNorm1d)]
    for name, norm in norms:
        model.set_submodule(name, _SharedNorm(norm, counted))


class _SharedNorm(nn.BatchNorm1d):
    def __init__(self, norm: nn.BatchNorm1d, counted: bool) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        self.load_state_dict(norm.state_dict(), assign=True)
        self.counted = counted

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None and self.momentum is not None
        rows = input.double()  # so that one exchange serves: the variance is a difference of sums
        moments = torch.stack([torch.ones_like(rows), rows, rows.square()]).sum(1)
        count, total, squares = _Sum.apply(moments * self.counted)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean.to(input.dtype), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).to(input.dtype), self.momentum)
            self.num_batches_tracked += 1
        normal = ((rows - mean) * (variance + self.eps).rsqrt()).to(input.dtype)
        return normal * self.weight + self.bias


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over the ranks too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        ranks.start_sum(values)()
        return values

    backward = forward
