"""Bottom-up-attention features: one image a line, its arrays in base64 of float32.

 6 or 7 columns: id, width, height, box count, boxes, features[, class probabilities]
10 columns:      id, height, width, four of labels, box count, boxes, features (LXMERT's)
"""

import binascii
import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pybase64
from numpy.typing import NDArray

from vlfast.data.files import parse_image_id
from vlfast.data.regions import Regions
from vlfast.errors import InputError

HEAD = 4096  # bytes that hold a line's first four fields
LAYOUT = (
    "A feature file is an uncompressed UTF-8 TSV with the columns image_id, image_w, image_h, "
    "num_boxes, boxes, features and optionally cls_prob, or with LXMERT's ten."
)


class Line(NamedTuple):
    path: Path
    number: int
    start: int
    size: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)


class BottomUpTsv:
    """Finds every image's line at once, and decodes a line when asked, from any thread."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._lines: dict[int, Line] = {}
        self._repeats: dict[int, list[Line]] = {}
        for path in paths:
            if not path.is_file():
                raise InputError(f"{path} is not a file. {LAYOUT}")
            for image_id, line in _scan(path):
                if self._lines.setdefault(image_id, line) is not line:
                    self._repeats.setdefault(image_id, []).append(line)

    def __len__(self) -> int:
        return len(self._lines)

    def __contains__(self, image_id: int) -> bool:
        return image_id in self._lines

    def where(self, image_id: int) -> str:
        return f"{self._lines[image_id]} (image {image_id})"

    def check_repeats(self, image_id: int) -> None:
        """Overlapping files may repeat an image, as long as they agree on it."""
        first = self._lines[image_id]
        for other in self._repeats.get(image_id, ()):
            if _fields(other.read())[1:] != _fields(first.read())[1:]:
                raise InputError(
                    f"Image {image_id} has different features in {first} and in {other}. "
                    "Remove one of them."
                )

    def read(self, image_id: int) -> Regions:
        """Errors describe the line without naming it; `where` does that."""
        fields = _fields(self._lines[image_id].read())
        if len(fields) in (6, 7):
            _, width, height, count, boxes, features, *classes = fields
        elif len(fields) == 10:
            _, height, width, _, _, _, _, count, boxes, features = fields
            classes = []
        else:
            raise InputError(f"It has {len(fields)} columns, so it may be cut short. {LAYOUT}")
        rows = _whole_number("box count", count)
        if rows < 1:
            raise InputError(f"It has {rows} boxes. Every image needs at least one.")
        return Regions(
            _decode("features", features, rows),
            _decode("boxes", boxes, rows),
            _whole_number("width", width),
            _whole_number("height", height),
            _decode("class probabilities", classes[0], rows) if classes else None,
        )


def _scan(path: Path) -> Iterator[tuple[int, Line]]:
    """Lines with the same box count have the same length, so most need not be read through."""
    tails: dict[bytes | int, int] = {}  # bytes from the fourth field to the line's end
    with path.open("rb") as file:
        start = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        number = 0
        while True:
            file.seek(start)
            head = file.readline(HEAD)
            if not head:
                return
            number += 1
            fields = head.split(b"\t", 4)
            size = len(head)
            if head.strip() and len(fields) < 4:
                raise InputError(f"{path}, line {number} has too few columns. {LAYOUT}")
            if size == HEAD and not head.endswith(b"\n"):
                # LXMERT's fourth field is not the count, but its length depends on nothing else.
                kind = fields[3] if fields[3].isdigit() else len(fields[3])
                lead = sum(map(len, fields[:3])) + 3
                size = lead + tails.get(kind, 0)
                file.seek(start + size - 1)
                if file.read(1) != b"\n":
                    file.seek(start)
                    size = len(file.readline())
                    tails[kind] = size - lead
            line = Line(path, number, start, size)
            start += size
            name = fields[0].strip(b'"').decode(errors="replace")
            if head.strip() and name not in ("image_id", "img_id"):
                try:
                    yield parse_image_id(name), line
                except InputError as error:
                    raise InputError(f"{line}: {error} {LAYOUT}") from None


def _fields(line: bytes) -> list[bytes]:
    # bytes.split compares one byte at a time; find uses memchr.
    fields, start = [], 0
    while (end := line.find(b"\t", start)) >= 0:
        fields.append(line[start:end].strip(b'" '))
        start = end + 1
    fields.append(line[start:].strip(b'" \r\n'))
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _whole_number(name: str, field: bytes) -> int:
    digits = field.removesuffix(b".0")
    if not digits.isdigit() or len(digits) > 9:
        shown = field[:20].decode(errors="replace")
        raise InputError(f"Its {name} is {shown!r}, not a whole number. {LAYOUT}")
    return int(digits)


def _decode(name: str, field: bytes, rows: int) -> NDArray[np.float32]:
    if field.startswith(b"b'"):  # Python 3's csv module writes the repr of bytes
        field = field[2:].removesuffix(b"'")
    try:
        return np.frombuffer(pybase64.b64decode(field, validate=True), "<f4").reshape(rows, -1)
    except (binascii.Error, ValueError):
        raise InputError(
            f"Its {name} are not base64 of {rows} rows of float32. The file may be cut short or "
            "damaged; fetch it again."
        ) from None
