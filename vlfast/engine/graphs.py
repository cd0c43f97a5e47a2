"""Replays a pass through a model as a CUDA graph, one for each set of tensor shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlfast.engine.device import is_crowded
from vlfast.engine.loader import map_tensors, tensors_in, to_device
from vlfast.ops import streams

MAX_GRAPHS = 128  # each holds a copy of its inputs; shapes beyond these run eagerly if they can


@dataclass(frozen=True)
class _Captured:
    replay: Callable[[], None]
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """Calls `function` exactly once per call, so capturing leaves no trace in the gradients.

    The result is valid until the next call: all graphs share one pool of memory.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._captured: dict[tuple[Any, ...], _Captured] = {}
        self._overflows = False  # whether a pass has run eagerly beside the pool
        self._recorder: Recorder | None = None

    def __len__(self) -> int:
        return len(self._captured)

    def __call__(self, *given: Any) -> Tensor:
        """The arguments' tensors may still be on the host. Functions among them select a graph."""
        if self._recorder is None:
            self._recorder = Recorder(self._device)
            return self._recorder.warm_up(lambda: self._function(*to_device(given, self._device)))

        inputs = tensors_in(given)
        key = (*filter(callable, given), *(tensor.shape for tensor in inputs))
        if captured := self._captured.get(key):
            for static, tensor in zip(captured.inputs, inputs, strict=True):
                static.copy_(tensor, non_blocking=True)
        elif len(self) < MAX_GRAPHS:
            arguments = map_tensors(given, lambda tensor: tensor.to(self._device, copy=True))
            replay, output = self._recorder.capture(lambda: self._function(*arguments))
            captured = self._captured[key] = _Captured(replay, tensors_in(arguments), output)
        elif not self._overflows and is_crowded(self._device):
            # Starts afresh. Dropping only some graphs would free the others' cuBLAS workspace.
            self._captured, self._recorder = {}, None
            return self(*given)
        else:
            self._overflows = True
            return self._function(*to_device(given, self._device))
        captured.replay()
        return captured.output


class Recorder:
    """The stream and the memory pool that graphs are captured with."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Destroying a graph frees the cuBLAS workspace of all that were captured on its stream.
        self._stream = streams.exclusive(self, device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        """Runs the work, so that libraries set up what they cannot during a capture."""
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            output = work()
        torch.cuda.synchronize(self._device)
        return output

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Records the work without running it."""
        with torch.cuda.stream(self._stream):  # each thread has its own, which no capture can make
            torch.cuda.current_blas_handle()
        graph = torch.cuda.CUDAGraph()
        # Thread-local, since the loader's threads go on pinning and copying meanwhile.
        with (
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = work()
        return graph.replay, output
