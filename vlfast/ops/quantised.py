"""`linear` with both factors rounded to eight bits, for scoring. The format is a dtype.

In either format a row's result does not depend on the rest of its batch, and no calibration data
is needed.

In int8, each row of `x` and each row of the weight has its own scale. A few of BERT's columns hold
values far larger than the rest, which would leave few levels for the others. So both factors are
first multiplied by one orthogonal matrix, which spreads each column over 16. That leaves the
product as it was.

FP8 is equally precise from 1/64 to 448, which covers a block's rows, so they are rounded as they
are. The weight has one scale.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.ops import fp8

Product = Callable[
    [Tensor, Tensor | None, bool], Tensor
]  # of x, the bias, and whether GELU follows

SPREAD = 16
SMALLEST_PEAK = 1e-30  # gives a row of zeros a scale


def quantised_product(weight: Tensor, format: torch.dtype) -> Product:
    """Rounds `weight` [out, in] once, for all the products that follow."""
    return functools.partial(quantised_reference, *quantise_weight(weight, format))


def quantised_reference(
    values: Tensor, scales: Tensor, x: Tensor, bias: Tensor | None, gelu: bool
) -> Tensor:
    """Simulates the product in float32. `values` and `scales` are those of the weight."""
    rows, row_scales = (
        (fp8.rounded(x), 1) if values.dtype == fp8.FORMAT else quantise(x, values.dtype)
    )
    out = functional.linear(rows.float(), values.float()) * row_scales * scales.T
    out = out if bias is None else out + bias
    return (functional.gelu(out) if gelu else out).to(x.dtype)


def quantise_weight(weight: Tensor, format: torch.dtype) -> tuple[Tensor, Tensor]:
    """Its values in `format`, and the float32 scales to multiply them by."""
    if format != fp8.FORMAT:
        return quantise(weight, format)
    scale = weight.float().abs().amax((0, 1), keepdim=True).clamp(min=SMALLEST_PEAK) / fp8.LARGEST
    return fp8.rounded(weight.float() / scale), scale


def quantise(rows: Tensor, format: torch.dtype, largest: float = 0) -> tuple[Tensor, Tensor]:
    """Values [rows, width] in an integer `format`, and their float32 scales [rows, 1].

    Each row's peak becomes `largest`, by default the format's own.
    """
    rows, largest = _spread(rows.float()), largest or torch.iinfo(format).max
    scales = rows.abs().amax(1, keepdim=True).clamp(min=SMALLEST_PEAK) / largest
    return (rows / scales).clamp(-largest, largest).round().to(format), scales


def _spread(rows: Tensor) -> Tensor:
    """A Hadamard transform across the row's equal parts."""
    count = math.gcd(rows.shape[1], SPREAD)
    parts = rows.unflatten(1, (count, -1))
    for _ in range(count.bit_length() - 1):
        even, odd = parts[:, 0::2], parts[:, 1::2]
        parts = torch.cat([even + odd, even - odd], 1)
    return parts.flatten(1) / math.sqrt(count)
