"""The VisDial challenge starter's H5: `image_id` [images] and `features` [images, regions, width].

Its extractor writes `image_ids`, and may add `boxes` but no image sizes. ViLBERT's H5 adds the
other columns of a bottom-up TSV, and pads the regions with zeros.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vlfast.console import say_once
from vlfast.data.features.base import FIELDS, Reader
from vlfast.data.files.limits import most_unpacked, require_size
from vlfast.errors import InputError
from vlfast.extras import needs_extra

LAYOUT = (
    "An H5 file of features has image_id or image_ids [images], features [images, regions, width] "
    "and optionally boxes [images, regions, 4]."
)
INDEX_BYTES = 32  # of memory for each image's id, at the least


class H5(Reader[int]):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with needs_extra("formats", f"Reading {path}"):
            import h5py
        try:
            file = h5py.File(path, "r")
        except OSError as error:
            raise InputError(f"Cannot read {path} as H5 ({error}). Fetch it again.") from None
        known = (n for n in ("image_id", "image_ids", *FIELDS) if n in file)
        columns = {name: file[name] for name in known if isinstance(file[name], h5py.Dataset)}
        shapes = {name: list(column.shape or ()) for name, column in columns.items()}
        ids = [columns.pop(name) for name in ("image_id", "image_ids") if name in columns]
        if (
            not ids
            or ids[0].ndim != 1
            or len(shapes.get("features", ())) != 3
            or any(shape[:1] != [len(ids[0])] for shape in shapes.values())
        ):
            raise InputError(f"{path} holds {shapes or 'none of the usual arrays'}. {LAYOUT}")
        self._ids, self._columns = ids[0], columns
        most, id_bytes = most_unpacked(path.stat().st_size), max(ids[0].dtype.itemsize, INDEX_BYTES)
        require_size(f"In {path}, the list of ids", ids[0].shape, id_bytes, most)
        for name, column in columns.items():
            require_size(f"In {path}, an image's {name}", column.shape[1:], column.dtype.itemsize)
        for column in ids[0], *columns.values():
            if column.compression:  # a chunk is unpacked whole
                what = f"In {path}, a chunk of {column.name[1:]}"
                require_size(what, column.chunks, column.dtype.itemsize, most)

    def scan(self) -> Iterator[tuple[int, int]]:
        ids = self._ids[:]
        # The starter's extractor leaves the type at h5py's default, float32.
        if ids.dtype.kind == "f" and ids.max(initial=0) >= 2 ** (np.finfo(ids.dtype).nmant + 1):
            raise InputError(
                f"{self.path} stores its image ids as {ids.dtype}, which has rounded the large "
                "ones. Store them as integers."
            )
        for row, name in enumerate(ids.tolist()):
            text = name.decode(errors="replace") if isinstance(name, bytes) else name
            try:
                yield self.image_id(text), row
            except InputError as error:
                raise InputError(f"{self.where(row)}: {error}") from None

    def record(self, place: int) -> dict[str, Any]:
        record = {name: column[place] for name, column in self._columns.items()}
        features = record["features"]
        count = len(features)
        if count and not features[-1].any():  # padding
            count = 1 + int(np.flatnonzero(features.any(1)).max(initial=0))
        if not features[:count].any():
            say_once(
                f"{self.where(place)} is all zeros, which the extractor leaves for an image that "
                "it failed on. That image gets one empty region."
            )
        return {n: v[:count] if np.ndim(v) else v for n, v in record.items()}

    def where(self, place: int) -> str:
        return f"{self.path}, row {place}"
