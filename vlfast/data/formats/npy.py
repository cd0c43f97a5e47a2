"""One NumPy file an image, whose name ends in its id.

MMF                   NAME.npy holds the features, and NAME_info.npy a pickled dict of the rest
vilbert-multi-task    NAME.npy holds one pickled dict
bottom-up-attention   NAME.npz holds named arrays
"""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from vlfast.data.files import parse_image_id, walk
from vlfast.data.formats.reader import FIELDS, Reader, load_record, regions_of
from vlfast.data.regions import Regions
from vlfast.errors import InputError

SUFFIXES = (".npy", ".npz")
INFO = "_info.npy"


class NumpyFiles(Reader[str]):
    """`path` is one such file, or a folder with them at any depth."""

    def scan(self) -> Iterator[tuple[int, str]]:
        for file in walk(self.path, SUFFIXES) if self.path.is_dir() else [str(self.path)]:
            with suppress(InputError):  # NAME_info.npy, or a file that is no image's
                yield parse_image_id(file.rpartition(os.sep)[2][:-4]), file

    def read(self, place: str) -> Regions:
        record: dict[str, Any] = {}
        for name in _files(place):
            try:
                with Path(name).open("rb") as file:
                    record |= _npz(file) if name.lower().endswith(".npz") else _npy(file)
            except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
                raise InputError(
                    f"{Path(name).name} is not a complete NumPy file ({error}). Fetch it again."
                ) from None
        return regions_of(record)

    def where(self, place: str) -> str:
        return place

    def stamp(self, places: Sequence[str]) -> Any:
        """A folder's own times miss a file that is written again in place."""
        statuses = (os.stat(name) for place in places for name in _files(place))  # noqa: PTH116
        stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
        return os.fsencode(self.path.resolve()), np.array(stamps, np.int64)


def _files(place: str) -> list[str]:
    info = place[:-4] + INFO
    return [info, place] if os.path.exists(info) else [place]  # noqa: PTH110


def _npy(file: IO[bytes]) -> dict[str, Any]:
    formats = np.lib.format
    first = formats.read_magic(file) == (1, 0)
    *_, dtype = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(file)
    if dtype.hasobject:
        return load_record(file.read())
    file.seek(0)
    return {"features": formats.read_array(file)}


def _npz(file: IO[bytes]) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(file) as arrays:
        return {name: arrays[name] for name in arrays if name in FIELDS}
