"""The int8 product of `vlfast.ops.quantised` on an x86 CPU: oneDNN's, between two fused passes."""

import functools
import platform

import torch
from torch import Tensor

from vlfast.ops import dispatch, products
from vlfast.ops.bias_gelu import bias_gelu
from vlfast.ops.quantised import SPREAD, Product, quantise

OFFSET = 128  # oneDNN takes the rows unsigned
PIECE = 512  # rows, whose sums stay in the cache between the product and the pass after it


def obstacle(weight: Tensor) -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return "its int8 product needs an x86 CPU"
    if weight.shape[1] % SPREAD:
        return f"int8 needs a width that is a multiple of {SPREAD}, not {weight.shape[1]}"
    return None


def int8_product(weight: Tensor) -> Product:
    return _Int8Product(*quantise(weight, torch.int8, largest_weight()))


@functools.cache
def largest_weight() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which hold 2·255·63 and no more.

    It asks oneDNN and not the CPU, since oneDNN may be kept from instructions that the CPU has.
    """
    size = products.FINE
    values, ones = torch.full((size, size), 127, dtype=torch.int8), torch.ones(size, 1)
    sums = _Int8Product(values, ones).sums(torch.full((size, size), 255, dtype=torch.uint8))
    return 127 if bool((sums == size * 127 * 127).all()) else 63


class _Int8Product:
    def __init__(self, values: Tensor, scales: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(values, [PIECE, values.shape[1]])
        self._scales, self._width = scales.flatten(), values.shape[1]
        self._ones = torch.ones(1)
        self._zeros = torch.zeros(1, dtype=torch.int64)
        self._offsets = -OFFSET * values.sum(1).float()

    def __call__(self, x: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
        if x.shape[1] != self._width or x.dtype not in products.DTYPES:
            raise ValueError(f"The rows must be float32 or bf16, and {self._width} wide.")
        x, is_bf16 = x.contiguous(), x.dtype == torch.bfloat16
        out = x.new_empty(len(x), len(self._scales))
        shift = torch.zeros_like(self._scales)
        if bias is not None:
            shift += bias
        for start in range(0, len(x), PIECE):
            rows, target = x[start : start + PIECE], out[start : start + PIECE]
            padded = len(rows) + -len(rows) % products.FINE
            values = torch.empty(padded, self._width, dtype=torch.uint8)
            scales = torch.empty(len(rows))
            addresses = map(dispatch.address, (rows, values, scales))
            dispatch.launch_cpu("quantise_rows", *addresses, *rows.shape, is_bf16)
            sums = self.sums(values)
            addresses = map(dispatch.address, (sums, scales, self._scales, shift, target))
            dispatch.launch_cpu("rescale_rows", *addresses, *target.shape, is_bf16)
            if gelu:
                bias_gelu(target, None, target)
        return out

    def sums(self, values: Tensor) -> Tensor:
        """float32 [rows, out]: the integer products of the weight and `values` - OFFSET."""
        weight = self._packed, self._ones, self._zeros, self._offsets
        return torch.ops.onednn.qlinear_pointwise(
            values, 1.0, 0, *weight, 1.0, 0, torch.float32, "none", [], ""
        )
