"""A split's index: where each member lies, the item tables, and the pages' checksums."""

import json
import math
import mmap
from collections.abc import Iterator
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.data.manifest import MANIFEST, SHARD_AGAIN, Manifest, Member, shard_name
from vlfast.errors import InputError

CHECKSUMS = "checksums"  # of each page of each shard in turn


def map_index(file: FileIO) -> dict[str, NDArray[Any]]:
    """The arrays of a safetensors file, whose own library would copy them.

    They are mapped, so a node's processes share one copy and load what they use. They keep the
    file open, with any lock on it. Writing to them never changes it.
    """
    arrays = {}
    try:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        for name, entry in json.loads(content[8:start].tobytes()).items():
            kind, (first, end) = entry["dtype"], entry["data_offsets"]
            dtype = "?" if kind == "BOOL" else f"<{kind[0].lower()}{int(kind[1:]) // 8}"
            arrays[name] = content[start:][first:end].view(dtype).reshape(entry["shape"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{file.name} is not a split's index ({error}). {SHARD_AGAIN}") from None
    return arrays


def index_problems(index: dict[str, NDArray[Any]], manifest: Manifest) -> Iterator[str]:
    """Where the two disagree, as what the index does."""
    yield from _span_problems(index, manifest)
    yield from _table_problems(index, manifest)


def _span_problems(index: dict[str, NDArray[Any]], manifest: Manifest) -> Iterator[str]:
    counts = [shard.samples for shard in manifest.shards]
    for name, member in (manifest.members | {"json": Member("u1", ())}).items():
        spans = index.get(f"spans/{name}", np.empty((0, 2)))
        if spans.shape != (manifest.samples, 2):
            yield f"does not have one span of {name} a sample"
            continue
        try:
            row_bytes = np.dtype(member.dtype).itemsize * math.prod(member.row_shape)
        except (TypeError, ValueError, SyntaxError):
            yield f"has spans of {name}, whose type in {MANIFEST}, {member.dtype!r}, is unknown"
            continue
        sizes = np.repeat([float(shard.size) for shard in manifest.shards], counts)
        starts, rows = spans.T.astype(np.float64)  # exact to 8 PB, and never wraps around
        outside = (starts < 0) | (rows < 0) | (starts + rows * row_bytes > sizes) | (row_bytes < 0)
        if outside.any():
            sample = outside.argmax()
            shard = int(np.searchsorted(np.cumsum(counts), sample, "right"))
            yield f"puts {name} of sample {sample} outside {shard_name(shard)}"


def _table_problems(index: dict[str, NDArray[Any]], manifest: Manifest) -> Iterator[str]:
    for table, count in manifest.items.items():
        samples = index.get(f"items/{table}/sample")
        columns = [values for key, values in index.items() if key.startswith(f"items/{table}/")]
        if samples is None or any(column.shape[:1] != (count,) for column in columns):
            yield f"does not have the {count:,} rows of the table {table}"
        elif ((samples < 0) | (samples >= manifest.samples)).any():
            yield f"has rows in the table {table} that name no sample"
