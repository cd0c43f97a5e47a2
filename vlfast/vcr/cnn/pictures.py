"""Images as the CNN reads them: resized to fit a canvas, with their boxes and masks.

Shards store the image and not the trunk's output, which would be ten times as large, would serve
one depth, and could not follow R2C's batch statistics. The price is JPEG's loss: on six photos, a
box's features had a cosine of at least 0.988 with those from the uncompressed pixels. The frozen
features are computed before compression.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from vlfast.extras import needs_extra
from vlfast.vcr.cnn.config import MASK_SIZE, Size
from vlfast.vcr.cnn.network import Scenes

with needs_extra("vision", "VCR's CNN"):
    from PIL import Image

Boxes = NDArray[np.float32]  # [rows, 4]: x1, y1, x2, y2
Polygon = Sequence[tuple[float, float]]

JPEG_QUALITY = 95


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[np.uint8]  # [height, width, 3]
    boxes: Boxes

    @classmethod
    def fit(cls, original: NDArray[np.uint8], boxes: Boxes, canvas: Size) -> "Picture":
        """The whole picture becomes box 0."""
        image = Image.fromarray(original)
        scale = min(room / side for room, side in zip(canvas, image.size, strict=True))
        width, height = (max(round(side * scale), 1) for side in image.size)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        rows = np.concatenate([[[0, 0, width, height]], boxes * scale], dtype=np.float32)
        return cls(pixels, rows)

    @classmethod
    def decode(cls, jpeg: NDArray[np.uint8], boxes: Boxes) -> "Picture":
        return cls(np.asarray(Image.open(io.BytesIO(jpeg.data), formats=["JPEG"])), boxes)

    def jpeg(self) -> NDArray[np.uint8]:
        file = io.BytesIO()
        Image.fromarray(self.pixels).save(file, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
        return np.frombuffer(file.getvalue(), np.uint8)


def stack(
    pictures: Sequence[Picture], canvas: Size, shifts: NDArray[np.floating] | None = None
) -> Scenes:
    """Pads with black. `shifts` [pictures, 2], from 0 up to 1, place each; by default, centred."""
    pixels = np.zeros((len(pictures), canvas[1], canvas[0], 3), np.uint8)
    boxes = []
    for place, picture in enumerate(pictures):
        height, width, _ = picture.pixels.shape
        spare = np.subtract(canvas, (width, height))
        left, top = spare // 2 if shifts is None else (shifts[place] * (spare + 1)).astype(int)
        pixels[place, top : top + height, left : left + width] = picture.pixels
        boxes.append(np.insert(np.add(picture.boxes, [left, top, left, top]), 0, place, axis=1))
    rows = np.concatenate(boxes, dtype=np.float32)
    return Scenes(torch.from_numpy(pixels), torch.from_numpy(rows))


def grid_mask(box: NDArray[np.floating], polygons: Sequence[Polygon]) -> NDArray[np.bool_]:
    """[y, x]: whether the centre of each cell of a grid over the box lies in any polygon."""
    centres = (np.arange(MASK_SIZE)[:, None] + 0.5) / MASK_SIZE
    xs, ys = (box[:2] + centres * (box[2:] - box[:2])).T
    mask = np.zeros((MASK_SIZE, MASK_SIZE), bool)
    for polygon in polygons:
        x1, y1 = np.array(polygon, np.float64).reshape(-1, 2).T
        x2, y2 = np.roll(x1, 1), np.roll(y1, 1)
        # A point is inside if a ray from it to the right crosses an odd number of edges.
        row, edge = np.nonzero((y1 >= ys[:, None]) != (y2 >= ys[:, None]))
        crossings = x1[edge] + (ys[row] - y1[edge]) * (x2 - x1)[edge] / (y2 - y1)[edge]
        inside = np.zeros_like(mask)
        np.logical_xor.at(inside, row, crossings[:, None] > xs)
        mask |= inside
    return mask
