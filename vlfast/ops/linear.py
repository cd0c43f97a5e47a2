"""A block's matrix products: x·weightᵀ + bias, and then GELU in its exact erf form if asked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.ops import dispatch, frozen, products, streams
from vlfast.ops.bias_gelu import bias_backward, bias_gelu
from vlfast.ops.gradient_sums import GradientSum, needs_grad

ALL = slice(None)
_MAX_PARTS = 256  # of the bias kernel's rows, each with a row of partial sums


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False, part: slice = ALL
) -> tuple[Tensor, Tensor]:
    """`x` [rows, in], `weight` [out, in] and `bias` [out] have the compute dtype.

    `part` selects outputs. The second result is `x` again, for `add_norm` to take as its residual:
    the fused backward pass then adds the product's gradient to the residual's, in place.

    When scoring, a GPU runs GELU in cuBLASLt's epilogue. That is the tanh approximation, up to
    4.8e-4 from the erf form. bf16 rounds a value of 0.25 by as much, but finer types would show the
    difference, so they keep the plain path.
    """
    training = needs_grad(x, weight, bias)
    if not training and (product := frozen.product(weight, part)):
        return product(x, None if bias is None else _cut(bias, part), gelu), x
    if not _use_kernel(x, weight, bias, gelu, training):
        return linear_reference(x, weight, bias, gelu, part), x
    if training:
        return _Linear.apply(x, weight, bias, gelu, part)
    if not dispatch.on_gpu(x):
        return _on_cpu(x, weight, bias, gelu, part, in_place=True)[0], x
    assert bias is not None
    return torch._addmm_activation(_cut(bias, part), x, _cut(weight, part).T, use_gelu=True), x


def head_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` outside the blocks, with the weight cast to the dtype of `x`.

    A CPU takes `linear`'s kernel for it. A GPU has nothing to gain.
    """
    if x.dim() == 2 and not dispatch.on_gpu(x) and _use_kernel(x, weight, bias, False, True):
        return linear(x, weight, bias)[0]
    return functional.linear(x, weight.to(x.dtype), bias)


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False, part: slice = ALL
) -> Tensor:
    out = functional.linear(x, _cut(weight, part), None if bias is None else _cut(bias, part))
    if not gelu:
        return out
    return functional.gelu(out) if out.requires_grad else torch.ops.aten.gelu_(out)


def precise_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In the precision of `weight`, which may be finer than that of `x`.

    When scoring, a float32 weight goes through the tensor cores as the sum of two bf16 ones, which
    keeps 16 of its 24 bits.
    """
    mixed = (x.dtype, weight.dtype) == (torch.bfloat16, torch.float32)
    if not (mixed and not torch.is_grad_enabled() and dispatch.use_kernel("pooler", x)):
        return functional.linear(x.to(weight.dtype), weight, bias)
    out, coarse = bias.repeat(len(x), 1), weight.bfloat16()
    for part in coarse, (weight - coarse).bfloat16():
        add_product(out, x, part.T)
    return out


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds a product of bf16 matrices to a float32 one, which torch does only on a GPU."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _cut(parameter: Tensor, part: slice) -> Tensor:
    return parameter if part is ALL else parameter[part]


def _use_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, training: bool) -> bool:
    if not dispatch.on_gpu(x):
        return x.dtype in products.DTYPES and dispatch.use_kernel("linear", x)
    wanted = training or gelu
    return wanted and dispatch.use_kernel("linear", x, _obstacle(x, weight, bias, gelu))


def _on_cpu(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, part: slice, in_place: bool
) -> tuple[Tensor, Tensor | None]:
    """The result and, with GELU, the product before its bias."""
    matrix, bias = _cut(weight, part).to(x.dtype), None if bias is None else _cut(bias, part)
    if not gelu:
        return products.product(x, matrix, bias), None
    hidden = products.product(x, matrix)
    return bias_gelu(hidden, bias, hidden if in_place else torch.empty_like(hidden)), hidden


def _obstacle(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> str | None:
    if x.dtype != torch.bfloat16:
        return "it needs bfloat16 rows"
    if weight.shape[0] % 8:
        return f"it needs a width that is a multiple of 8, not {weight.shape[0]}"
    return "its GELU needs a bias" if gelu and bias is None else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, part: slice
    ) -> tuple[Tensor, Tensor]:
        if dispatch.on_gpu(x):
            out = linear_reference(x, weight, bias, False, part)
            out, hidden = (functional.gelu(out), out) if gelu else (out, None)
        else:
            out, hidden = _on_cpu(x, weight, bias, gelu, part, in_place=False)
        ctx.save_for_backward(x, hidden)
        ctx.weight, ctx.bias, ctx.part = weight, bias, part
        ctx.set_materialize_grads(False)
        return out, x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, x_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return x_grad, None, None, None, None
        x, hidden = ctx.saved_tensors
        weight, part = ctx.weight, ctx.part
        grad = dispatch.aligned(grad)
        weight_sum = GradientSum(weight) if weight.requires_grad else None
        bias_sum = None if ctx.bias is None else GradientSum(ctx.bias)
        bias_total = _cut(bias_sum.total, part) if bias_sum else None
        if dispatch.on_gpu(x):
            if bias_total is not None:
                grad = _bias_backward(grad, hidden, bias_total)
            with streams.beside(x) as elsewhere:
                if weight_sum:
                    with elsewhere():
                        add_product(_cut(weight_sum.total, part), grad.T, x)
                if ctx.needs_input_grad[0]:
                    matrix = _cut(weight, part)
                    x_grad = grad @ matrix if x_grad is None else x_grad.addmm_(grad, matrix)
        else:
            if bias_sum or hidden is not None:
                bias = None if hidden is None or ctx.bias is None else _cut(ctx.bias, part)
                grad = bias_backward(grad, hidden, bias_total, bias)
            if weight_sum:
                products.add_weight_gradient(_cut(weight_sum.total, part), grad, x)
            if ctx.needs_input_grad[0]:
                residual = None if x_grad is None else x_grad.contiguous()
                x_grad = products.add_product(residual, grad, _cut(weight, part).to(x.dtype).T)
        sums = (total.for_autograd() if total else None for total in (weight_sum, bias_sum))
        return x_grad, *sums, None, None


def _bias_backward(grad: Tensor, hidden: Tensor | None, total: Tensor) -> Tensor:
    """Returns the gradient before GELU, and adds its column sums to `total`."""
    rows, width = grad.shape
    hidden_grad = None if hidden is None else torch.empty_like(grad)
    partials = total.new_empty(min(rows, _MAX_PARTS), width)
    addresses = map(dispatch.address, (grad, hidden, hidden_grad, total, partials))
    dispatch.launch("linear_bias_backward", grad, *addresses, len(partials), rows, width)
    return grad if hidden_grad is None else hidden_grad
