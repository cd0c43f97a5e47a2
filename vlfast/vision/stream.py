"""Finds the regions of many pictures: threads decode, and images of one shape share a batch."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch

from vlfast.engine.loader import ahead
from vlfast.errors import InputError
from vlfast.vision.finder import Detections, Finder, Pixels, Running
from vlfast.vision.images import DECODERS, Decodable

PATIENCE = 1024  # images that may go by while one waits for others of its shape
IN_FLIGHT = 2  # batches that a GPU may be behind the host


def detect_files(finder: Finder, pictures: Iterable[Decodable]) -> Iterator[Detections]:
    """Each picture's detections in order. An unreadable file's error comes in its place."""
    batches = _Batches(finder)
    try:
        for index, image in enumerate(ahead(finder.read, pictures, DECODERS)):
            batches.add(index, finder.prepare(image))
            # Few at a time, or the GPU would idle while the caller stores a backlog.
            yield from batches.ready(most=2)
    except InputError:
        yield from batches.rest()
        raise
    yield from batches.rest()


class _Batches:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._waiting: dict[torch.Size, dict[int, Pixels]] = {}  # by shape, then by index
        self._running: deque[tuple[list[int], Running]] = deque()
        self._done: dict[int, Detections] = {}
        self._next = 0

    def add(self, index: int, image: Pixels) -> None:
        batch = self._waiting.setdefault(image.values.shape, {})
        batch[index] = image
        if len(batch) == self._finder.batch_size:
            self._start(image.values.shape)
        for shape in [s for s, batch in self._waiting.items() if index - PATIENCE in batch]:
            self._start(shape)

    def ready(self, most: int) -> Iterator[Detections]:
        end = self._next + most
        while self._next < end and self._next in self._done:
            self._next += 1
            yield self._done.pop(self._next - 1)

    def rest(self) -> Iterator[Detections]:
        for shape in list(self._waiting):
            self._start(shape)
        self._collect(leave=0)
        yield from self.ready(len(self._done))

    def _start(self, shape: torch.Size) -> None:
        batch = self._waiting.pop(shape)
        self._running.append((list(batch), self._finder.start(list(batch.values()))))
        self._collect(leave=IN_FLIGHT if self._finder.device.type == "cuda" else 0)

    def _collect(self, leave: int) -> None:
        while len(self._running) > leave:
            indices, running = self._running.popleft()
            self._done.update(zip(indices, running.wait(), strict=True))
