"""A second CUDA stream for the vision layers, whose small launches leave most of a GPU idle.

Outside `forked`, all of this does nothing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

_side: torch.cuda.Stream | None = None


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
