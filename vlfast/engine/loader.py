"""Builds batches ahead on threads, and delivers them in order on the device."""

import dataclasses
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlfast.ops import streams
from vlfast.ops.dispatch import use_kernel

K = TypeVar("K")
T = TypeVar("T")

_thread = threading.local()


def staging(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor for a large part of a batch, pinned where that saves `prefetch` a copy."""
    return torch.empty(shape, dtype=dtype, pin_memory=getattr(_thread, "uploads", False))


def map_tensors(value: T, change: Callable[[Tensor], Tensor]) -> T:
    """Rebuilds nested dataclasses, lists and tuples with every tensor changed."""
    node: Any = value
    if isinstance(node, Tensor):
        node = change(node)
    elif isinstance(node, list | tuple):
        node = type(node)(map_tensors(item, change) for item in node)
    elif names := _fields(node.__class__):
        node = type(node)(**{name: map_tensors(getattr(node, name), change) for name in names})
    return node


def tensors_in(value: Any) -> list[Tensor]:
    """Those that `map_tensors` changes, in its order."""
    if isinstance(value, Tensor):
        return [value]
    is_sequence = isinstance(value, (list, tuple))
    parts = value if is_sequence else [getattr(value, name) for name in _fields(value.__class__)]
    return [tensor for part in parts for tensor in tensors_in(part)]


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return tuple(field.name for field in fields if field.init)


def to_device(value: T, device: torch.device) -> T:
    if device.type == "cpu":
        return value
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=True))


def prefetch(
    build: Callable[[K], T], keys: Iterable[K], device: torch.device, workers: int
) -> Generator[T, None, None]:
    """Yields `build(key)` for each key. Close it to stop the threads early."""
    if device.type != "cuda" or not use_kernel("prefetch", torch.empty(0, device=device)):
        for batch in ahead(build, keys, workers):
            yield to_device(batch, device)
        return

    side = streams.kept("prefetch", device)

    def upload(key: K) -> tuple[T, list[Tensor], torch.cuda.Event]:
        copies: list[Tensor] = []

        def copy(tensor: Tensor) -> Tensor:
            copies.append(tensor.pin_memory().to(device, non_blocking=True))
            return copies[-1]

        _thread.uploads = True
        with torch.cuda.device(device):
            batch = build(key)
            with torch.cuda.stream(side):
                return map_tensors(batch, copy), copies, side.record_event()

    for batch, copies, copied in ahead(upload, keys, workers):
        main = torch.cuda.current_stream(device)
        main.wait_event(copied)
        for tensor in copies:
            tensor.record_stream(main)  # or the side stream could reuse its memory too soon
        yield batch


def ahead(build: Callable[[K], T], keys: Iterable[K], workers: int) -> Generator[T, None, None]:
    pool = ThreadPoolExecutor(workers, thread_name_prefix="vlfast-loader")
    try:
        futures = (pool.submit(build, key) for key in keys)
        waiting = deque(itertools.islice(futures, workers + 1))
        while waiting:
            batch = waiting.popleft().result()
            waiting.extend(itertools.islice(futures, 1))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)
