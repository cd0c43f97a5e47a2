"""Reads any member of any sample with one system call, from any thread."""

import functools
import hashlib
import os
import weakref
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from vlfast.data.files import listing
from vlfast.data.manifest import INDEX, MANIFEST, SHARD_AGAIN, Manifest, Shard, shard_name
from vlfast.errors import InputError

OPEN_FILES = 192  # per split; VisDial train with features has about 150 shards


class _ShardFile:
    """Closes with its last reference, so eviction never closes it under a reading thread."""

    def __init__(self, folder: Path, shards: tuple[Shard, ...], shard: int) -> None:
        self.path = folder / shard_name(shard)
        _check_size(self.path, shards[shard])
        self.descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class Split:
    def __init__(self, data_dir: Path | str, name: str) -> None:
        self.folder = Path(data_dir) / name
        if not self.exists(data_dir, name):
            raise InputError(_no_split(Path(data_dir), name))
        self.manifest = Manifest.read(self.folder)
        shards = self.manifest.shards
        for number, shard in enumerate(shards):
            _check_size(self.folder / shard_name(number), shard)
        self.sample_shards: NDArray[np.int32] = np.repeat(
            np.arange(len(shards), dtype=np.int32), [shard.samples for shard in shards]
        )

        self.items: dict[str, dict[str, NDArray[Any]]] = {name: {} for name in self.manifest.items}
        self._spans: dict[str, NDArray[np.int64]] = {}  # [samples, 2]: first byte, rows
        for key, values in self._read_index().items():
            match key.split("/"):
                case "spans", member:
                    self._spans[member] = values
                case "items", table, column:
                    self.items[table][column] = values
        self._layouts = {
            name: (np.dtype(member.dtype), member.row_shape)
            for name, member in self.manifest.members.items()
        } | {"json": (np.dtype(np.uint8), ())}
        self._open = functools.lru_cache(OPEN_FILES)(
            functools.partial(_ShardFile, self.folder.absolute(), shards)
        )

    @staticmethod
    def exists(data_dir: Path | str, name: str) -> bool:
        return (Path(data_dir) / name / MANIFEST).is_file()

    def read(
        self, sample: int, member: str, start: int = 0, count: int | None = None
    ) -> NDArray[Any]:
        """A fresh, writable array of `count` rows from `start`, by default all.

        `member` has no extension: "features".
        """
        dtype, row_shape = self._layouts[member]
        offset, rows = self._spans[member][sample].tolist()
        count = rows - start if count is None else count
        if not 0 <= start <= start + count <= rows:
            raise IndexError(f"{count} rows from {start} of {member}, which has {rows}")
        values = np.empty((count, *row_shape), dtype)
        offset += int(start) * values.strides[0]
        file = self._open(self.sample_shards.item(sample))
        if os.preadv(file.descriptor, [values.data], offset) != values.nbytes:
            raise InputError(f"{file.path} ends within sample {sample}. {SHARD_AGAIN}")
        return values

    def rows(self, member: str) -> NDArray[np.int64]:
        """How many rows of `member` each sample has."""
        return self._spans[member][:, 1]

    def read_json(self, sample: int) -> Any:
        return msgspec.json.decode(self.read(sample, "json").data)

    def _read_index(self) -> dict[str, NDArray[Any]]:
        path = self.folder / INDEX
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != self.manifest.index_sha256:
            raise InputError(f"{path} is missing or damaged. {SHARD_AGAIN}")
        return safetensors.numpy.load(content)


def _check_size(path: Path, shard: Shard) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing. {SHARD_AGAIN}")
    if (size := path.stat().st_size) != shard.size:
        raise InputError(
            f"{path} has {size:,} bytes, but its manifest says {shard.size:,}. {SHARD_AGAIN}"
        )


def _no_split(data_dir: Path, name: str) -> str:
    if (data_dir / MANIFEST).is_file():
        return f"{data_dir} is a single split. Name the folder above it, which holds the splits."
    present = sorted(path.parent.name for path in data_dir.glob(f"[!.]*/{MANIFEST}"))
    if present:
        state = f"has no split {name!r}, only {listing(present)}"
    else:
        state = "has no splits" if data_dir.is_dir() else "is not a folder"
    return (
        f"{data_dir} {state}. Make it with "
        f"`python -m vlfast.shard ... --split {name} --out {data_dir}`."
    )
