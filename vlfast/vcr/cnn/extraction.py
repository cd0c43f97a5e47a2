"""A frozen ResNet's features for each image's boxes, in batches, as sharding asks for them."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlfast.data.features.stored import Members
from vlfast.engine.device import compute_dtype
from vlfast.engine.loader import ahead, to_device
from vlfast.vcr.cnn.config import MASK_SIZE, Size
from vlfast.vcr.cnn.network import ObjectCnn
from vlfast.vcr.cnn.pictures import Boxes, Picture, Polygon, grid_mask, stack
from vlfast.vcr.cnn.weights import ResNet
from vlfast.vcr.prepare.samples import Images

BATCH = {"cuda": 32, "cpu": 1}  # images; a CPU is quickest with what fits its cache


@dataclass(frozen=True)
class Scene:
    """An image, and what lies where in its pixels."""

    image: NDArray[np.uint8]  # [height, width, 3]
    boxes: Boxes
    polygons: Sequence[Sequence[Polygon]]  # of each object
    detections: Boxes = field(default_factory=lambda: np.empty((0, 4), np.float32))
    labels: Sequence[str] = ()  # of the detections


@dataclass(frozen=True)
class _Prepared:
    picture: Picture  # its boxes are the whole image, the objects, then the detections
    labels: NDArray[np.str_]
    members: Members


class Extraction:
    """`numbers` are the images in the order in which they will be read, from any one on."""

    def __init__(
        self,
        resnet: ResNet,
        numbers: Sequence[int],
        load: Callable[[int], Scene],
        canvas: Size,
        store: bool,
        device: torch.device,
        workers: int,
    ) -> None:
        self._resnet, self._numbers, self._load = resnet, numbers, load
        self._canvas, self._store, self._device, self._workers = canvas, store, device, workers
        self._cnn = resnet.frozen().to(device)

    def images(
        self, threads: ExitStack, details: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> Images:
        """`details` join the manifest's, and `inputs` are what else decides the shards."""
        coming: Generator[tuple[int, NDArray[Any], _Prepared], None, None] | None = None
        members: Members = {}

        def read(image: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
            nonlocal coming
            coming = coming or threads.enter_context(closing(self._from(image)))
            features, one = next(found[1:] for found in coming if found[0] == image)
            members.update(one.members)
            return _by_label(features, one.labels)

        source = self._resnet.source
        stored = {"canvas": self._canvas, "resnet_weights": self._resnet.hub_name}
        deciding = {"resnet": source, "canvas": self._canvas, **inputs}
        return Images(source, read, lambda: members, {**stored, **details}, deciding)

    def _from(self, image: int) -> Generator[tuple[int, NDArray[Any], _Prepared], None, None]:
        size, dtype = BATCH[self._device.type], compute_dtype("auto", self._device)
        # Whole batches, so that a resumed conversion rounds as an unbroken one does.
        numbers = self._numbers[self._numbers.index(image) // size * size :]
        with closing(ahead(self._prepare, numbers, self._workers)) as prepared:
            for start in range(0, len(numbers), size):
                group = numbers[start : start + size]
                batch = [next(prepared) for _ in group]
                scenes = stack([one.picture for one in batch], self._canvas)
                features = self._cnn(to_device(scenes, self._device), dtype).cpu().numpy()
                ends = np.cumsum([len(one.picture.boxes) for one in batch])
                yield from zip(group, np.split(features, ends[:-1]), batch, strict=True)

    def _prepare(self, number: int) -> _Prepared:
        scene = self._load(number)
        picture = _fitted(scene, self._canvas)
        members: Members = {}
        if self._store:
            whole = np.ones((MASK_SIZE, MASK_SIZE), bool)
            masks = np.stack([whole, *map(grid_mask, scene.boxes, scene.polygons)], dtype=np.uint8)
            members = {"jpeg": picture.jpeg(), "boxes": picture.boxes[: len(masks)], "masks": masks}
        return _Prepared(picture, np.array(scene.labels, str), members)


def scene_features(
    cnn: ObjectCnn, scene: Scene, canvas: Size, device: torch.device
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """What `Images.read` gives, for one scene by itself."""
    scenes = to_device(stack([_fitted(scene, canvas)], canvas), device)
    features = cnn(scenes, compute_dtype("auto", device)).cpu().numpy()
    return _by_label(features, np.array(scene.labels, str))


def _fitted(scene: Scene, canvas: Size) -> Picture:
    return Picture.fit(scene.image, np.concatenate([scene.boxes, scene.detections]), canvas)


def _by_label(
    features: NDArray[Any], labels: NDArray[np.str_]
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The whole image and the objects, then for each detection the mean of its label's."""
    objects, detections = np.split(features, [len(features) - len(labels)])
    means = [detections[labels == label].mean(0) for label in labels]
    return objects, np.stack(means) if means else None
