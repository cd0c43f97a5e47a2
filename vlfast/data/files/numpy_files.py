"""NumPy's files, read only as far as their headers are plausible."""

import os
import zipfile
import zlib
from collections.abc import Container
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from vlfast.data.files.limits import most_unpacked, require_size

# What a damaged file raises. Python's parser, which reads the header, adds the last three.
DAMAGE = (
    ValueError,
    EOFError,
    NotImplementedError,
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    RecursionError,
    MemoryError,
)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    formats = np.lib.format
    first = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def read_npy(file: IO[bytes], name: str, most: int) -> NDArray[Any]:
    """An array of at most `most` bytes, without pickles."""
    file.seek(0)
    shape, dtype = read_header(file)
    require_size(name, shape, dtype.itemsize, most)
    file.seek(0)
    return np.lib.format.read_array(file)


def read_npz(
    file: IO[bytes], where: str, wanted: Container[str] | None = None, most: int | None = None
) -> dict[str, NDArray[Any]]:
    """The `wanted` arrays, by default all. Together they may take `most` bytes."""
    left = most or most_unpacked(file.seek(0, os.SEEK_END))
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            if wanted is None or name in wanted:
                with archive.open(member) as packed:
                    arrays[name] = read_npy(packed, f"In {where}, {name}", left)
                left -= arrays[name].nbytes
    return arrays
