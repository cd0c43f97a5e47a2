"""The attention kernels as torch ops: checks, buffers and autograd around csrc/attention.

Self-attention has one stream and co-attention two. Stream i's queries attend to the keys of
stream -1 - i, so the same code serves both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlfast.ops import dispatch
from vlfast.ops.dispatch import address, aligned, dropout_seed, launch, tracked, use_kernel
from vlfast.ops.plan import AttentionPlan

HEAD_WIDTHS = (32, 64, 128)  # on a GPU; a CPU takes any

Rows = tuple[int, int]  # the first element's address, and the stride in bytes


class Stream(NamedTuple):
    rows: Tensor  # Q | K | V, or Q alone
    keys: Tensor | None  # K | V, where `rows` lacks them
    plan: AttentionPlan  # for these queries


def applies(streams: Sequence[Stream], heads: int) -> bool:
    """Whether to call `run`. Raises ValueError for shapes that no path accepts."""
    first = streams[0]
    width = _width(first.rows, first.keys)
    if heads < 1 or width % heads:
        raise ValueError(f"A width of {width} does not divide into {heads} heads.")
    for (rows, keys, plan), other in zip(streams, reversed(streams), strict=True):
        for tensor, expected in (
            (rows, (plan.query_rows, width * (3 if keys is None else 1))),
            (rows if keys is None else keys, (other.plan.key_rows, width * (2 + (keys is None)))),
        ):
            if tensor.shape != expected:
                raise ValueError(
                    f"A projection has shape {tuple(tensor.shape)}; its plan needs {expected}."
                )
            if tensor.dtype != first.rows.dtype:
                raise ValueError(f"The projections mix {first.rows.dtype} and {tensor.dtype}.")
    return serves(first.rows, width // heads)


def serves(like: Tensor, head_width: int) -> bool:
    """Whether the kernel runs on tensors of this one's device and dtype."""
    obstacle = dispatch.rows_obstacle(like)
    if not obstacle and dispatch.on_gpu(like) and head_width not in HEAD_WIDTHS:
        obstacle = f"its head widths are {HEAD_WIDTHS}, not {head_width}"
    return use_kernel("attention", like, obstacle)


def run(streams: Sequence[Stream], heads: int, rate: float) -> Sequence[Tensor]:
    """Each stream's output, [query_rows, width]."""
    tensors = [tensor for rows, keys, plan in streams for tensor in (rows, keys, plan.work)]
    device = streams[0].rows.device
    if any(tensor is not None and tensor.device != device for tensor in tensors):
        raise ValueError(f"Attention's projections and plans must all be on {device}.")
    if any(plan.work.dtype != torch.int32 or not plan.work.is_contiguous() for *_, plan in streams):
        raise ValueError("A plan's work must stay as it was built: contiguous int32.")
    tiles = [count for *_, plan in streams for count in (plan.query_tiles, plan.key_tiles)]
    op = torch.ops.vlfast.attention if len(streams) == 1 else torch.ops.vlfast.co_attention
    call = op.default if tracked(torch.is_grad_enabled()) else _forward
    return call(*tensors, tiles, heads, rate, dropout_seed(streams[0].rows, rate))[::2]


def dropout_mask(
    seed: Tensor, rate: float, plan: AttentionPlan, heads: int, direction: int = 0
) -> Tensor:
    """[heads, query_rows, key_rows], true where a call with this seed keeps a weight.

    `direction` is 1 for the second stream of co-attention.
    """
    shape = (heads, plan.query_rows, plan.key_rows)
    mask = seed.new_empty(shape, dtype=torch.bool)
    arguments = address(mask), direction, *shape, address(seed), rate
    if dispatch.on_gpu(seed):
        launch("attention_dropout_mask", seed, *arguments)
    else:
        dispatch.extension.attention_dropout_mask_cpu(*arguments)
    return mask


# From here on, `inputs` is (rows, keys, work) for each stream, and `outputs` is (out, log_sum).
# On a CPU, log_sum is empty.


def _width(rows: Tensor, keys: Tensor | None) -> int:
    return rows.shape[-1] // (3 if keys is None else 1)


def _is_bf16(inputs: Sequence[Any]) -> bool:
    return inputs[0].dtype == torch.bfloat16


def _strided(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows suit 16-byte accesses, and otherwise a copy."""
    row_stride, column_stride = tensor.stride()
    if column_stride == 1 and row_stride % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return aligned(tensor)


def _rows(tensor: Tensor, column: int = 0) -> Rows:
    size = tensor.element_size()
    return tensor.data_ptr() + size * column, size * tensor.stride(0)


def _projections(inputs: Sequence[Any], stream: int) -> tuple[Rows, Rows]:
    """A stream's Q, and the K | V that it attends to."""
    rows, keys = inputs[-3 - 3 * stream], inputs[-2 - 3 * stream]
    attended = _rows(rows, _width(rows, None)) if keys is None else _rows(keys)
    return _rows(inputs[3 * stream]), attended


def _align_projections(inputs: Sequence[Any]) -> list[Any]:
    return [_strided(t) if t is not None and i % 3 < 2 else t for i, t in enumerate(inputs)]


def _directions(
    inputs: Sequence[Any], outputs: Sequence[Tensor], tiles: Sequence[int]
) -> list[tuple[Any, ...]]:
    return [
        (
            address(work),
            *tiles[2 * i : 2 * i + 2],
            outputs[2 * i].shape[0],
            *_projections(inputs, i),
            _rows(outputs[2 * i]),
            address(outputs[2 * i + 1]),
        )
        for i, work in enumerate(inputs[2::3])
    ]


def _new_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, _, heads, _, _ = arguments
    width, gpu = _width(*inputs[:2]), dispatch.on_gpu(inputs[0])
    return tuple(
        tensor
        for rows in inputs[::3]
        for tensor in (
            rows.new_empty((rows.shape[0], width)),
            rows.new_empty((heads, rows.shape[0] if gpu else 0), dtype=torch.float32),
        )
    )


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, tiles, heads, rate, seed = arguments
    inputs = _align_projections(inputs)
    outputs = _new_outputs(*arguments)
    settings = heads, outputs[0].shape[1] // heads, address(seed), rate
    directions = _directions(inputs, outputs, tiles)
    if dispatch.on_gpu(inputs[0]):
        launch("attention_forward", inputs[0], directions, *settings)
    else:
        dispatch.launch_cpu("attention_cpu", directions, [], *settings, _is_bf16(inputs))
    return outputs


def _new_grads(inputs: Sequence[Any], *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for i, t in enumerate(inputs) if t is not None and i % 3 < 2]


def _place(grads: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor | None]:
    """Lays out `_new_grads` like `inputs`, since an op cannot return None."""
    remaining = iter(grads)
    return [next(remaining) if t is not None and i % 3 < 2 else None for i, t in enumerate(inputs)]


def _backward(
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],  # with each `out` replaced by its gradient
    tiles: Sequence[int],
    heads: int,
    rate: float,
    seed: Tensor | None,
) -> list[Tensor]:
    inputs = _align_projections(inputs)
    outputs = [tensor if i % 2 else _strided(tensor) for i, tensor in enumerate(outputs)]
    grads = _new_grads(inputs)
    placed = _place(grads, inputs)
    scratch = [log_sum.new_empty((*log_sum.shape, 4)) for log_sum in outputs[1::2]]
    targets = [(*_projections(placed, i), address(records)) for i, records in enumerate(scratch)]
    settings = heads, outputs[0].shape[1] // heads, address(seed), rate
    arguments = _directions(inputs, outputs, tiles), targets, *settings
    if dispatch.on_gpu(inputs[0]):
        launch("attention_backward", inputs[0], *arguments)
    else:
        dispatch.launch_cpu("attention_cpu", *arguments, _is_bf16(inputs))
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, tiles, heads, rate, seed = inputs
    ctx.settings = tiles, heads, rate
    ctx.save_for_backward(*tensors, *output[1::2], seed)
    ctx.mark_non_differentiable(*output[1::2])
    ctx.set_materialize_grads(False)  # or each log_sum would cost a launch to fill with zeros


def _differentiate(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    *saved, seed = ctx.saved_tensors
    inputs, log_sums = saved[: -len(output_grads) // 2], saved[-len(output_grads) // 2 :]
    outputs = []
    for rows, grad, log_sum in zip(inputs[::3], output_grads[::2], log_sums, strict=True):
        if grad is None:
            grad = rows.new_zeros((rows.shape[0], _width(*inputs[:2])))
        outputs += [grad, log_sum]
    grads = torch.ops.vlfast.attention_backward.default(inputs, outputs, *ctx.settings, seed)
    return *_place(grads, inputs), *[None] * 4


# An eager step is bound by Python, and both torch.library.custom_op and lists of tensors in a
# differentiable op would add wrappers to every call.
_library = torch.library.Library("vlfast", "FRAGMENT")
_SETTINGS = "int[] tiles, int heads, float rate, Tensor? seed"
_library.define(
    f"attention(Tensor rows, Tensor? keys, Tensor work, {_SETTINGS}) -> (Tensor, Tensor)"
)
_library.define(
    "co_attention(Tensor a, Tensor? a_keys, Tensor a_work, Tensor b, Tensor? b_keys, "
    f"Tensor b_work, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(f"attention_backward(Tensor?[] inputs, Tensor[] outputs, {_SETTINGS}) -> Tensor[]")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("vlfast::attention_backward", _new_grads, lib=_library)
for _name in ("attention", "co_attention"):
    _library.impl(_name, _forward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vlfast::{_name}", _new_outputs, lib=_library)
    torch.library.register_autograd(
        f"vlfast::{_name}", _differentiate, setup_context=_save, lib=_library
    )
