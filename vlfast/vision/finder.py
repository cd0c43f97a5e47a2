"""What a detector and a backbone have in common: the steps from a picture to its regions."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend

from vlfast.data.features.regions import Regions
from vlfast.data.sources import Extractor
from vlfast.vision.images import Decodable

# Without cuDNN's, which builds a kernel for each new shape.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Detections:
    """One image's regions. A detector's come surest first, and only they have classes."""

    regions: Regions  # column 0 of its classes is "no object", as in bottom-up features
    # [n]: the likeliest other column, an index into `class_names`, and the confidence in it
    labels: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    scores: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))


class Pixels(NamedTuple):
    values: Tensor
    width: int  # of the upright image, before resizing
    height: int


class Running:
    """A batch's results, which a GPU may still be making."""

    def __init__(self, images: Sequence[Pixels], outputs: Sequence[Tensor]) -> None:
        """`outputs` are features, boxes as fractions, and a detector's classes, labels, scores."""
        self._sizes = [(image.width, image.height) for image in images]
        self._outputs = [output.to("cpu", non_blocking=True) for output in outputs]
        device = outputs[0].device
        self._copied = (
            torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        )

    def wait(self) -> list[Detections]:
        if self._copied is not None:
            self._copied.synchronize()
        found = []
        for row, (width, height) in enumerate(self._sizes):
            # Copies, so that the pinned memory is free for the next batch.
            features, boxes, *classes = (output.numpy()[row].copy() for output in self._outputs)
            boxes *= [width, height, width, height]
            regions = Regions(features, boxes, width, height, *classes[:1])
            found.append(Detections(regions, *classes[1:]))
        return found


class Finder(ABC):
    """Finds regions. `vlfast.vision.stream.detect_files` runs one on many pictures."""

    extractor: Extractor

    def __init__(
        self, device: torch.device, gpu_batch: int, mean: list[float], std: list[float]
    ) -> None:
        self.device = device
        self._lock = threading.Lock()  # over the network, and torch's choice of attention
        # Short batches are filled up to this, so an image always meets the same kernels.
        self.batch_size = gpu_batch if device.type == "cuda" else 1
        means, stds = torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
        self._scale, self._shift = 1 / (255 * stds), -means / stds

    def detect(self, picture: Decodable) -> Detections:
        return self.start([self.prepare(self.read(picture))]).wait()[0]

    @abstractmethod
    def read(self, picture: Decodable) -> Pixels:
        """uint8 [height, width, 3] on the host. Any thread may call this."""

    @abstractmethod
    def prepare(self, image: Pixels) -> Pixels:
        """[1, 3, height, width] on the device, in the shape that the network reads."""

    @abstractmethod
    def start(self, images: Sequence[Pixels]) -> Running:
        """Queues up to `batch_size` images of one shape, without waiting for the device."""

    def _staged(self, image: NDArray[np.uint8]) -> Tensor:
        pinned = self.device.type == "cuda"
        with torch.cuda.device(self.device if pinned else -1):  # pinning uses the current GPU
            pixels = torch.empty(image.shape, dtype=torch.uint8, pin_memory=pinned)
        np.copyto(pixels.numpy(), image)
        return pixels

    def _uploaded(self, image: Pixels) -> Tensor:
        return image.values.to(self.device, non_blocking=True).permute(2, 0, 1)[None]

    def _normalised(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._shift, pixels, self._scale)

    def _batch(self, images: Sequence[Pixels]) -> Tensor:
        rows = [image.values for image in images]
        rows += rows[:1] * (self.batch_size - len(rows))
        return torch.cat(rows).contiguous(memory_format=torch.channels_last)
