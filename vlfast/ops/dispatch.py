"""Chooses between an op's plain definition and its kernel for the device at hand."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from vlfast.console import say_once
from vlfast.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

extension: Any = importlib.import_module("vlfast._C")

Kernels = Literal["auto", "fused", "stock"]

# What "auto" switches on for a GPU. A name joins once its tests have passed on a GPU.
PASSED_ON_GPU = frozenset(
    {"adam", "add_norm", "attention", "embed", "linear", "lstm", "pooler", "ranking", "tally"}
    | {"bucket_events", "graphs", "prefetch", "streams"}
)

# The ops that have a kernel for the CPU.
ON_CPU = frozenset(
    {"adam", "add_norm", "attention", "dropout", "embed", "linear", "lstm", "ranking"}
)

# Globals, not context variables: autograd recomputes activations on threads of its own.
_mode: Kernels = "auto"
_without: frozenset[str] = frozenset()


@contextmanager
def kernels(mode: Kernels, without: Collection[str] = ()) -> Iterator[None]:
    """Selects the path. "fused" forbids the fallback, and "stock" always takes it.

    The ops named in `without` take the stock path whatever the mode, in inner blocks too.
    """
    global _mode, _without
    before = _mode, _without
    _mode, _without = mode, _without.union([without] if isinstance(without, str) else without)
    try:
        yield
    finally:
        _mode, _without = before


def switched_off(op: str) -> bool:
    return _mode == "stock" or op in _without


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def use_kernel(op: str, tensor: Tensor, obstacle: str | None = None) -> bool:
    """Whether `op` runs on its kernel for the tensor's device.

    `obstacle` is the reason, if any, why that kernel cannot take the input. On a CPU, float64
    is for checking other results, and so always takes the definition.
    """
    gpu = on_gpu(tensor)
    if switched_off(op) or not (gpu or (tensor.is_cpu and op in ON_CPU and tensor.itemsize < 8)):
        return False
    if gpu:
        obstacle = device_obstacle(tensor.device) or obstacle
    if _mode == "fused":
        if obstacle:
            raise InputError(f"The {op} kernel cannot run: {obstacle}. Use --kernels auto.")
        return True
    if gpu and op not in PASSED_ON_GPU:
        obstacle = obstacle or "the fast one is untested on a GPU (--kernels fused runs it)"
    if obstacle:
        say_once(f"{op} uses the slower stock path: {obstacle}.")
    return not obstacle


def rows_obstacle(first: Tensor, *others: Tensor) -> str | None:
    """For `use_kernel`, if this device's kernels do not compute on the tensors' type."""
    import torch

    types = (torch.bfloat16,) if on_gpu(first) else (torch.bfloat16, torch.float32)
    if first.dtype in types and all(other.dtype == first.dtype for other in others):
        return None
    found = " with ".join(sorted({str(tensor.dtype) for tensor in (first, *others)}))
    return f"it needs {' or '.join(map(str, types))} rows, not {found}".replace("torch.", "")


def launch(kernel: str, tensor: Tensor, *arguments: Any) -> None:
    """Calls `kernel(*arguments, stream)` on the current stream of the tensor's device."""
    _enqueue(kernel, tensor.device, arguments)


def launch_cpu(kernel: str, *arguments: Any) -> None:
    """Calls `kernel(*arguments, threads)` with torch's number of threads."""
    import torch

    getattr(extension, kernel)(*arguments, torch.get_num_threads())


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a contiguous copy if 16-byte accesses cannot read it."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def tracked(needs_grad: bool) -> bool:
    """Whether a call must pass through torch's dispatcher, which doubles its cost on the host."""
    import torch

    return needs_grad or torch.compiler.is_compiling()


def dropout_seed(tensor: Tensor, rate: float) -> Tensor | None:
    """One call's seed, on the tensor's device, or None at rate 0.

    It comes from torch's generator, so a replayed graph changes it and a checkpoint repeats it.
    """
    import torch

    if not 0 <= rate < 1:
        raise InputError(f"A dropout rate must be at least 0 and below 1, not {rate}.")
    return torch.randint(2**62, (1,), device=tensor.device) if rate else None


def _enqueue(kernel: str, device: torch.device, arguments: tuple[Any, ...]) -> None:
    import torch

    # Making a Stream object, or switching devices, takes longer than the launch.
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    with nullcontext() if torch._C._cuda_getDevice() == device.index else torch.cuda.device(device):
        getattr(extension, kernel)(*arguments, stream)


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    import torch

    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs compute capability 8.0 or later"
    if not extension.has_cuda:
        return "vlfast was built without nvcc, or for no architecture from 80 on"
    try:
        _enqueue("probe", device, ())
    except RuntimeError as error:
        return (
            f"vlfast's CUDA build does not suit this driver or card ({error}). Reinstall it with "
            "an nvcc no newer than the driver's CUDA, and with the card in CUDAARCHS"
        )
    return None
