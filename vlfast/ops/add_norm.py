"""The end of every block: LayerNorm(residual + dropout(x + bias))."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlfast.errors import InputError
from vlfast.ops import dispatch, fp8
from vlfast.ops.gradient_sums import GradientSum

MAX_WIDTH = 1024  # on a GPU, where a row and its gradient sums must fit in a warp's registers
_MAX_BLOCKS = 512  # of the backward kernel, each with a row of partial sums


def add_norm(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    dropout: float = 0.0,
    for_fp8: bool = False,
) -> Tensor:
    """`x`, `residual` [rows, width] and `bias` have the compute dtype, the rest at least float32.

    `x` must be a temporary, such as a matrix product: where no gradient is needed, it may be
    overwritten. With `for_fp8`, a GPU's kernel also rounds the result for the product that follows.
    """
    tensors = (x, bias, residual, gain, shift)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    overwrite = not (needs_grad or x.requires_grad or x is residual)
    if not dispatch.use_kernel("add_norm", x, _obstacle(*tensors)):
        return add_norm_reference(*tensors, eps, dropout, overwrite)
    arguments = *tensors, eps, dropout, dispatch.dropout_seed(x, dropout), needs_grad
    if dispatch.tracked(needs_grad):
        return torch.ops.vlfast.add_norm.default(*arguments)[0]
    return _forward(*arguments, overwrite=overwrite, for_fp8=for_fp8)[0]


def add_norm_reference(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    dropout: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """The statistics, and the sums for the gradients of gain and shift, are at least float32."""
    total = functional.dropout(x.add_(bias) if overwrite else x + bias, dropout).add_(residual)
    if x.is_cpu:  # where torch would sum the gradients of bf16 rows in bf16
        return functional.layer_norm(total.to(gain.dtype), gain.shape, gain, shift, eps).to(x.dtype)
    return functional.layer_norm(total, gain.shape, gain.to(x.dtype), shift.to(x.dtype), eps)


def _obstacle(x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor) -> str | None:
    if obstacle := dispatch.rows_obstacle(x, bias, residual):
        return obstacle
    if not gain.dtype == shift.dtype == torch.float32:
        return "it needs float32 gain and shift"
    return width_obstacle(x.shape[-1]) if dispatch.on_gpu(x) else None


def width_obstacle(width: int) -> str | None:
    if width not in range(8, MAX_WIDTH + 1, 8):
        return f"it needs a width that is a multiple of 8 up to {MAX_WIDTH}, not {width}"
    return None


def _check(x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor) -> None:
    if x.dim() != 2:
        raise InputError(f"add_norm needs x as [rows, width], not {list(x.shape)}.")
    for name, tensor in {"bias": bias, "residual": residual, "gain": gain, "shift": shift}.items():
        shape = x.shape if name == "residual" else x.shape[1:]
        if tensor.shape != shape or tensor.device != x.device:
            raise InputError(
                f"add_norm needs {name} as {list(shape)} on {x.device}, "
                f"not {list(tensor.shape)} on {tensor.device}."
            )


def _new_outputs(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and for the backward pass the rows before gain and shift and their 1 / std."""
    rows, width = x.shape
    saved = rows if arguments[-1] else 0
    inverse_std = x.new_empty(saved, dtype=torch.float32)
    return x.new_empty(rows, width), x.new_empty(saved, width), inverse_std


def _forward(
    *arguments: Any, overwrite: bool = False, for_fp8: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, eps, rate, seed, save = arguments
    _check(*inputs)
    inputs = [dispatch.aligned(tensor) for tensor in inputs]
    out, *saved = _new_outputs(*arguments)
    gpu = dispatch.on_gpu(out)
    if overwrite and not gpu:  # x is in the cache
        out = inputs[0]
    addresses = map(dispatch.address, (*inputs, out, *(saved if save else (None, None))))
    settings = (*out.shape, eps, rate, dispatch.address(seed))
    if gpu:
        copy = fp8.new_copy(out) if for_fp8 else None
        dispatch.launch("add_norm_forward", out, *addresses, dispatch.address(copy), *settings)
    else:
        bf16 = out.dtype == torch.bfloat16
        dispatch.launch_cpu("add_norm_forward_cpu", *addresses, *settings, bf16)
    return out, saved[0], saved[1]


def _new_grads(
    out_grad: Tensor, normalised: Tensor, inverse_std: Tensor, gain: Tensor, rate: float, *_: Any
) -> tuple[Tensor, Tensor]:
    """For the residual, and for x where dropout parts it from the residual."""
    rows, width = normalised.shape
    return normalised.new_empty(rows, width), normalised.new_empty(rows if rate else 0, width)


def norm_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The op `add_norm_backward`, whose arguments are listed below."""
    *inputs, rate, seed, bias_sum, gain_sum, shift_sum = arguments
    inputs = [dispatch.aligned(tensor) for tensor in inputs]
    grads = _new_grads(*arguments)
    rows, width = inputs[1].shape
    outputs = grads[1] if rate else None, grads[0], bias_sum, gain_sum, shift_sum
    addresses = map(dispatch.address, (*inputs, *outputs))
    settings = (rows, width, rate, dispatch.address(seed))
    if dispatch.on_gpu(grads[0]):
        partials = inputs[3].new_empty(min(rows, _MAX_BLOCKS), 3, width)
        scratch = partials.data_ptr(), len(partials)
        dispatch.launch("add_norm_backward", partials, *addresses, *scratch, *settings)
    else:
        bf16 = grads[0].dtype == torch.bfloat16
        dispatch.launch_cpu("add_norm_backward_cpu", *addresses, *settings, bf16)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, bias, _, gain, shift, _, ctx.rate, seed, _ = inputs
    ctx.parameters = bias, gain, shift
    ctx.save_for_backward(*output[1:], gain, seed)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, out_grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if out_grad is None:
        return (None,) * 9
    *saved, seed = ctx.saved_tensors
    sums = [GradientSum(parameter) for parameter in ctx.parameters]
    totals = (one.total for one in sums)
    grads = torch.ops.vlfast.add_norm_backward.default(out_grad, *saved, ctx.rate, seed, *totals)
    bias, gain, shift = (one.for_autograd() for one in sums)
    return grads[1 if ctx.rate else 0], bias, grads[0], gain, shift, None, None, None, None


# Not torch.library.custom_op, whose wrappers cost more than these kernels take to run.
_library = torch.library.Library("vlfast", "FRAGMENT")
_library.define(
    "add_norm(Tensor x, Tensor bias, Tensor residual, Tensor gain, Tensor shift, float eps, "
    "float rate, Tensor? seed, bool save) -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "add_norm_backward(Tensor out_grad, Tensor normalised, Tensor inverse_std, Tensor gain, "
    "float rate, Tensor? seed, Tensor(a!) bias_sum, Tensor(b!) gain_sum, Tensor(c!) shift_sum) "
    "-> (Tensor, Tensor)"
)
_library.impl("add_norm", _forward, "CompositeExplicitAutograd")
_library.impl("add_norm_backward", norm_backward, "CompositeExplicitAutograd")
torch.library.register_fake("vlfast::add_norm", _new_outputs, lib=_library)
torch.library.register_fake("vlfast::add_norm_backward", _new_grads, lib=_library)
torch.library.register_autograd(
    "vlfast::add_norm", _differentiate, setup_context=_save, lib=_library
)
