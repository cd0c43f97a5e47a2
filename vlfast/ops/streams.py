"""CUDA streams beside the default one, and the fork that gives the vision layers theirs.

Those layers' small launches leave most of a GPU idle. Outside `forked`, `aside`, `beside`,
`send_aside` and `bring_back` do nothing.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vlfast.errors import InputError
from vlfast.ops.dispatch import use_kernel

Purpose = Literal["prefetch", "vision", "reducer", "text sums", "vision sums"]
POOL_SIZE = 32  # torch.cuda.Stream() makes no stream: it deals these out in turn

_side: torch.cuda.Stream | None = None
_kept: dict[torch.device, dict[Purpose, torch.cuda.Stream]] = {}
_lent: WeakKeyDictionary[object, torch.cuda.Stream] = WeakKeyDictionary()
_lock = threading.RLock()


def kept(purpose: Purpose, device: torch.device) -> torch.cuda.Stream:
    """The device's one stream for that purpose."""
    with _lock:
        known = _kept.setdefault(device, {})
        for each in get_args(Purpose):
            if each not in known:
                known[each] = _unused(device)
        return known[purpose]


def exclusive(owner: object, device: torch.device) -> torch.cuda.Stream:
    """A stream that nothing else in vlfast uses while `owner` lives."""
    with _lock:
        kept("prefetch", device)  # so that owners cannot take the whole pool
        _lent[owner] = stream = _unused(device)
        return stream


def _unused(device: torch.device) -> torch.cuda.Stream:
    for _ in range(2):
        taken = [*_lent.values(), *(one for known in _kept.values() for one in known.values())]
        for _ in range(POOL_SIZE):
            if (stream := torch.cuda.Stream(device)) not in taken:
                return stream
        gc.collect()  # an owner may be held by a cycle alone
    raise InputError(
        f"Too many models hold CUDA graphs on {device}: each needs one of torch's {POOL_SIZE} "
        "streams. Delete some, or load them with graphs=False."
    )


@contextmanager
def forked(stream: torch.cuda.Stream) -> Iterator[None]:
    """Around a forward and backward pass. The current stream then waits for all of it."""
    global _side
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    _side = stream
    try:
        yield
    finally:
        _side = None
        current.wait_stream(stream)


def aside() -> AbstractContextManager[object]:
    """Queues work on the second stream. Autograd queues its backward pass there too."""
    return nullcontext() if _side is None else torch.cuda.stream(_side)


@contextmanager
def beside(rows: Tensor) -> Iterator[Callable[[], AbstractContextManager[object]]]:
    """Gives a context for work that may run beside the rest of this block, which then waits for it.

    A weight's gradient has too few tiles to fill a GPU, and nothing in its layer needs it. What
    such work reads must stay alive to the end of the block.
    """
    if _side is None or not use_kernel("overlap", rows):
        yield nullcontext
        return
    current = torch.cuda.current_stream(rows.device)
    other = kept("vision sums" if current == _side else "text sums", _side.device)

    def elsewhere() -> AbstractContextManager[object]:
        other.wait_stream(current)
        return torch.cuda.stream(other)

    other.wait_stream(current)  # which makes it part of a capture, even if it gets no work
    yield elsewhere
    current.wait_stream(other)


def send_aside(rows: Tensor) -> None:
    """Makes rows of the current stream safe to read on the second."""
    if _side is not None:
        _hand_over(rows, torch.cuda.current_stream(_side.device), _side)


def bring_back(rows: Tensor) -> None:
    """Makes rows of the second stream safe to read on the current one."""
    if _side is not None:
        _hand_over(rows, _side, torch.cuda.current_stream(_side.device))


def _hand_over(rows: Tensor, source: torch.cuda.Stream, target: torch.cuda.Stream) -> None:
    target.wait_stream(source)
    rows.record_stream(target)  # or the source could reuse their memory too soon
