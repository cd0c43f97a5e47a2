"""An image as users give it, in any of its forms, and the rows that the model reads of it."""

import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeGuard, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from vlfast.data.features.boxes import check_boxes
from vlfast.data.features.regions import Regions, region_rows
from vlfast.data.journal import digests
from vlfast.data.sources import Extractor
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.examples import Image
from vlfast.models.region_limit import RegionLimit

if TYPE_CHECKING:
    from vlfast.vision.extraction import SingleImages
    from vlfast.vision.images import Picture

RECENT_IMAGES = 1024  # of 36 regions 2,048 wide, 150 MB

Values = Tensor | ArrayLike
Given: TypeAlias = "str | Picture | Regions | tuple[Values | None, Values | None] | None"
T = TypeVar("T")


class GivenImages:
    """`detector` says where the network that made the model's features is now."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        limit: RegionLimit,
        detector: str | Path | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.needed, self.source = checkpoint.config.two_stream, checkpoint.feature_source
        self.width, self._limit = checkpoint.config.v_feature_size, limit
        self._finding = detector, device, dtype

    def read(self, given: Given) -> Image | None:
        """None for a language-only model."""
        if not self.needed:
            return None
        if (picture := as_picture(given)) is not None:
            return self.limited(*map(_floats, self.extraction.rows(picture)))
        if isinstance(given, Regions):
            rows = region_rows(given, self.source)
            return self._checked(rows.features, rows.boxes)
        if not (given is None or (isinstance(given, tuple | list) and len(given) == 2)):
            raise InputError(
                "regions must be an image's path, a PIL image, a vlfast.visdial.Regions, or "
                "(features, boxes)."
            )
        return self._checked(*(given or (None, None)))

    def extract(self, pictures: Sequence["Picture"]) -> list[Image]:
        """In batches."""
        from vlfast.vision.extraction import extract

        found = extract(self.extraction.finder, pictures)
        return [self.limited(members["features"], members["boxes"]) for members in found]

    def limited(self, features: NDArray[Any], boxes: NDArray[Any]) -> Image:
        """Of rows that are known to be sound."""
        self._limit.check(len(boxes), "what Ranker was given")
        return Image(features[: self._limit.rows], boxes[: self._limit.rows])

    @functools.cached_property
    def extraction(self) -> "SingleImages":
        extractor = Extractor.parse(self.source)
        if extractor is None:
            raise InputError(
                f"This model was trained on {self.source} features, which vlfast cannot "
                "make from an image. Give that detector's Regions, or train on shards made with "
                "--images."
            )
        from vlfast.vision.extraction import SingleImages

        return SingleImages(extractor, *self._finding)

    def _checked(self, features: Values | None, boxes: Values | None) -> Image:
        if features is None or boxes is None:
            raise InputError("This is a two-stream model: give the image's regions.")
        image, width = (_floats(features), _floats(boxes)), self.width
        count = image[0].size // width
        if not count or [array.shape for array in image] != [(count, width), (count, 5)]:
            raise InputError(
                f"Expected features [n, {width}] and boxes [n, 5], with the whole-image row first, "
                f"but got {list(image[0].shape)} and {list(image[1].shape)}. For boxes in pixels, "
                "give rank() a vlfast.visdial.Regions."
            )
        if not all(np.isfinite(array).all() for array in image):
            raise InputError("The features or boxes hold NaN or infinity. Extract them again.")
        try:
            check_boxes(image[1][:, :4], 1, 1)
        except InputError as error:
            raise InputError(
                f"boxes [n, 5] must be corners and area, as fractions of the image's. {error} For "
                "boxes in pixels, give rank() a vlfast.visdial.Regions."
            ) from None
        return self.limited(*image)


class Recent(Generic[T]):
    """What is kept of the images that were last asked for."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Hashable, value: T) -> T:
        self._values[key] = value
        if len(self._values) > RECENT_IMAGES:
            self._values.popitem(last=False)
        return value


def as_picture(given: object) -> "Picture | None":
    if isinstance(given, str):
        return Path(given)
    return given if _is_picture(given) else None


def picture_key(picture: "Picture") -> str:
    """Equal for one file, or for equal pixels."""
    if isinstance(picture, Path):
        return digests({"": picture})[""]
    from vlfast.vision.images import load_image

    pixels = np.ascontiguousarray(load_image(picture))
    return f"{pixels.shape}{hashlib.sha256(pixels.data).hexdigest()}"


def regions_key(given: object) -> list[Any] | None:
    """Equal for equal values. It is None for lists, and far quicker than checking the values."""
    if not isinstance(given, Regions | tuple | list):
        return None
    key: list[Any] = []
    for value in vars(given).values() if isinstance(given, Regions) else given:
        value = _floats(value) if isinstance(value, Tensor) else value
        if isinstance(value, np.ndarray | np.generic):
            key.append((value.dtype, value.shape, value.tobytes()))
        elif isinstance(value, int | float | None):
            key.append(value)
        else:
            return None
    return key


def _is_picture(given: object) -> TypeGuard["Picture"]:
    pillow = sys.modules.get("PIL.Image")  # whoever has one of its images has imported it
    return isinstance(given, Path) or (pillow is not None and isinstance(given, pillow.Image))


def _floats(values: Values) -> NDArray[np.float32]:
    if isinstance(values, np.ndarray) and values.dtype == np.float16:
        values = torch.from_numpy(values.copy())  # NumPy widens them far more slowly
    if isinstance(values, Tensor):
        return values.float().numpy(force=True)
    return np.asarray(values, np.float32)
