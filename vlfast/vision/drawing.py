"""Draws attention: on a picture's boxes, and on the words below it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vlfast.extras import needs_extra
from vlfast.vision.images import Picture, load_image

with needs_extra("vision", "Drawing"):
    from PIL import Image, ImageDraw, ImageFont

WIDTH = 640  # pixels, as are the next three
TALLEST, MARGIN, LINE = 640, 10, 26
DARKEST = 0.25  # of a pixel's brightness, where no attention falls
OUTLINED = 3  # boxes
ACCENT = 255, 170, 0

Words = Sequence[tuple[str, float]]


def draw_attention(
    picture: Picture | None,
    boxes: NDArray[np.float32],
    weights: NDArray[np.float32],
    lines: Sequence[Words],
    title: str,
) -> Image.Image:
    """`boxes` are [n, 4], as fractions. Each of `lines` starts on a line of its own."""
    font = ImageFont.load_default(17)
    parts = [_text([*lines, [(word, 0.0) for word in f"> {title}".split()]], font)]
    if picture is not None or len(boxes):
        parts.insert(0, _lit(picture, boxes, weights, font))
    page = Image.new("RGB", (WIDTH, sum(part.height for part in parts)), "white")
    page.paste(parts[0], ((WIDTH - parts[0].width) // 2, 0))
    page.paste(parts[-1], (0, page.height - parts[-1].height))
    return page


def _lit(
    picture: Picture | None,
    boxes: NDArray[np.float32],
    weights: NDArray[np.float32],
    font: ImageFont.FreeTypeFont | ImageFont.ImageFont,
) -> Image.Image:
    """A pixel is as bright as the most attended box that covers it, so even attention is even."""
    blank = np.full((3, 4, 3), 220, np.uint8)
    image = Image.fromarray(blank if picture is None else load_image(picture))
    scale = min(WIDTH / image.width, TALLEST / image.height)
    width, height = (max(round(side * scale), 1) for side in image.size)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    if not len(boxes):
        return image
    corners = (boxes.clip(0, 1) * [width, height, width, height]).round().astype(int)
    order, light = weights.argsort(kind="stable"), np.zeros((height, width, 1), np.float32)
    for at in order:
        left, top, right, bottom = corners[at]
        light[top:bottom, left:right] = weights[at] / (weights.max() or 1)
    shaded = np.asarray(image) * (DARKEST + (1 - DARKEST) * light)
    image = Image.fromarray(shaded.round().astype(np.uint8))

    pen = ImageDraw.Draw(image)
    for at in order[-OUTLINED:]:
        left, top, right, bottom = corners[at].tolist()
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=ACCENT, width=2)
        label, place = f"{weights[at]:.1%}", (left + 4, top + 1)
        pen.rectangle((left, top, left + font.getlength(label) + 8, top + 21), fill=ACCENT)
        pen.text(place, label, "black", font)
    return image


def _text(
    lines: Sequence[Words], font: ImageFont.FreeTypeFont | ImageFont.ImageFont
) -> Image.Image:
    placed, top = [], MARGIN - LINE
    for words in lines:
        left, top = float(MARGIN), top + LINE
        for text, weight in words:
            length = font.getlength(text)
            if left > MARGIN and left + length > WIDTH - MARGIN:
                left, top = 3.0 * MARGIN, top + LINE
            placed.append((text, weight, left, top, length))
            left += length + 6

    image = Image.new("RGB", (WIDTH, top + LINE + MARGIN), "white")
    pen, most = ImageDraw.Draw(image), max(weight for _, weight, *_ in placed) or 1
    for text, weight, left, top, length in placed:
        shade = tuple(round(255 + (level - 255) * weight / most) for level in ACCENT)
        pen.rectangle((left - 2, top, left + length + 2, top + LINE - 4), fill=shade)
        pen.text((left, top + 1), text, "black", font)
    return image
