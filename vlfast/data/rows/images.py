"""Which image of the feature files a row means."""

import re

from vlfast.data.files.documents import NAMED_IMAGES, any_image_id
from vlfast.data.rows.row import Row
from vlfast.errors import InputError

NUMBER_AND_SUFFIX = re.compile(r"[0-9]+(\.\w+)?\Z")


def image_name(row: Row) -> str:
    if not isinstance(row.image, str):
        problem = "It has no image" if row.image is None else "Its image is not text"
        raise InputError(
            f"{row.where}: {problem}. Give each row an id in --features or a path under --images, "
            "and name that column with --columns image=THEIRS."
        )
    return row.image


class FeatureIds:
    """Gives each row's image id. In feature files, that is any number that ends its name."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # of those that are more than a number

    def __call__(self, row: Row) -> int:
        image_id = any_image_id(name := image_name(row))
        if image_id < NAMED_IMAGES and (start := NUMBER_AND_SUFFIX.sub("", name)):
            first = self._names.setdefault(image_id, name)
            if NUMBER_AND_SUFFIX.sub("", first) != start:
                raise InputError(
                    f"{row.where}: The images {first} and {name} both have the id {image_id} in "
                    "feature files. Give each image a number of its own, and one name."
                )
        return image_id
