"""One NumPy file an image, whose name ends in its id.

MMF                   NAME.npy holds the features, and NAME_info.npy a pickled dict of the rest
vilbert-multi-task    NAME.npy holds one pickled dict
bottom-up-attention   NAME.npz holds named arrays, and so does UNITER's
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from vlfast.data.features.base import FIELDS, Reader, load_record
from vlfast.data.files.documents import walk
from vlfast.data.files.limits import ALLOWANCE
from vlfast.data.files.numpy_files import DAMAGE, read_header, read_npy, read_npz
from vlfast.errors import InputError

SUFFIXES = (".npy", ".npz")
INFO = "_info.npy"


class NumpyFiles(Reader[str]):
    """`path` is one such file, or a folder with them at any depth."""

    def scan(self) -> Iterator[tuple[int, str]]:
        for file in walk(self.path, SUFFIXES) if self.path.is_dir() else [str(self.path)]:
            if not file.endswith(INFO):
                with suppress(InputError):  # a file that is no image's
                    yield self.image_id(file.rpartition(os.sep)[2][:-4]), file

    def record(self, place: str) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for name in _files(place):
            zipped = name.lower().endswith(".npz")
            try:
                with Path(name).open("rb") as file:
                    record |= read_npz(file, "it", FIELDS, ALLOWANCE) if zipped else _npy(file)
            except InputError:
                raise
            except DAMAGE as error:
                raise InputError(
                    f"{Path(name).name} is not a complete NumPy file ({error}). Fetch it again."
                ) from None
        return record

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
    if read_header(file)[1].hasobject:
        return load_record(file.read())
    return {"features": read_npy(file, "The array", ALLOWANCE)}
