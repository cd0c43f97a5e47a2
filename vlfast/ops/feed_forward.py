"""A block's two wide products: GELU(x·expandᵀ + bias)·contractᵀ.

The definition is two calls of `linear`. On compute capability 9.0, a kernel runs GELU inside the
first product, and its derivative inside the second one's backward pass.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from vlfast.ops import dispatch, fp8, frozen, streams
from vlfast.ops.gradient_sums import GradientSum
from vlfast.ops.linear import add_product, linear

_TILE, _TILE_WARPS = 128, 4


def feed_forward(
    x: Tensor, expand: Tensor, bias: Tensor, contract: Tensor
) -> tuple[Tensor, Tensor]:
    """Like `linear`, it also returns `x`, for use as the residual."""
    tensors = x, expand, bias, contract
    if not _applies(*tensors):
        hidden, x = linear(x, expand, bias, gelu=True)
    elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _FeedForward.apply(*tensors)
    elif isinstance(first := frozen.product(expand, slice(None)), fp8.Product):
        second = frozen.product(contract, slice(None))
        assert isinstance(second, fp8.Product)
        return second(expand_e4m3(fp8.rounded(x), first, bias), None, False), x
    else:
        hidden = first(x, bias, True) if first else expand_rows(x, expand, bias, None)
    return linear(hidden, contract)[0], x


def expand_rows(x: Tensor, weight: Tensor, bias: Tensor, slopes: Tensor | None) -> Tensor:
    """GELU(x·weightᵀ + bias). `slopes`, from `new_slopes`, gets its derivatives."""
    inputs = [dispatch.aligned(tensor) for tensor in (x, weight, bias)]
    out = x.new_empty(len(x), len(weight))
    addresses = map(dispatch.address, (*inputs, out, slopes))
    dispatch.launch("feed_forward_forward", x, *addresses, len(x), *weight.shape)
    return out


def expand_e4m3(x: Tensor, product: fp8.Product, bias: Tensor) -> Tensor:
    """`expand_rows` with rows, weights and results in FP8."""
    weight = product.values
    inputs = [dispatch.aligned(tensor) for tensor in (x, weight, product.scale, bias)]
    out = x.new_empty(len(x), len(weight))
    addresses = map(dispatch.address, (*inputs, out))
    dispatch.launch("feed_forward_forward_e4m3", x, *addresses, len(x), *weight.shape)
    return out


def new_slopes(x: Tensor, inner: int) -> Tensor:
    return x.new_empty(-(-len(x) // _TILE), _TILE, inner, dtype=torch.float16)


def expand_grad(grad: Tensor, contract: Tensor, slopes: Tensor, bias_sum: Tensor) -> Tensor:
    """The gradient before GELU, from that after `contract`. Its column sums join `bias_sum`."""
    inputs = [dispatch.aligned(tensor) for tensor in (grad, contract)]
    width, inner = contract.shape
    out = grad.new_empty(len(grad), inner)
    partials = bias_sum.new_empty(len(slopes), _TILE_WARPS, inner)
    addresses = map(dispatch.address, (*inputs, slopes, out, bias_sum, partials))
    dispatch.launch("feed_forward_backward", grad, *addresses, len(grad), inner, width)
    return out


def _applies(x: Tensor, expand: Tensor, bias: Tensor, contract: Tensor) -> bool:
    """Where it does not, `linear` has kernels of its own, so nothing is announced."""
    inner, width = expand.shape
    return (
        dispatch.on_gpu(x)
        and x.dtype == expand.dtype == bias.dtype == contract.dtype == torch.bfloat16
        and (x.shape[1:], bias.shape, contract.shape) == ((width,), (inner,), (width, inner))
        and inner % (2 * _TILE) == width % 16 == 0
        and not dispatch.switched_off("feed_forward")
        and has_kernels(x.device)
        and dispatch.use_kernel("feed_forward", x)
    )


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether this is a Hopper card, and the extension was built for its architecture, 90a."""
    if torch.cuda.get_device_capability(device) != (9, 0) or dispatch.device_obstacle(device):
        return False
    with torch.cuda.device(device):
        return dispatch.extension.feed_forward_available()


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        expand, bias, contract = ctx.parameters = parameters
        slopes = new_slopes(x, len(expand))
        hidden = expand_rows(x, expand, bias, slopes)
        ctx.save_for_backward(x, hidden, slopes)
        ctx.set_materialize_grads(False)
        return hidden @ contract.T, x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, x_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return x_grad, None, None, None
        x, hidden, slopes = ctx.saved_tensors
        expand, _, contract = ctx.parameters
        expand_sum, bias_sum, contract_sum = sums = [GradientSum(p) for p in ctx.parameters]
        with streams.beside(x) as elsewhere:
            with elsewhere():
                add_product(contract_sum.total, grad.T, hidden)
            inner_grad = expand_grad(grad, contract, slopes, bias_sum.total)
            with elsewhere():
                add_product(expand_sum.total, inner_grad.T, x)
            x_grad = inner_grad @ expand if x_grad is None else x_grad.addmm_(inner_grad, expand)
        return x_grad, *(total.for_autograd() for total in sums)
