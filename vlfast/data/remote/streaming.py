"""A remote split's files, read through the node's cache and fetched ahead of their readers."""

import functools
import hashlib
import itertools
import os
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path
from typing import TypeVar

from vlfast.data.files.documents import file_sha256
from vlfast.data.manifest import INDEX, MANIFEST, SHARD_AGAIN, Manifest, shard_name
from vlfast.data.order import Stage
from vlfast.data.remote.address import Address
from vlfast.data.remote.cache import KEY, Cache, Entry
from vlfast.data.remote.download import download
from vlfast.errors import InputError
from vlfast.stopping import unless_signalled

T = TypeVar("T")

FETCHER = "vlfast-fetch"  # the name of the threads
DOWNLOADS = 4  # at once, ahead of one reader
SCAN_SHARDS = 8  # kept ready for a reader that goes from shard to shard
IDLE_INDEX_SHARE = 8  # indexes that nobody uses are kept up to the cache's size over this


class RemoteFiles:
    def __init__(self, folder: Address, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        checksums = manifest.index_sha256, *(shard.sha256 for shard in manifest.shards)
        if not all(map(KEY.fullmatch, checksums)):  # they name the cache's files
            raise InputError(
                f"{folder / MANIFEST} has a checksum that is not 64 hexadecimal digits. "
                f"{SHARD_AGAIN}"
            )
        root, capacity = folder.cache_dir or _default_cache(), int(folder.cache_gib * 2**30)
        self._cache = Cache(root / "shards", capacity)
        self._indexes = Cache(root / "indexes", capacity // IDLE_INDEX_SHARE, strict=False)
        self._shards = [
            self._entry(shard_name(number), shard.sha256, shard.size)
            for number, shard in enumerate(manifest.shards)
        ]
        self._failures: dict[int, InputError] = {}
        self._turns = [threading.Lock() for _ in self._shards]
        self._require(range(len(self._shards)), 2, "two shards")

    def index(self) -> FileIO:
        return self._indexes.open(self._entry(INDEX, self._manifest.index_sha256, None))

    def extract(self, name: str, size: int, write: Callable[[Path], None]) -> FileIO:
        """A file that is made from the shards once for the node, and kept with the indexes."""
        key = hashlib.sha256(f"{self._manifest.fingerprint} {name}".encode()).hexdigest()
        return self._indexes.open(Entry.sealed(key, size, write))

    def shard(self, number: int) -> FileIO:
        """Raises `Abandoned` if a signal comes before the shard."""

        def fetch() -> FileIO:
            with self._turns[number]:  # so that threads share one fetch, and its failure
                if number not in self._failures:
                    try:
                        return self._cache.open(self._shards[number])
                    except InputError as error:
                        self._failures[number] = error
                raise self._failures[number]

        return self._cache.open_checked(self._shards[number]) or unless_signalled(fetch, FETCHER)

    def require_windows(self, shards: Iterable[int], window: int | None) -> None:
        if window is None:
            what = "every shard, as this run shuffles the whole set"
            self._require(shards, len(self._shards), what, ", or start a run with --shuffle-window")
        else:
            other = ", or start a run with a smaller --shuffle-window"
            self._require(shards, 2 * window, f"two windows of {window} shards", other)

    @property
    def scan_depth(self) -> int:
        largest = max((shard.size for shard in self._shards), default=1)
        return max(2, min(SCAN_SHARDS, self._cache.capacity // max(largest, 1)))

    def ahead(
        self, batches: Generator[T, None, None], stages: Iterable[Stage], depth: int
    ) -> Generator[T, None, None]:
        """Passes `batches` on, while threads fetch the first `depth` stages that are not over."""
        stages = iter(stages)
        live: deque[Stage] = deque()
        wanted: dict[int, None] = {}  # an ordered set
        jobs: queue.SimpleQueue[int | None] = queue.SimpleQueue()

        def is_wanted(number: int) -> bool:
            return number in wanted

        def fetch() -> None:
            while (number := jobs.get()) is not None:
                with suppress(InputError, OSError):  # its reader tries again, and reports it
                    self._cache.fetch_ahead(
                        self._shards[number], functools.partial(is_wanted, number)
                    )

        def advance(done: int) -> None:
            nonlocal wanted
            if live and live[0].end > done:
                return
            while live and live[0].end <= done:
                live.popleft()
            coming = (stage for stage in stages if stage.end > done)
            live.extend(itertools.islice(coming, depth - len(live)))
            before, wanted = wanted, dict.fromkeys(n for stage in live for n in stage.shards)
            claim(self._shards[number].key for number in wanted)
            for number in wanted:
                if number not in before:
                    jobs.put(number)

        with self._cache.claims() as claim, closing(batches):
            for _ in range(DOWNLOADS):  # daemons, so that a run that stops waits for no download
                threading.Thread(target=fetch, name=FETCHER, daemon=True).start()
            try:
                advance(0)
                for done, batch in enumerate(batches, 1):
                    yield batch
                    advance(done)
            finally:
                wanted = {}
                for _ in range(DOWNLOADS):
                    jobs.put(None)

    def _entry(self, name: str, sha256: str, size: int | None) -> Entry:
        write = functools.partial(download, self._folder / name, sha256, size)
        return Entry(sha256, size or 0, write, lambda path: file_sha256(path) == sha256)

    def _require(self, shards: Iterable[int], count: int, what: str, other: str = "") -> None:
        needed = sum(sorted((self._shards[n].size for n in shards), reverse=True)[:count])
        if needed > self._cache.capacity:
            least = -(-needed * 100 // 2**30) / 100
            raise InputError(
                f"To read {self._folder}, the cache must hold {what}, but it has only "
                f"{self._folder.cache_gib:g} GiB. Pass --cache-gib {least:g} or more{other}."
            )


def _default_cache() -> Path:
    folder = Path(tempfile.gettempdir(), f"vlfast-cache-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user. Choose a --cache-dir.")
    return folder
