"""The quantised `linear` on a GPU's FP8 tensor cores."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

FORMAT = torch.float8_e4m3fn
LARGEST = torch.finfo(FORMAT).max
_COPY = "_in_fp8"


def new_copy(rows: Tensor) -> Tensor:
    """For a kernel that writes `rows` in both formats. They must not change afterwards."""
    setattr(rows, _COPY, copy := torch.empty_like(rows, dtype=FORMAT))
    return copy


def rounded(rows: Tensor) -> Tensor:
    """Rows need no scale in a floating format, so the pass that makes them can round them."""
    copy = rows if rows.dtype == FORMAT else getattr(rows, _COPY, None)
    return rows.clamp(-LARGEST, LARGEST).to(FORMAT) if copy is None else copy


def obstacle(weight: Tensor) -> str | None:
    if weight.dtype != torch.bfloat16 or any(size % 16 for size in weight.shape):
        return "FP8 needs bfloat16 rows, and widths that are multiples of 16"
    return None


@dataclass
class Product:
    values: Tensor  # [out, in]
    scale: Tensor  # float32, one for the whole weight
    _one: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._one = torch.ones_like(self.scale)

    def __call__(self, x: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
        factors = rounded(x).contiguous(), self.values.T, self._one, self.scale
        out = torch._scaled_mm(*factors, bias, out_dtype=torch.bfloat16, use_fast_accum=True)
        return functional.gelu(out) if gelu else out
