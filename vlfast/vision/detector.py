"""A detector's best boxes in an image, each with the backbone's features under it.

Nothing is padded, since padding reaches a convolution's output. Each image is stretched a little
to one of a few shapes, which its own size decides, and a batch holds images of one shape.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlfast.data.features.regions import Regions
from vlfast.data.sources import BOXES, Extractor
from vlfast.extras import needs_extra
from vlfast.vision.images import load_image
from vlfast.vision.network import load_network, streamline, weights_digest

with needs_extra("vision", "Extracting features"):
    from torchvision.ops import box_convert, roi_align

GPU_BATCH = 8
STEPS = 12  # of a side, in the shortest edge: 1:1, 5:4, 4:3 and 3:2 are then not stretched
# Without cuDNN's, which builds a kernel for each new shape.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Detections:
    """One image's boxes, the surest first."""

    regions: Regions  # column 0 of its classes is "no object", as in bottom-up features
    labels: NDArray[np.int64]  # [n]: the likeliest other column, an index into `class_names`
    scores: NDArray[np.float32]  # [n]: the detector's confidence in that label


class Prepared(NamedTuple):
    pixels: Tensor  # [1, 3, height, width], resized and normalised, on the detector's device
    width: int  # of the upright image, before resizing
    height: int


class Running:
    """A batch's results, which a GPU may still be making."""

    def __init__(self, images: Sequence[Prepared], outputs: Sequence[Tensor]) -> None:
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
            features, boxes, classes, labels, scores = (
                output.numpy()[row].copy() for output in self._outputs
            )
            boxes *= [width, height, width, height]
            regions = Regions(features, boxes, width, height, classes)
            found.append(Detections(regions, labels, scores))
        return found


class Detector:
    """`vlfast.vision.stream.detect_files` runs it on many files."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        boxes: int = BOXES,
        shortest_edge: int | None = None,
    ) -> None:
        """`name` is a hub model or a folder. `shortest_edge` replaces the detector's own."""
        self._model, processor = load_network(name)
        config = self._model.config
        edges = [edge for edge in dict(processor.size).values() if edge]
        shortest = shortest_edge or min(edges)
        self._edges = shortest, round(max(edges) * shortest / min(edges))
        mean, std = [0.0] * 3, [1.0] * 3
        if processor.do_normalize:
            mean, std = list(processor.image_mean), list(processor.image_std)
        self.extractor = Extractor(
            weights_digest(self._model, config.model_type, mean, std, self._edges),
            min(boxes, config.num_queries),
            shortest,
            str(Path(name).resolve()) if Path(name).is_dir() else name,
        )
        self.class_names = ["no object"] + [
            config.id2label.get(label, "N/A") for label in range(config.num_labels)
        ]
        self.device = device
        # Short batches are filled up to this, so an image always meets the same kernels.
        self.batch_size = GPU_BATCH if device.type == "cuda" else 1

        means, stds = torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
        self._scale, self._shift = 1 / (255 * stds), -means / stds
        streamline(self._model, device, dtype)
        self._lock = threading.Lock()  # over the model and what its hook leaves in `_maps`
        self._maps: list[Tensor] = []
        backbone = next(
            module
            for module in self._model.modules()
            if type(module).__name__.endswith("ConvEncoder")
        )
        maps = self._maps  # the backbone gives a (map, mask) for each stage
        backbone.register_forward_hook(lambda _, __, stages: maps.append(stages[-1][0]))

    def detect(self, path: Path) -> Detections:
        return self.start([self.prepare(self.read(path))]).wait()[0]

    def read(self, path: Path) -> Tensor:
        """uint8 [height, width, 3] on the host. Any thread may call this."""
        image = load_image(path)
        pinned = self.device.type == "cuda"
        with torch.cuda.device(self.device if pinned else -1):  # pinning uses the current GPU
            pixels = torch.empty(image.shape, dtype=torch.uint8, pin_memory=pinned)
        np.copyto(pixels.numpy(), image)
        return pixels

    def prepare(self, image: Tensor) -> Prepared:
        height, width, _ = image.shape
        pixels = image.to(self.device, non_blocking=True).permute(2, 0, 1)[None].float()
        shape = input_shape(height, width, *self._edges)
        pixels = functional.interpolate(pixels, shape, mode="bilinear", antialias=True)
        return Prepared(torch.addcmul(self._shift, pixels, self._scale), width, height)

    @torch.no_grad()
    def start(self, images: Sequence[Prepared]) -> Running:
        """Queues up to `batch_size` images of one shape, without waiting for the device."""
        rows = [image.pixels for image in images]
        rows += rows[:1] * (self.batch_size - len(rows))
        pixels = torch.cat(rows).contiguous(memory_format=torch.channels_last)
        with self._lock, sdpa_kernel(ATTENTION):
            output: Any = self._model(pixel_values=pixels)
            maps = self._maps.pop()
        classes, confidences = self._classes(output.logits.float())
        scores, labels = confidences.max(2)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.extractor.boxes]
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy").clamp(0, 1)
        chosen = torch.arange(len(best), device=self.device)[:, None], best
        boxes = boxes[chosen]
        features = pool_boxes(maps, boxes)
        return Running(
            images, [features, boxes, classes[chosen], labels[chosen] + 1, scores[chosen]]
        )

    def _classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A distribution with "no object" first, and the confidence in each real class."""
        if logits.shape[2] == len(self.class_names):
            classes = logits.softmax(2).roll(1, 2)
            return classes, classes[:, :, 1:]
        # A sigmoid for each class: given that at most one fires, "none does" has logit 0.
        return functional.pad(logits, (1, 0)).softmax(2), logits.sigmoid()


def input_shape(height: int, width: int, shortest: int, longest: int) -> tuple[int, int]:
    """The size that fits both edges, with each side rounded to whole steps."""
    steps = STEPS * min(1 / min(height, width), longest / shortest / max(height, width))  # a pixel
    rows, columns = (max(round(side * steps), 1) * shortest // STEPS for side in (height, width))
    return rows, columns


def pool_boxes(maps: Tensor, boxes: Tensor) -> Tensor:
    """The mean of `maps` [images, width, y, x] in each of `boxes` [images, n, 4], as fractions."""
    images, count, _ = boxes.shape
    owners = torch.arange(images, device=boxes.device, dtype=boxes.dtype)[:, None].expand(-1, count)
    left, top, right, bottom = boxes.unbind(2)
    y, x = maps.shape[2:]
    rois = torch.stack([owners, left * x, top * y, right * x, bottom * y], 2).flatten(0, 1)
    maps = maps.to(torch.float32, memory_format=torch.contiguous_format)
    return roi_align(maps, rois, output_size=1, aligned=True).view(images, count, -1)
