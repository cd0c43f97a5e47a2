"""Whether boxes can be the corners of regions of their image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.errors import InputError

# Detectors that resize or round overshoot by a pixel or so: this many are allowed, but within
# these shares of the image's side.
OVERSHOOT, LEAST_SHARE, MOST_SHARE = 2.0, 0.005, 0.05
ORDER = "x1, y1, x2, y2: the top left corner and then the bottom right one"


def check_boxes(boxes: NDArray[Any], width: float, height: float) -> None:
    """`boxes` [n, 4] are finite, and in the unit of `width` and `height`."""
    if not len(boxes):
        return
    across, down = _slack(width), _slack(height)
    left, top = boxes[:, :2].min(0).tolist()
    right, bottom = boxes[:, 2:].max(0).tolist()
    sides = boxes[:, 2:] - boxes[:, :2]
    if sides.min() < -(half := min(across, down, OVERSHOOT) / 2):
        raise InputError(
            f"{_first(boxes, sides < -half)} ends before it begins. Give boxes as {ORDER}, not as "
            "a corner or a centre with a width and a height."
        )
    if left < -across or top < -down or right > width + across or bottom > height + down:
        slack, size = np.array([across, down] * 2), np.array([width, height] * 2)
        outside = (boxes < -slack) | (boxes > size + slack)
        turned = min(left, top) >= -OVERSHOOT and max(right - height, bottom - width) <= OVERSHOOT
        cause = "Give the boxes and the size in one unit, and of the image at one scale."
        if turned:
            cause = (
                f"All would fit one of {height:g} by {width:g}, so check that neither width and "
                "height nor x and y are swapped."
            )
        raise InputError(
            f"{_first(boxes, outside)} lies outside the image, which is {width:g} wide and "
            f"{height:g} high. {cause}"
        )
    if 0 < max(right, bottom) <= 1 + MOST_SHARE and max(width, height) > 2 * OVERSHOOT:
        raise InputError(
            f"Every box lies within one pixel of the corner of an image of {width:g} by "
            f"{height:g}, so they look like fractions of its size. Give them in pixels."
        )


def _slack(side: float) -> float:
    return min(max(OVERSHOOT, LEAST_SHARE * side), MOST_SHARE * side)


def _first(boxes: NDArray[Any], wrong: NDArray[np.bool_]) -> str:
    number = int(wrong.any(1).argmax())
    return f"Box {number}, [{', '.join(f'{value:g}' for value in boxes[number].tolist())}],"
