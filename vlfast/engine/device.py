"""Choosing a device, its precision and its memory budget."""

import os
from typing import get_args

import torch

from vlfast.console import say_once
from vlfast.engine.settings import Precision, ScoringPrecision
from vlfast.errors import InputError
from vlfast.ops import products

CPU_ACTIVATION_BYTES = 4 << 30
CPU_PRECISION = "VLFAST_CPU_PRECISION"  # the variable that says what auto means on a CPU
# Each precision of eight bits, with its format and the kind of device that it is for.
QUANTISED = {"int8": (torch.int8, "cpu"), "fp8": (torch.float8_e4m3fn, "cuda")}


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        if fault := gpu_fault():
            say_once(f"Running on the CPU. {fault}")
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"The device must be cpu, cuda or cuda:N, not {name}.")
    if device.type == "cpu":
        return torch.device("cpu")
    require_working_gpus()
    if (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise InputError(f"There is no device {name}: torch sees {count} GPUs. Use cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def gpu_fault() -> str | None:
    """Why torch cannot use the GPUs that it counts, as under a driver that is too old for it."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use this "
            "machine's GPUs. Update the driver, or install a torch built for the CUDA version that "
            f"nvidia-smi shows. torch says: {error}"
        )
    return None


def require_working_gpus() -> None:
    if fault := gpu_fault():
        raise InputError(f"{fault}\nTo run on the CPU instead, pass --device cpu.")


def compute_dtype(precision: ScoringPrecision, device: torch.device) -> torch.dtype:
    """Of the rows between layers, and of the products that are not quantised."""
    if precision not in (known := get_args(ScoringPrecision)):
        raise InputError(f"The precision must be one of {', '.join(known)}, not {precision!r}.")
    if precision == "auto" or precision in QUANTISED:
        precision = "bf16" if _prefers_bf16(device) else "float32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _prefers_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    chosen = os.environ.get(CPU_PRECISION) or "auto"
    if chosen not in get_args(Precision):
        raise InputError(f"{CPU_PRECISION} must be auto, bf16 or float32, not {chosen!r}.")
    return products.has_bf16() if chosen == "auto" else chosen == "bf16"


def quantised_format(precision: ScoringPrecision, device: torch.device) -> torch.dtype | None:
    format, kind = QUANTISED.get(precision, (None, device.type))
    if kind != device.type:
        raise InputError(
            f"--precision {precision} is for --device {kind}, not {device}. Use that device, or "
            "--precision auto."
        )
    if precision == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(
            "--precision fp8 needs a GPU of compute capability 8.9 or later. Use --precision auto."
        )
    return format


def spare_bytes(device: torch.device) -> int:
    """What activations may take: this process's unused share of a GPU, or a fixed sum."""
    if device.type != "cuda":
        return CPU_ACTIVATION_BYTES
    return int(0.85 * _reachable_bytes(device)) - torch.cuda.memory_allocated(device)


def is_crowded(device: torch.device) -> bool:
    """Whether the memory that passes have taken, and left idle, could not be taken again."""
    if device.type != "cuda":
        return False
    reserved = torch.cuda.memory_reserved(device)
    return _reachable_bytes(device) - reserved < reserved - torch.cuda.memory_allocated(device)


def _reachable_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed)
