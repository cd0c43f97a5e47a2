"""A split's shards, local or cached, from which no byte is handed out unchecked.

Each read checks the pages that it touches against the index. Format 1 has no checksums of pages,
so a shard's are made when it is first read, in the pass that checks its SHA-256.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.console import say_once
from vlfast.data.checksums import Checksums, page_count
from vlfast.data.index import CHECKSUMS
from vlfast.data.manifest import DELETE_FIRST, MANIFEST, SHARD_AGAIN, Manifest, Shard, shard_name
from vlfast.data.remote.address import Location
from vlfast.data.remote.streaming import RemoteFiles
from vlfast.data.samples import npy_header
from vlfast.errors import InputError
from vlfast.ops.dispatch import extension
from vlfast.stopping import unless_signalled

OPEN_FILES = 192  # per split; VisDial train with features has about 150 shards
GATHERED_FILES = 64  # that one thread may keep open besides
HASHING_THREADS = 8
SLOW_TO_HASH = 4 << 30  # bytes of format 1 shards
WRONG_SHA256 = "does not have the SHA-256 that its manifest gives."


class _File(Protocol):
    def fileno(self) -> int: ...


class _LocalFile:
    """Closes with its last reference, so eviction never closes it under a reading thread."""

    def __init__(self, folder: Path, shards: tuple[Shard, ...], shard: int) -> None:
        path = folder / shard_name(shard)
        require_size(path, shards[shard])
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class ShardFiles:
    def __init__(
        self,
        folder: Location,
        manifest: Manifest,
        index: dict[str, NDArray[Any]],
        remote: RemoteFiles | None,
    ) -> None:
        self._folder, self._manifest, self._index, shards = folder, manifest, index, manifest.shards
        self._open: Callable[[int], AbstractContextManager[_File]]
        if remote:  # whose cache may not hold many shards at once
            self._open, self._at_once = remote.shard, 1
        else:
            assert isinstance(folder, Path)
            opener = functools.partial(_LocalFile, folder.absolute(), shards)
            self._open, self._at_once = functools.lru_cache(OPEN_FILES)(opener), GATHERED_FILES
        self.sample_shards: NDArray[np.int32] = np.repeat(
            np.arange(len(shards), dtype=np.int32), [shard.samples for shard in shards]
        )
        self._sizes = np.array([shard.size for shard in shards], np.int64)
        self._first_pages = np.cumsum([0, *(page_count(shard.size) for shard in shards)])

        self._unhashed: dict[int, threading.Lock] = {}
        if CHECKSUMS in index:
            self._checksums = index[CHECKSUMS]
        else:
            self._checksums = np.zeros(self._first_pages[-1], np.uint32)
            self._unhashed = {shard: threading.Lock() for shard in range(len(shards))}

    def read(self, sample: int, offset: int, out: NDArray[Any]) -> None:
        """Fills `out` from that offset of the sample's shard."""
        shard = self.sample_shards.item(sample)
        size, first_page = self._sizes.item(shard), self._first_pages.item(shard)
        with self._open(shard) as file:
            descriptor = file.fileno()
            if shard in self._unhashed:
                self._hash([shard], [descriptor])
            if not extension.read_span(descriptor, size, first_page, offset, self._checksums, out):
                raise self._damaged_sample(sample)

    def gather(self, samples: Indices, offsets: Indices, sizes: Indices, out: NDArray[Any]) -> None:
        """Reads these stretches of the samples' shards back to back into `out`."""
        owners = self.sample_shards[samples]
        shards, which = np.unique(owners, return_inverse=True)
        files = which, self._sizes[owners], self._first_pages[owners]
        spans = np.stack([*files, offsets, sizes, sizes.cumsum() - sizes], 1, dtype=np.int64)
        for first in range(0, len(shards), self._at_once):
            group = shards[first:][: self._at_once].tolist()
            chosen = np.flatnonzero(which // self._at_once == first // self._at_once)
            with ExitStack() as stack:
                descriptors = [stack.enter_context(self._open(shard)).fileno() for shard in group]
                self._hash(group, descriptors)
                spans[chosen, 0] = np.array(descriptors)[which[chosen] - first]
                if (failed := extension.read_spans(spans[chosen], self._checksums, out)) >= 0:
                    raise self._damaged_sample(samples[chosen[failed]])

    def _hash(self, shards: Sequence[int], descriptors: Sequence[int]) -> None:
        """Makes the checksums that the index lacks."""
        files = [
            file for file in zip(shards, descriptors, strict=True) if file[0] in self._unhashed
        ]
        if not files:
            return
        if self._sizes.sum() > SLOW_TO_HASH:
            say_once(
                f"{self._folder} has format 1, so each shard is hashed whole when it is first "
                "read. A split that is sharded again needs no such pass."
            )
        pool = ThreadPoolExecutor(HASHING_THREADS)
        try:
            jobs = [pool.submit(self._hash_shard, *file) for file in files]
            unless_signalled(lambda: [job.result() for job in jobs], "vlfast-hash")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _hash_shard(self, shard: int, descriptor: int) -> None:
        if (turn := self._unhashed.get(shard)) is None:
            return
        with turn:
            if shard not in self._unhashed:  # another thread came first
                return
            found = Checksums.of_file(descriptor)
            if found.sha256 != self._manifest.shards[shard].sha256:
                raise self._damaged(shard, f"it {WRONG_SHA256}")
            self._check_types(int(self.sample_shards.searchsorted(shard)), descriptor)
            self._checksums[self._first_pages[shard] : self._first_pages[shard + 1]] = found.pages
            del self._unhashed[shard]

    def _check_types(self, sample: int, descriptor: int) -> None:
        """Nothing else vouches for those in a format 1 manifest."""
        for name, member in self._manifest.members.items():
            offset, rows = self._index[f"spans/{name}"][sample].tolist()
            header = npy_header(member.dtype, (rows, *member.row_shape))
            if os.pread(descriptor, len(header), offset - len(header)) != header:
                raise InputError(
                    f"{self._folder / MANIFEST} is damaged: the shards' {name} have another type "
                    f"or shape. {DELETE_FIRST}"
                )

    def _damaged_sample(self, sample: int) -> InputError:
        cause = f"the bytes of sample {sample} are not those that were written."
        return self._damaged(self.sample_shards.item(sample), cause)

    def _damaged(self, shard: int, cause: str) -> InputError:
        path = self._folder / shard_name(shard)
        if isinstance(path, Path):
            return InputError(f"{path} is damaged: {cause} {SHARD_AGAIN}")
        return InputError(
            f"The cache's copy of {path} is damaged: {cause} Repeat the command to fetch it again."
        )


def size_problem(path: Path, shard: Shard) -> str | None:
    if not path.is_file():
        return f"{path} is missing."
    if (size := path.stat().st_size) != shard.size:
        return f"{path} has {size:,} bytes, but its manifest says {shard.size:,}."
    return None


def require_size(path: Path, shard: Shard) -> None:
    if problem := size_problem(path, shard):
        raise InputError(f"{problem} {SHARD_AGAIN}")
