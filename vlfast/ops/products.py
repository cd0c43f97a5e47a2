"""A CPU's large matrix products, each through the library that is fastest for it.

oneDNN, which torch ships, compiles code for every shape and keeps it. Rows therefore reach it in
pieces of 15 sizes, or its cache would grow by gigabytes over a run.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.ops.dispatch import extension, launch_cpu
from vlfast.ops.quantised import Product

FINE, COARSE, MOST = 64, 512, 4096  # rows: a tail's step, a piece's step, and a piece's limit
CACHED_ROWS = 1024  # of a piece whose result is copied, which it should still find in the cache
SMALLEST_WEIGHT = 1 << 16  # values; in float32, oneDNN does not repay its overhead on fewer
DTYPES = torch.float32, torch.bfloat16


@functools.cache
def has_bf16() -> bool:
    """Whether the CPU multiplies in bf16, and oneDNN is allowed to use that."""
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def onednn_beats_mkl() -> bool:
    """In float32. MKL, torch's own choice, uses AVX-512 on Intel's processors alone."""
    wide = torch.cpu._is_avx512_supported() and torch.backends.mkldnn.is_available()
    return bool(wide and not extension.is_intel)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias. All have one dtype, and none needs a gradient."""
    if not _on_onednn(weight):
        wide = None if bias is None else bias.float()
        return functional.linear(x.float(), weight.float(), wide).to(x.dtype)
    if weight.dtype == torch.float32:
        return _packed_product(_pack(weight), x, bias, False)
    out = x.new_empty(len(x) + FINE, len(weight))
    for rows, piece in pieces(x):
        target = out[rows.start : rows.start + len(piece)]
        if bias is None:
            torch.mm(piece, weight.T, out=target)
        else:
            torch.addmm(bias, piece, weight.T, out=target)
    return out.resize_(len(x), len(weight))


def add_product(out: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """Adds x·weightᵀ to `out`, in place. None stands for zeros."""
    if out is None:
        return product(x, weight)
    if _on_onednn(weight) != (weight.dtype == torch.bfloat16):  # no call does both
        return out.add_(product(x, weight))
    if weight.dtype == torch.float32:
        return out.addmm_(x, weight.T)
    for rows, piece in pieces(x):
        if len(piece) == len(target := out[rows]):
            target.addmm_(piece, weight.T)
        else:
            target.add_((piece @ weight.T)[: len(target)])
    return out


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Adds gradᵀ·x to the float32 `total`. oneDNN rounds each piece's share to the rows' dtype."""
    if not _on_onednn(total, x.dtype):
        total.addmm_(grad.float().T, x.float())
        return
    for (_, left), (_, right) in zip(pieces(grad), pieces(x), strict=True):
        if x.dtype == torch.float32:
            total.add_(_by_convolution(left, right))
        else:  # torch would first copy the share to float32
            share = left.T @ right
            assert (total.shape, total.stride(1), total.dtype) == (share.shape, 1, torch.float32)
            sums = total.data_ptr(), total.stride(0)
            launch_cpu("add_bf16_rows", *sums, share.data_ptr(), *share.shape)


def packed_product(weight: Tensor) -> Product | None:
    """Lays a weight out once as oneDNN reads it, if that is the library for its products."""
    return functools.partial(_packed_product, _pack(weight)) if _on_onednn(weight) else None


def pieces(x: Tensor, most: int = MOST) -> Iterator[tuple[slice, Tensor]]:
    """Each piece's place in `x`, and its rows. The last may end in rows of zeros."""
    start = 0
    while start < len(x):
        rest = len(x) - start
        size = min(rest // COARSE * COARSE, most) or rest
        piece = x[start : start + size]
        padding = -size % FINE
        yield (
            slice(start, start + size),
            functional.pad(piece, (0, 0, 0, padding)) if padding else piece,
        )
        start += size


def _on_onednn(weight: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Where it is not, bf16 is widened: torch's own loops for it are ten times as slow."""
    if (dtype or weight.dtype) == torch.bfloat16:
        return has_bf16()
    return weight.numel() >= SMALLEST_WEIGHT and onednn_beats_mkl()


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, CACHED_ROWS)


def _packed_product(packed: Tensor, x: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    activation, form = ("gelu", "none") if gelu else ("none", "")  # the form "none" is erf
    out = x.new_empty(len(x), packed.shape[0])
    for rows, piece in pieces(x, CACHED_ROWS):
        result = torch.ops.mkldnn._linear_pointwise(piece, packed, bias, activation, [], form)
        if rows == slice(0, len(x)):
            return result.resize_(out.shape)
        out[rows] = result[: rows.stop - rows.start]
    return out


def _by_convolution(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ·x as a 1x1 convolution's weight gradient, oneDNN's only float32 form of it in torch.

    torch gives such a convolution to oneDNN only if it has 16 images or more.
    """
    images = [rows.reshape(16, 1, -1, rows.shape[1]).permute(0, 3, 1, 2) for rows in (grad, x)]
    like = x.new_empty(grad.shape[1], x.shape[1], 1, 1)
    geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    wanted = [False, True, False]
    return torch.ops.aten.convolution_backward(*images, like, None, *geometry, wanted)[1][..., 0, 0]
