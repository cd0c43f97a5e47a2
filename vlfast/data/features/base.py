"""What every reader does, and the fields that the formats share under several names."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from vlfast.data.features.encoded import ENCODED, decode, require_float32
from vlfast.data.features.regions import Regions
from vlfast.data.files.documents import parse_image_id
from vlfast.data.files.pickles import load_plain
from vlfast.data.sources import VISUAL_GENOME_CLASSES, VISUAL_GENOME_WIDTH
from vlfast.errors import InputError

Place = TypeVar("Place")  # of one image, within what a reader reads

NAMES = {
    "features": ("features", "x", "feat"),
    "boxes": ("boxes", "bbox"),
    "width": ("image_w", "image_width", "img_w"),
    "height": ("image_h", "image_height", "img_h"),
    "count": ("num_boxes", "num_bbox"),
    "classes": ("cls_prob", "soft_labels"),
    "fractions": ("norm_bb",),  # UNITER's boxes: corners, width and height, over the image's size
}
FIELDS = {name: field for field, names in NAMES.items() for name in names}
BOTTOM_UP = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features", "cls_prob")
LABELS = ("objects_id", "objects_conf", "attrs_id", "attrs_conf")
LXMERT = ("img_id", "img_h", "img_w", *LABELS, "num_boxes", "boxes", "features")


class Reader(ABC, Generic[Place]):
    """One file or folder of features."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.image_id: Callable[[Any], int] = parse_image_id  # of the name that an image has here

    @abstractmethod
    def scan(self) -> Iterator[tuple[int, Place]]:
        """Every image's id and place, without reading its arrays."""

    @abstractmethod
    def record(self, place: Place) -> Mapping[str, Any]:
        """From any thread. Errors describe the record without naming it; `where` does that."""

    def read(self, place: Place) -> Regions:
        return regions_of(self.record(place))

    @abstractmethod
    def where(self, place: Place) -> str: ...

    def stamp(self, places: Sequence[Place]) -> Any:
        """What a conversion's journal notes, to tell whether these images have changed."""
        return self.path


def load_record(pickled: bytes) -> dict[str, Any]:
    remedy = "Fetch it again, or save a dict of numbers, text and NumPy arrays."
    try:
        record = load_plain(pickled)
    except pickle.UnpicklingError as error:
        raise InputError(f"It is not a pickle of plain data: {error}. {remedy}") from None
    if not isinstance(record, dict):
        raise InputError(f"It holds a {type(record).__name__}, not a dict. {remedy}")
    return record


def examine(record: Mapping[str, Any]) -> bool:
    """Checks what a file's records have in common. Returns whether only bottom-up writes such."""
    if not any(isinstance(record.get(name), ENCODED) for name in NAMES["features"]):
        return False
    features = np.ascontiguousarray(regions_of(record).features)
    require_float32(features)
    own_fields = any(record.keys() <= set(names) for names in (BOTTOM_UP, LXMERT))
    return own_fields and features.shape[1] == VISUAL_GENOME_WIDTH


def regions_of(record: Mapping[str, Any]) -> Regions:
    """A record maps some of `FIELDS` to numbers, arrays or base64."""
    given = {FIELDS[n]: value for n, value in record.items() if n in FIELDS and value is not None}
    if "features" not in given:
        raise InputError(f"It has no features. Store them as {' or '.join(NAMES['features'])}.")
    features, boxes, classes = (_array(given, name) for name in ("features", "boxes", "classes"))
    shape, rows = getattr(features, "shape", ()), getattr(boxes, "shape", ())[:1]
    if rows and shape[1:] == rows != shape[:1]:
        features = features.T  # OpenVQA's are [width, regions]
    if getattr(classes, "shape", ())[1:] == (VISUAL_GENOME_CLASSES,):  # MMF drops the background
        classes = np.column_stack([np.maximum(1 - classes.sum(1), 0), classes])
    width, height = (_whole(n, given[n]) if n in given else None for n in ("width", "height"))
    if boxes is None and np.ndim(fractions := _array(given, "fractions")) == 2:
        boxes, width, height = np.asarray(fractions)[:, :4], 1, 1
    return Regions(features, boxes, width, height, classes)


def _array(given: Mapping[str, Any], name: str) -> Any:
    value = given.get(name)
    if not isinstance(value, ENCODED):
        return value  # MMF's count leaves out weak regions, but its models read every row
    return decode(name, value, _whole("box count", given.get("count")))


def _whole(name: str, value: Any) -> int:
    text = bytes(value).decode(errors="replace") if isinstance(value, bytes | memoryview) else value
    digits = str(text).strip().removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 9:
        raise InputError(
            f"Its {name} is {str(text)[:20]!r}, not a whole number. Check the order of its fields."
        )
    return int(digits)
