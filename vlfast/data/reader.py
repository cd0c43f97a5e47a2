"""Reads and checks any member of any sample with one system call, from any thread."""

import itertools
import math
import mmap
from collections.abc import Generator, Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.console import progress
from vlfast.data.files.documents import file_sha256, listing
from vlfast.data.index import index_problems, map_index
from vlfast.data.manifest import DELETE_FIRST, INDEX, MANIFEST, SHARD_AGAIN, Manifest, shard_name
from vlfast.data.order import Order, Stage
from vlfast.data.remote.address import Address, Location, locate
from vlfast.data.remote.download import fetch_json
from vlfast.data.remote.streaming import RemoteFiles
from vlfast.data.shard_files import ShardFiles, require_size
from vlfast.errors import InputError

T = TypeVar("T")

SWEEP_SAMPLES = 128


class Split:
    """A remote split is slow to read at random: see `hold`, `scan` and `ahead`."""

    def __init__(self, data_dir: Location | str, name: str) -> None:
        data_dir = locate(data_dir) if isinstance(data_dir, str) else data_dir
        self.folder: Location = data_dir / name
        self._remote: RemoteFiles | None = None
        if isinstance(self.folder, Address):
            if (content := fetch_json(self.folder / MANIFEST)) is None:
                raise InputError(
                    f"{data_dir} has no split {name!r}: there is no {self.folder / MANIFEST}. "
                    "Name the folder that holds the splits, and one of those."
                )
            self.manifest = Manifest.parse(content, str(self.folder / MANIFEST))
            self._remote = RemoteFiles(self.folder, self.manifest)
            index = self._remote.index()
        else:
            assert isinstance(data_dir, Path)
            if not self.exists(data_dir, name):
                raise InputError(_no_split(data_dir, name))
            self.manifest = Manifest.read(self.folder)
            index = _checked_index(self.folder, self.manifest)
        with index:
            arrays = map_index(index)
        # Format 1's manifest has no checksum of its own, and none may overstate the samples.
        counted = len(arrays.get("spans/json", ())) == self.manifest.samples
        if self.manifest.format_version == 1 or not counted:
            for problem in index_problems(arrays, self.manifest):
                raise InputError(
                    f"{self.folder / MANIFEST} is damaged: the index {problem}. {DELETE_FIRST}"
                )
        self._files = ShardFiles(self.folder, self.manifest, arrays, self._remote)
        self.sample_shards = self._files.sample_shards

        self.items: dict[str, dict[str, NDArray[Any]]] = {name: {} for name in self.manifest.items}
        self._spans: dict[str, NDArray[np.int64]] = {}  # [samples, 2]: first byte, rows
        for key, values in arrays.items():
            match key.split("/"):
                case "spans", member:
                    self._spans[member] = values
                case "items", table, column:
                    self.items[table][column] = values
        self._layouts = {
            name: (np.dtype(member.dtype), member.row_shape)
            for name, member in self.manifest.members.items()
        } | {"json": (np.dtype(np.uint8), ())}
        self._held: dict[str, tuple[NDArray[Any], NDArray[np.int64]]] = {}  # rows, samples' ends

    @staticmethod
    def exists(data_dir: Location | str, name: str) -> bool:
        """Raises if a server gives no clear answer."""
        path = (locate(data_dir) if isinstance(data_dir, str) else data_dir) / name / MANIFEST
        return path.is_file() if isinstance(path, Path) else fetch_json(path) is not None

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
        if member in self._held:
            held, ends = self._held[member]
            return held[ends[sample] - rows + start :][:count].copy()
        values = np.empty((count, *row_shape), dtype)
        self._files.read(sample, offset + int(start) * values.strides[0], values)
        return values

    def gather(
        self, member: str, samples: Indices, starts: Indices, counts: Indices, out: NDArray[Any]
    ) -> None:
        """Many `read`s at once, back to back into the contiguous `out`, and then zeros.

        It takes the GIL once, and reads from the shards even what is held.
        """
        offsets, rows = self._spans[member][samples].T
        if (starts < 0).any() or (starts + counts > rows).any():
            raise IndexError(f"rows beyond a sample's {member}")
        if (out.dtype, out.shape[1:]) != self._layouts[member]:
            raise ValueError(f"{member} does not fit {out.dtype} {out.shape}")
        out[counts.sum() :] = 0
        row_bytes = out.itemsize * math.prod(out.shape[1:])
        starts, counts = (np.multiply(n, row_bytes, dtype=np.int64) for n in (starts, counts))
        self._files.gather(samples, offsets + starts, counts, out)

    def read_each(
        self,
        samples: Indices,
        member: str,
        starts: Indices | int = 0,
        counts: Indices | None = None,
    ) -> list[NDArray[Any]]:
        """What `read` gives for each sample, for a batch.

        Each `read` hands the GIL to another thread, which makes several threads slower than one.
        """
        starts = np.broadcast_to(starts, len(samples))
        counts = self.rows(member)[samples] - starts if counts is None else counts
        if member in self._held:
            spans = zip(samples.tolist(), starts.tolist(), counts.tolist(), strict=True)
            return [self.read(sample, member, start, count) for sample, start, count in spans]
        dtype, row_shape = self._layouts[member]
        bounds = [0, *counts.cumsum().tolist()]
        rows = np.empty((bounds[-1], *row_shape), dtype)
        self.gather(member, samples, starts, counts, rows)
        return [rows[first:end] for first, end in itertools.pairwise(bounds)]

    def rows(self, member: str) -> NDArray[np.int64]:
        """How many rows of `member` each sample has."""
        return self._spans[member][:, 1]

    def read_json(self, sample: int) -> Any:
        return msgspec.json.decode(self.read(sample, "json").data)

    def hold(self, *members: str) -> None:
        """Makes small members quick to read in any order.

        A remote split's are copied out in one pass over its shards, which a node makes once.
        """
        if not self._remote or self._held.keys() >= set(members):
            return
        shapes = {name: (int(self.rows(name).sum()), *self._layouts[name][1]) for name in members}
        layout = np.dtype([(name, self._layouts[name][0], shapes[name]) for name in members], True)
        if not layout.itemsize:
            return

        def write(path: Path) -> None:
            samples = np.flatnonzero(sum(self.rows(name) for name in members))
            places = {name: layout.fields[name][1] for name in members}  # type: ignore[index]
            with path.open("wb") as file:
                file.truncate(layout.itemsize)
                for group in self.sweep(samples, f"read {self.folder.name}"):
                    for name in members:
                        file.seek(places[name])
                        for sample in group:
                            places[name] += file.write(self.read(sample, name).tobytes())

        with self._remote.extract(" ".join(members), layout.itemsize, write) as file:
            held = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), layout, 1)
        self._held |= {name: (held[name][0], self.rows(name).cumsum()) for name in members}

    def sweep(self, samples: Indices, title: str) -> Iterator[list[int]]:
        """Ascending samples in small groups, to be read in turn, with a progress bar."""
        firsts = np.flatnonzero(np.diff(self.sample_shards[samples])) + 1
        groups = np.split(
            samples, np.union1d(firsts, np.arange(0, len(samples), SWEEP_SAMPLES))[1:]
        )
        with progress(title, len(samples), "images") as advance:
            for group in self.scan((group.tolist() for group in groups), groups):
                yield group
                advance(len(group))

    def scan(
        self, batches: Generator[T, None, None], samples: Iterable[Indices]
    ) -> Generator[T, None, None]:
        """Fetches ahead of batches that go from shard to shard, given each one's samples."""
        if not self._remote:
            return batches
        ends = {
            shard: end
            for end, group in enumerate(samples, 1)
            for shard in np.unique(self.sample_shards[group]).tolist()
        }
        stages = (Stage([shard], end) for shard, end in ends.items())
        return self._remote.ahead(batches, stages, self._remote.scan_depth)

    def ahead(
        self, batches: Generator[T, None, None], order: Order, start: int, stop: int
    ) -> Generator[T, None, None]:
        """Fetches a window ahead of the batches of these steps."""
        if not self._remote:
            return batches
        return self._remote.ahead(batches, order.stages(start, stop), 2)

    def require_room(self, order: Order) -> None:
        if self._remote:
            self._remote.require_windows(order.shards.tolist(), order.window)


def _checked_index(folder: Path, manifest: Manifest) -> FileIO:
    for number, shard in enumerate(manifest.shards):
        require_size(folder / shard_name(number), shard)
    path = folder / INDEX
    if not path.is_file() or file_sha256(path) != manifest.index_sha256:
        raise InputError(f"{path} is missing or damaged. {SHARD_AGAIN}")
    return FileIO(path)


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
