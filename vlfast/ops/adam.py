"""VisDial-BERT's Adam, in place on flat float32 buffers. At update n:

    θ ← θ - rate·√(1 - β₂ⁿ)/(1 - β₁ⁿ) · m/(√v + ε),  then  θ ← θ·(1 - rate·decay)

Unlike in `torch.optim.AdamW`, ε joins the uncorrected √v and the decay follows the step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vlfast.errors import InputError
from vlfast.ops import dispatch


@dataclass(frozen=True)
class AdamStep:
    number: int  # n, from 1
    rate: float
    decay: float
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-6

    @property
    def size(self) -> float:
        return self.rate * math.sqrt(1 - self.beta2**self.number) / (1 - self.beta1**self.number)

    @property
    def coefficients(self) -> tuple[float, float, float, float, float]:
        """What the extension takes. Differences from 1 are taken before rounding to float32."""
        return 1 - self.beta1, 1 - self.beta2, self.eps, self.size, 1 - self.rate * self.decay


def adam(
    weights: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    copy: Tensor | None,
    healthy: Tensor,
    step: AdamStep,
) -> None:
    """Updates the weights and both moments, writes the bf16 `copy`, and zeroes `grad`.

    `healthy` is a bool scalar on the same device. Where it is false, only `grad` changes, given
    that `copy` held the rounded weights. `step` is passed by value, so a CUDA graph that captured
    this call would repeat one rate.
    """
    state = [weights, grad, mean, square]
    buffers = state if copy is None else [*state, copy]
    _check(buffers, healthy)
    fusable = (
        all(buffer.dtype == torch.float32 for buffer in state)
        and (copy is None or copy.dtype == torch.bfloat16)
        and all(buffer.is_contiguous() for buffer in buffers)
    )
    addresses = [dispatch.address(buffer) for buffer in (*state, copy)]
    arguments = (*addresses, weights.numel(), step.coefficients)
    gpu = dispatch.on_gpu(weights)
    misaligned = gpu and any(at % 16 for at in addresses)
    obstacle = "a buffer is not 16-byte aligned" if misaligned else None
    fused = fusable and dispatch.use_kernel("adam", weights, obstacle)
    if fused and gpu:
        dispatch.launch("adam_cuda", weights, *arguments, healthy.data_ptr())
    elif fused and healthy:
        dispatch.launch_cpu("adam_cpu", *arguments)
    else:
        adam_reference(weights, grad, mean, square, copy, healthy, step)
    torch.autograd.graph.increment_version(buffers)  # torch cannot see the extension's writes


def _check(buffers: list[Tensor], healthy: Tensor) -> None:
    kinds = {f"{list(buffer.shape)} on {buffer.device}" for buffer in buffers}
    if len(kinds) > 1:
        raise InputError(f"Adam's buffers must be alike, not {' and '.join(sorted(kinds))}.")
    if (healthy.dtype, healthy.numel(), healthy.device) != (torch.bool, 1, buffers[0].device):
        raise InputError(f"Adam's `healthy` must be one bool on {buffers[0].device}.")


def adam_reference(
    weights: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    copy: Tensor | None,
    healthy: Tensor,
    step: AdamStep,
) -> None:
    gate = healthy.to(weights.dtype)
    grad.masked_fill_(~healthy, 0)
    mean.lerp_(grad, gate * (1 - step.beta1))
    square.lerp_(grad.square_(), gate * (1 - step.beta2))
    scale = torch.sqrt(square, out=grad).add_(step.eps)
    weights.addcmul_(torch.div(mean, scale, out=grad), gate, value=-step.size)
    weights.mul_(1 - gate * (step.rate * step.decay))
    if copy is not None:
        copy.copy_(weights)
    grad.zero_()
