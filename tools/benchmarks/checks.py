"""What an output must pass before it is timed."""

from collections.abc import Iterable

import torch
from torch import Tensor


class CheckFailed(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def require_close(
    what: str, got: Tensor, exact: Tensor, rounded: Tensor | None = None, tolerance: float = 1e-3
) -> None:
    """The error's norm may be `tolerance` of the reference's.

    `rounded` is stock PyTorch's result in bf16, which earns `got` three times its own error.
    """
    require(got.shape == exact.shape, f"{what}: shape {list(got.shape)}, not {list(exact.shape)}.")
    got, rounded = got.to(exact.device), None if rounded is None else rounded.to(exact.device)
    scale = _norm(exact)
    require(scale > 0, f"{what}: the reference is zero or NaN, so nothing can be compared.")
    error = _norm(got - exact) / scale
    allowed = tolerance + (0 if rounded is None else 3 * _norm(rounded - exact) / scale)
    require(
        error <= allowed, f"{what}: relative error {error:.2g}, where {allowed:.2g} is allowed."
    )


def require_scores(got: Tensor, exact: Tensor, rounded: Tensor | None) -> None:
    """Judged against the spread within a round, which with random weights is far below the mean."""
    mean = exact.mean(1, keepdim=True)
    require_close("scores", got - mean, exact - mean, None if rounded is None else rounded - mean)


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def _norm(values: Tensor) -> float:
    return torch.linalg.vector_norm(values, dtype=torch.float64).item()
