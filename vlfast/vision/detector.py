"""A detector's best boxes in an image, each with the backbone's features under it.

Nothing is padded, since padding reaches a convolution's output. Each image is stretched a little
to one of a few shapes, which its own size decides, and a batch holds images of one shape.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from vlfast.data.sources import BOXES, Extractor
from vlfast.extras import needs_extra
from vlfast.vision.finder import ATTENTION, Finder, Pixels, Running
from vlfast.vision.images import Decodable, load_image
from vlfast.vision.network import load_network, located, normalisation, streamline, weights_digest

with needs_extra("vision", "Extracting features"):
    from torchvision.ops import box_convert, roi_align

GPU_BATCH = 8
STEPS = 12  # of a side, in the shortest edge: 1:1, 5:4, 4:3 and 3:2 are then not stretched


class Detector(Finder):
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
        mean, std = normalisation(processor)
        self.extractor = Extractor(
            weights_digest(self._model, config.model_type, mean, std, self._edges),
            min(boxes, config.num_queries),
            shortest,
            located(name),
        )
        self.class_names = ["no object"] + [
            config.id2label.get(label, "N/A") for label in range(config.num_labels)
        ]

        super().__init__(device, GPU_BATCH, mean, std)
        streamline(self._model, device, dtype)
        self._maps: list[Tensor] = []  # what the hook leaves, under the lock
        backbone = next(
            module
            for module in self._model.modules()
            if type(module).__name__.endswith("ConvEncoder")
        )
        maps = self._maps  # the backbone gives a (map, mask) for each stage
        backbone.register_forward_hook(lambda _, __, stages: maps.append(stages[-1][0]))

    def read(self, picture: Decodable) -> Pixels:
        image = load_image(picture)
        return Pixels(self._staged(image), image.shape[1], image.shape[0])

    def prepare(self, image: Pixels) -> Pixels:
        pixels, shape = self._uploaded(image), input_shape(image.height, image.width, *self._edges)
        pixels = functional.interpolate(pixels.float(), shape, mode="bilinear", antialias=True)
        return image._replace(values=self._normalised(pixels))

    @torch.no_grad()
    def start(self, images: Sequence[Pixels]) -> Running:
        pixels = self._batch(images)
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
