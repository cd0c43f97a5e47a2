"""An image's detected regions, and the rows that the model reads for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlfast.data.features.boxes import check_boxes
from vlfast.errors import InputError
from vlfast.ops.dispatch import extension

# A feature source's name ends in one of these if its files could not place the regions exactly.
NO_BOXES = "+no-boxes"  # every region has the whole image's box
NO_SIZES = "+no-sizes"  # the image ends where its boxes do


@dataclass(frozen=True)
class Regions:
    features: ArrayLike  # [n, width]
    boxes: ArrayLike | None = None  # [n, 4]: x1, y1, x2, y2 in pixels
    width: float | None = None  # of the image, in pixels
    height: float | None = None
    classes: ArrayLike | None = None  # [n, classes], the detector's probabilities

    @property
    def lacks(self) -> str:
        """NO_BOXES, NO_SIZES or nothing."""
        if self.boxes is None:
            return NO_BOXES
        return NO_SIZES if self.width is None or self.height is None else ""


@dataclass(frozen=True)
class RegionRows:
    """Row 0 is IMG, which stands for the whole image."""

    features: NDArray[np.float32]  # [1 + n, width]
    boxes: NDArray[np.float32]  # [1 + n, 5]: corners and area, as fractions of the image's
    classes: NDArray[np.float32] | None  # [1 + n, classes]


def region_rows(regions: Regions, feature_source: str | None = None) -> RegionRows:
    """The source's name decides how regions are placed, so shards and live input agree."""
    features = _matrix("features", regions.features, None, None)
    count = len(features)
    locations = np.empty((1 + count, 5), np.float32)
    locations[:] = 0, 0, 1, 1, 1
    source = feature_source or ""
    if not source.endswith(NO_BOXES):
        if regions.boxes is None:
            raise InputError("The regions have no boxes. Give them in pixels.")
        boxes = _matrix("boxes", regions.boxes, count, 4)
        if source.endswith(NO_SIZES):
            size = np.where((far := boxes[:, 2:].max(0)) > 0, far, 1)
        else:
            size = _size(regions)
        check_boxes(boxes, *size.tolist())
        locations[1:, :4] = boxes / size[[0, 1, 0, 1]]
        locations[1:, 4] = (boxes[:, 2:] - boxes[:, :2]).prod(1) / size.prod()

    classes = None
    if regions.classes is not None:
        classes = _matrix("classes", regions.classes, count, None)
        classes = np.concatenate([np.eye(1, classes.shape[1], dtype=np.float32), classes])
    return RegionRows(
        np.concatenate([features.mean(0, keepdims=True), features]), locations, classes
    )


def half_precision(rows: RegionRows) -> dict[str, NDArray[Any]]:
    """The rows as a shard's members."""
    members: dict[str, NDArray[Any]] = {"boxes": rows.boxes}
    for name, values in ("features", rows.features), ("classes", rows.classes):
        if values is not None:
            largest = max(values.max(), -values.min())
            if largest > np.finfo(np.float16).max:
                raise InputError(
                    f"The regions' {name} reach {largest:.6g}, but shards store float16, which "
                    "ends at 65504. Scale them down."
                )
            members[name] = to_half(values)
    return members


def to_half(values: NDArray[Any]) -> NDArray[np.float16]:
    """What float16 cannot hold is not finite in the result.

    NumPy rounds alike, but 10 times slower, and 300 times where probabilities underflow.
    """
    if values.dtype == np.float32:
        return extension.to_half(values).view(np.float16)
    with np.errstate(over="ignore"):
        return values.astype(np.float16, copy=False)


def _size(regions: Regions) -> NDArray[np.float32]:
    if not regions.lacks:
        size = numbers("width and height", [regions.width, regions.height])
        if size.shape == (2,) and size.min() > 0:
            return size
    raise InputError(f"The image's size is {regions.width} by {regions.height}. Give it in pixels.")


def numbers(name: str, values: Any) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(values, np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The regions' {name} are not numbers in an array on the CPU: {error}"
        ) from None
    if not np.isfinite(array).all():
        raise InputError(f"The regions' {name} hold NaN or infinity. Extract them again.")
    return array


def _matrix(
    name: str, values: ArrayLike, rows: int | None, columns: int | None
) -> NDArray[np.float32]:
    array = numbers(name, values)
    if not (
        array.ndim == 2
        and array.size
        and rows in (None, array.shape[0])
        and columns in (None, array.shape[1])
    ):
        raise InputError(
            f"The regions' {name} have shape {list(array.shape)}. Expected one row a region and "
            f"at least one region: [{rows or 'regions'}, {columns or 'width'}]."
        )
    return array
