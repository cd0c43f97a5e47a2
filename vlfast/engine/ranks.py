"""The processes that torchrun started, and what they tell each other.

Outside `joined` there is one rank and nothing is sent. Inside, tensors on the device travel over
NCCL or gloo, and the hosts talk over a gloo group of their own, which never waits for a GPU. Every
exchange between hosts opens with the same all-reduce, so a rank that has met an error can answer
whichever one the others are waiting in, with its message.
"""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from vlfast.console import muted
from vlfast.engine.device import choose_device, require_working_gpus
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError

T = TypeVar("T")

SLOTS = 16  # of the opening all-reduce: the number of failed ranks, then the values of `total`


@dataclass
class _World:
    devices: Any = None  # the process group for tensors on the device
    listening: bool = True  # whether the other ranks' next collective is one between hosts


_world: _World | None = None


def active() -> bool:
    return _world is not None


def rank() -> int:
    return dist.get_rank() if _world else 0


def count() -> int:
    return dist.get_world_size() if _world else 1


def first() -> bool:
    return rank() == 0


@contextmanager
def joined(device: str | None, timeout_minutes: float = Runtime.timeout_minutes) -> Iterator[None]:
    """Joins the other processes that torchrun started, and takes this rank's GPU.

    A rank that waits longer than the time-out for another raises ConnectionError.
    """
    global _world
    timeout = timedelta(minutes=timeout_minutes)
    with _contact():
        dist.init_process_group("gloo", timeout=timeout)
    _world = world = _World()
    try:
        with muted(not first()):
            world.devices = _device_group(device, timeout)
            yield
        total()  # nobody leaves before the first rank has written everything
    except (InputError, OSError) as error:
        if world.listening:
            with suppress(ConnectionError):
                _exchange([], str(error))
        raise
    else:
        gc.collect()  # NCCL does not close while a CUDA graph that holds its collectives lives
        dist.destroy_process_group()  # after a failure it could wait for ranks that are gone
    finally:
        _world = None


def total(*values: int) -> list[int]:
    """Each value summed over the ranks."""
    if not _world:
        return list(values)
    sums, errors = _exchange(values, None)
    if errors:
        raise InputError(errors[0])
    return sums


def gather(value: T) -> list[T]:
    """Every rank's value, in their order."""
    if not _world:
        return [value]
    total()
    return _gather(value)


def on_first(work: Callable[[], T]) -> T:
    """Only the first rank does the work. The others wait for its result."""
    results: list[Any] = gather(work() if first() else None)
    return results[0]


@contextmanager
def lockstep() -> Iterator[None]:
    """Surrounds collectives on the device. It must directly follow an exchange between hosts.

    An error in here is not sent, since nobody would listen: the others see the rank leave.
    """
    assert _world
    _world.listening = False
    yield
    _world.listening = True


def start_sum(tensor: Tensor) -> Callable[[], None]:
    """Sums in place over the ranks, and returns the wait. With NCCL a stream waits, not a host."""
    assert _world
    work = dist.all_reduce(tensor, group=_world.devices, async_op=True)

    def wait() -> None:
        with _contact():
            work.wait()

    return wait


def divide(sizes: NDArray[np.integer], ranks: int) -> list[NDArray[np.intp]]:
    """Each rank's positions in `sizes`, whose totals differ by at most the largest size.

    How many a rank gets depends on their number alone, which keeps tensors' shapes few.
    """
    order, spare = np.argsort(sizes, kind="stable"), len(sizes) % ranks
    owners, loads = np.empty(len(sizes), np.intp), np.zeros(ranks, np.int64)
    owners[order[:spare]], loads[:spare] = np.arange(spare), sizes[order[:spare]]
    for largest in order[spare:][::-1].reshape(-1, ranks):
        owners[largest] = lightest = np.argsort(loads, kind="stable")
        loads[lightest] += sizes[largest]
    return [np.flatnonzero(owners == owner) for owner in range(ranks)]


def _device_group(name: str | None, timeout: timedelta) -> Any:
    if name != "cpu":
        require_working_gpus()
    if (kind := choose_device(name).type) == "cuda":
        if name not in (None, "cuda"):
            raise InputError(
                f"Each rank takes its own GPU, so --device cannot be {name}. Choose the GPUs with "
                "CUDA_VISIBLE_DEVICES."
            )
        require_gpus(int(os.environ["LOCAL_WORLD_SIZE"]))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if len(set(kinds := gather(kind))) > 1:
        raise InputError(
            f"Rank {kinds.index('cuda')} has a GPU, but rank {kinds.index('cpu')} has none. Give "
            "every node GPUs, or pass --device cpu on all of them."
        )
    # NCCL would register a captured all-reduce's memory, which expandable segments do not allow.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    with _contact():
        return dist.new_group(backend="nccl" if kind == "cuda" else "gloo", timeout=timeout)


def require_gpus(wanted: int) -> None:
    require_working_gpus()
    if wanted > (present := torch.cuda.device_count()):
        raise InputError(
            f"{wanted} ranks need a GPU each, but torch sees {present}. Start fewer, or pass "
            "--device cpu."
        )


def _exchange(values: Sequence[int], error: str | None) -> tuple[list[int], list[str]]:
    assert _world and len(values) < SLOTS
    slots = torch.tensor([int(error is not None), *values, *[0] * (SLOTS - 1 - len(values))])
    with _contact():
        dist.all_reduce(slots)
    failed, *sums = slots[: 1 + len(values)].tolist()
    if not failed:
        return sums, []
    _world.listening = False
    return sums, [f"On rank {at}: {text}" for at, text in enumerate(_gather(error)) if text]


def _gather(value: T) -> list[T]:
    values: list[Any] = [None] * count()
    with _contact():
        dist.all_gather_object(values, value)
    return values


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _world:
            _world.listening = False
        raise ConnectionError(
            f"Rank {os.environ.get('RANK')} lost contact with another, whose output may say why. "
            f"Repeat the command; if the other was only slow, raise --timeout-minutes. {error}"
        ) from None
