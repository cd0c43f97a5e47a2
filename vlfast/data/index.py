"""Maps an index into memory, so that a node's processes share one copy and load what they use."""

import json
import mmap
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray


def map_index(file: FileIO) -> dict[str, NDArray[Any]]:
    """The arrays of a safetensors file, whose own library would copy them.

    They keep the file open, with any lock on it. Writing to them never changes it.
    """
    content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    arrays = {}
    for name, entry in json.loads(content[8:start].tobytes()).items():
        kind, (first, end) = entry["dtype"], entry["data_offsets"]
        dtype = "?" if kind == "BOOL" else f"<{kind[0].lower()}{int(kind[1:]) // 8}"
        arrays[name] = content[start:][first:end].view(dtype).reshape(entry["shape"])
    return arrays
