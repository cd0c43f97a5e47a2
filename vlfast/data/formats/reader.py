"""What every reader does, and the fields that the formats share under several names."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pybase64

from vlfast.data.pickles import load_plain
from vlfast.data.regions import Regions
from vlfast.errors import InputError

Place = TypeVar("Place")  # of one image, within what a reader reads

NAMES = {
    "features": ("features", "x", "feat"),
    "boxes": ("boxes", "bbox"),
    "width": ("image_w", "image_width", "img_w"),
    "height": ("image_h", "image_height", "img_h"),
    "count": ("num_boxes", "num_bbox"),
    "classes": ("cls_prob",),
}
FIELDS = {name: field for field, names in NAMES.items() for name in names}
ENCODED = (str, bytes, memoryview)  # base64 of float32
OBJECT_CLASSES = 1600  # Visual Genome's, without the background


class Reader(ABC, Generic[Place]):
    """One file or folder of features."""

    visual_genome = False  # whether the format implies that detector; known after `scan`

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def scan(self) -> Iterator[tuple[int, Place]]:
        """Every image's id and place, without reading its arrays."""

    @abstractmethod
    def read(self, place: Place) -> Regions:
        """From any thread. Errors describe the record without naming it; `where` does that."""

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


def regions_of(record: Mapping[str, Any]) -> Regions:
    """A record maps some of `FIELDS` to numbers, arrays or base64."""
    given = {FIELDS[n]: value for n, value in record.items() if n in FIELDS and value is not None}
    if "features" not in given:
        raise InputError(f"It has no features. Store them as {' or '.join(NAMES['features'])}.")
    features, boxes, classes = (_array(given, name) for name in ("features", "boxes", "classes"))
    shape, rows = getattr(features, "shape", ()), getattr(boxes, "shape", ())[:1]
    if rows and shape[1:] == rows != shape[:1]:
        features = features.T  # OpenVQA's are [width, regions]
    if getattr(classes, "shape", ())[1:] == (OBJECT_CLASSES,):  # MMF drops the background, class 0
        classes = np.column_stack([np.maximum(1 - classes.sum(1), 0), classes])
    width, height = (_whole(n, given[n]) if n in given else None for n in ("width", "height"))
    return Regions(features, boxes, width, height, classes)


def _array(given: Mapping[str, Any], name: str) -> Any:
    value = given.get(name)
    if not isinstance(value, ENCODED):
        return value  # MMF's count leaves out weak regions, but its models read every row
    rows = _whole("box count", given.get("count"))
    if rows < 1:
        raise InputError(f"It has {rows} boxes. Every image needs at least one.")
    if value[:2] in (b"b'", "b'"):  # Python 3's csv module writes the repr of bytes
        value = value[2:-1]
    try:
        return np.frombuffer(pybase64.b64decode(value, validate=True), "<f4").reshape(rows, -1)
    except ValueError:
        raise InputError(
            f"Its {name} are not base64 of {rows} rows of float32. The file may be cut short or "
            "damaged; fetch it again."
        ) from None


def _whole(name: str, value: Any) -> int:
    text = bytes(value).decode(errors="replace") if isinstance(value, bytes | memoryview) else value
    digits = str(text).strip().removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 9:
        raise InputError(
            f"Its {name} is {str(text)[:20]!r}, not a whole number. Check the order of its fields."
        )
    return int(digits)
