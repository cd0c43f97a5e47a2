"""A sample's bytes in a shard. They do not depend on its place, so any process can make them."""

import functools
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.data import tar

Layout = tuple[tuple[str, str, tuple[int, ...]], ...]  # each array's name, type and row shape


class Sample(NamedTuple):
    key: str
    layout: Layout
    content: bytes
    spans: list[tuple[str, int, int]]  # each member's name, first byte within `content`, and rows


def encode(key: str, record: Any, arrays: Mapping[str, NDArray[Any]]) -> Sample:
    """Stores `record` as KEY.json, and each array as KEY.NAME.npy."""
    text = msgspec.json.encode(record)
    parts: list[bytes] = [tar.header(f"{key}.json", len(text)), text, tar.padding(len(text))]
    spans, end, layout = [("json", tar.BLOCK, len(text))], sum(map(len, parts)), []
    for name, values in arrays.items():
        dtype, shape = values.dtype.str, values.shape
        header = npy_header(dtype, shape)
        size = len(header) + values.nbytes
        padding = tar.padding(size)
        parts += tar.header(f"{key}.{name}.npy", size), header, values.tobytes(), padding
        spans.append((name, end + tar.BLOCK + len(header), shape[0]))
        end += tar.BLOCK + size + len(padding)
        layout.append((name, dtype, shape[1:]))
    return Sample(key, _shared(tuple(layout)), b"".join(parts), spans)


@functools.lru_cache(maxsize=8192)
def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


@functools.lru_cache(maxsize=16)
def _shared(layout: Layout) -> Layout:
    """One object for equal layouts, which a pickle of many samples then holds once."""
    return layout
