"""The images that two splits share, whose scores flatter a model that trained on one of them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from vlfast.console import say
from vlfast.data.files.documents import NAMED_IMAGES, listing
from vlfast.data.reader import Split
from vlfast.errors import InputError

# VCR numbers each split's images from 0, so its tables have a hash of each one's name instead.
COLUMNS = "image_id", "image_key"


def report_shared_images(train: Split, val: Split) -> None:
    """Only VisDial's splits of format 1 list their images."""
    tables = [next(iter(split.items.values()), {}) for split in (train, val)]
    for column in (name for name in COLUMNS if all(name in table for table in tables)):
        images = np.unique(tables[1][column])
        if len(shared := images[np.isin(images, tables[0][column])]):
            numbered = column == "image_id" and shared.max() < NAMED_IMAGES
            which = f": {listing(shared.tolist(), 5)}" if numbered else ""
            say(
                f"{len(shared):,} of the {len(images):,} images in {val.folder} are also in "
                f"{train.folder}{which}. Scores on them overstate how well a model generalises."
            )


def report_new_split(data: Path, name: str) -> None:
    """Compares it with the folder's train split or, if it is that, with val."""
    with suppress(InputError):  # the other is absent or damaged, which is no fault of this one
        report_shared_images(Split(data, "train"), Split(data, "val" if name == "train" else name))
