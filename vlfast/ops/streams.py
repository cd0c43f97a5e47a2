"""A second CUDA stream for the vision layers, whose small launches leave most of a GPU idle.

Outside `forked`, all of this does nothing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

_side: torch.cuda.Stream | None = None

WGRAD = False
_companions: dict = {}
_on = False


@contextmanager
def overlapping() -> Iterator[AbstractContextManager[object]]:
    if not (WGRAD and _on):
        yield nullcontext()
        return
    current = torch.cuda.current_stream()
    if current not in _companions:
        _companions[current] = torch.cuda.Stream()
    other = _companions[current]
    other.wait_stream(current)
    yield torch.cuda.stream(other)
    current.wait_stream(other)


SIDE = True


@contextmanager
def forked(stream: torch.cuda.Stream) -> Iterator[None]:
    """Around a forward and backward pass. The current stream then waits for all of it."""
    global _side, _on
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    _side = stream if SIDE else None
    _on = True
    try:
        yield
    finally:
        _side = None
        _on = False
        current.wait_stream(stream)


def aside() -> AbstractContextManager[object]:
    """Queues work on the second stream. Autograd queues its backward pass there too."""
    return torch.cuda.stream(_side) if _side else nullcontext()


def send_aside(rows: Tensor) -> None:
    """Makes rows of the current stream safe to read on the second."""
    if _side:
        _hand_over(rows, torch.cuda.current_stream(_side.device), _side)


def bring_back(rows: Tensor) -> None:
    """Makes rows of the second stream safe to read on the current one."""
    if _side:
        _hand_over(rows, _side, torch.cuda.current_stream(_side.device))


def _hand_over(rows: Tensor, source: torch.cuda.Stream, target: torch.cuda.Stream) -> None:
    target.wait_stream(source)
    rows.record_stream(target)  # or the source could reuse their memory too soon
