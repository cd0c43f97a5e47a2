"""Bottom-up-attention features: one image a line, its arrays in base64 of float32.

 6 or 7 columns: id, width, height, box count, boxes, features[, class probabilities]
10 columns:      id, height, width, four of labels, box count, boxes, features (LXMERT's)
13 columns:      those ten, class probabilities, and two more (VOLTA's)

A header, if there is one, gives the order of the columns after the id.
"""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from vlfast.data.features.base import BOTTOM_UP, FIELDS, LXMERT, Reader
from vlfast.data.features.encoded import CUT_SHORT
from vlfast.errors import InputError

HEAD = 4096  # bytes that hold a line's first four fields
LAYOUT = (
    "A TSV of features is UTF-8, with the tab-separated columns image_id, image_w, image_h, "
    "num_boxes, boxes, features and optionally cls_prob, or with LXMERT's ten or VOLTA's 13."
)
VOLTA = (*LXMERT, "cls_prob", "attrs", "classes")
COLUMNS = {6: BOTTOM_UP[:6], 7: BOTTOM_UP, 10: LXMERT, 13: VOLTA}


class Line(NamedTuple):
    number: int
    start: int
    size: int
    header: tuple[str, ...]  # the last one above it, if any


class BottomUpTsv(Reader[Line]):
    def scan(self) -> Iterator[tuple[int, Line]]:
        """Lines with one box count have one length, so most need not be read through."""
        tails: dict[bytes | int, int] = {}  # bytes from the fourth field to the line's end
        header: tuple[str, ...] = ()
        with self.path.open("rb") as file:
            start = number = 0
            while head := file.readline(HEAD):
                number += 1
                fields = head.split(b"\t", 4)
                size = len(head)
                blank = not head.removeprefix(codecs.BOM_UTF8).strip()
                if not blank and len(fields) < 4:
                    raise InputError(f"{self.path}, line {number} has too few columns. {LAYOUT}")
                if size == HEAD and not head.endswith(b"\n") and not blank:
                    # LXMERT's fourth field is not the count, but only that decides its length.
                    kind = fields[3] if fields[3].isdigit() else len(fields[3])
                    lead = sum(map(len, fields[:3])) + 3
                    size = lead + tails.get(kind, 0)
                    file.seek(start + size - 1)
                    if file.read(1) != b"\n":
                        file.seek(start)
                        size = len(file.readline())
                        tails[kind] = size - lead
                line = Line(number, start, size, header)
                start += size
                if blank:
                    continue
                try:
                    if _text(fields[0]).lower() in (BOTTOM_UP[0], LXMERT[0]):
                        header = _header(head)
                    else:
                        yield self.image_id(_text(fields[0])), line
                except InputError as error:
                    raise InputError(f"{self.where(line)}: {error} {LAYOUT}") from None

    def record(self, place: Line) -> dict[str, memoryview]:
        with self.path.open("rb") as file:
            file.seek(place.start)
            fields = _fields(file.read(place.size))
        names = place.header or COLUMNS.get(len(fields), ())
        if len(names) != len(fields):
            raise InputError(
                f"It has {len(fields)} columns. {LAYOUT} For other columns, add a header that "
                f"names them all. Or else the line is cut short. {CUT_SHORT}"
            )
        return dict(zip(names, fields, strict=True))

    def where(self, place: Line) -> str:
        return f"{self.path}, line {place.number}"


def _text(field: bytes) -> str:
    return field.decode("utf-8-sig", "replace").strip('" ')


def _header(line: bytes) -> tuple[str, ...]:
    names = tuple(_text(name).lower() for name in line.rstrip().split(b"\t"))
    known = {FIELDS.get(name) for name in names}
    if missing := [name for name in BOTTOM_UP[1:6] if FIELDS[name] not in known]:
        raise InputError(f"The header has no column {' or '.join(missing)}.")
    return names


def _fields(line: bytes) -> list[memoryview]:
    """Without copying them. bytes.split would also compare one byte at a time; find uses memchr."""
    view, fields, start = memoryview(line), [], 0
    while start < len(line):
        tab = line.find(b"\t", start)
        end = after = tab if tab >= 0 else len(line)
        while start < end and line[start] in b'" ':
            start += 1
        while start < end and line[end - 1] in b'" \r\n':
            end -= 1
        fields.append(view[start:end])
        start = after + 1
    while fields and not fields[-1]:
        fields.pop()
    return fields
