"""VisDial-BERT's Adam, in place on flat float32 buffers. At update n:

    θ ← θ − rate·√(1 − β₂ⁿ)/(1 − β₁ⁿ) · m/(√v + ε),  then  θ ← θ·(1 − rate·decay)

Unlike in `torch.optim.AdamW`, ε joins the uncorrected √v and the decay follows the step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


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

    `healthy` is a bool scalar on the same device. Where it is false, only `grad` changes.
    """
    adam_reference(weights, grad, mean, square, copy, healthy, step)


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
