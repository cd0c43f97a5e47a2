"""What is packed into the encoder's inputs: a round, which is a context and its options."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.data.reader import Split


def epoch_key(seed: int, epoch: int) -> int:
    """XORed with an item's number, it is the key of that item's random choices in this epoch."""
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1, np.uint64)[0])


@dataclass(frozen=True, eq=False)
class Image:
    """Row 0 is the whole image."""

    features: NDArray[np.floating]  # [rows, width]
    boxes: NDArray[np.floating]  # [rows, 5]
    classes: NDArray[np.floating] | None = None  # [rows, classes]


def read_images(
    split: Split, samples: Indices, most_rows: int | None, classes: bool
) -> list[Image]:
    """A sample that comes twice gives the same object."""
    distinct, which = np.unique(samples, return_inverse=True)
    counts = split.rows("boxes")[distinct].clip(0, most_rows)
    members = ("features", "boxes", "classes")[: 2 + classes]
    images = list(map(Image, *(split.read_each(distinct, name, 0, counts) for name in members)))
    return [images[at] for at in which.tolist()]


@dataclass(frozen=True)
class Example:
    round: Any  # the extension's Round: a context and its options, as tokens
    image: Image | None


def stack_options(
    rounds: list[Indices], width: int = 0
) -> tuple[Indices, NDArray[np.bool_] | None]:
    """[rounds, `width` or the most options], filled up with 0, and where any such filler is."""
    counts = np.array([len(one) for one in rounds])
    width = width or counts.max()
    if counts.min() == width:
        return np.stack(rounds), None
    absent = np.arange(width) >= counts[:, None]
    table = np.zeros(absent.shape, rounds[0].dtype)
    table[~absent] = np.concatenate(rounds)
    return table, absent


@dataclass(frozen=True)
class Piece:
    """Some of a round's options."""

    example: Example
    first: int
    end: int
