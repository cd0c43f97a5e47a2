"""A folder of bounded size, shared by threads and processes through `flock`.

    KEY-vlfast         complete content; a reader holds a shared lock, which bars its eviction
    KEY-vlfast.part    content on its way, renamed once it is checked
    KEY-vlfast.fill    locked by the one who writes the part; it holds the bytes reserved
    ID-vlfast.claim    locked by a reader; it lists the files that the reader will soon need
    .lock              held while any of these is created, counted or removed

Locks end with their process, so what a killed run leaves is recognised and removed.
"""

import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from vlfast.console import say_once

KEY = re.compile(r"[0-9a-f]{64}")
MARK = "-vlfast"  # since other programs also name files by their SHA-256
OURS = re.compile(rf"{KEY.pattern}{MARK}(|\.fill|\.claim)")  # nothing else is counted or removed
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Entry:
    key: str
    size: int  # bytes
    write: Callable[[Path], None]  # writes the right content, or raises
    is_intact: Callable[[Path], bool]

    @classmethod
    def sealed(cls, key: str, size: int, write: Callable[[Path], None]) -> "Entry":
        """For content whose hash is not known beforehand. The hash follows its `size` bytes."""

        def seal(path: Path) -> bytes:
            digest = hashlib.sha256(key.encode())
            with path.open("rb") as file:
                while piece := file.read(min(size - file.tell(), 1 << 20)):
                    digest.update(piece)
            return digest.digest()

        def write_sealed(path: Path) -> None:
            write(path)
            with path.open("ab") as file:
                file.write(seal(path))

        def is_intact(path: Path) -> bool:
            with path.open("rb") as file:
                file.seek(size)
                return file.read() == seal(path)

        return cls(key, size + hashlib.sha256().digest_size, write_sealed, is_intact)


class Cache:
    """Unless `strict`, files in use may take it past its capacity, and nobody waits for room."""

    def __init__(self, folder: Path, capacity: int, strict: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.capacity, self._strict = folder.absolute(), capacity, strict
        self._checked: set[str] = set()

    def path(self, key: str) -> Path:
        return self.folder / f"{key}{MARK}"

    def open(self, entry: Entry) -> FileIO:
        """The content, which stays in the cache until the file is closed."""
        while (file := self.try_open(entry)) is None:
            time.sleep(POLL_SECONDS)
        return file

    def open_checked(self, entry: Entry) -> FileIO | None:
        """Never waits: None unless the content is here, and this process has checked it."""
        return _pinned(self.path(entry.key)) if entry.key in self._checked else None

    def try_open(self, entry: Entry) -> FileIO | None:
        """None if there is no room yet, even after evicting what others have claimed."""
        if file := self.open_checked(entry):
            return file
        path = self.path(entry.key)
        fill = path.with_suffix(".fill")
        while True:
            with self._guard():
                file, filling = _pinned(path), _in_use(fill)
                if filling:
                    lock = FileIO(fill)
                elif not file:
                    if not self._make_room(entry.size, urgent=True):
                        return None
                    lock = self._reserve(entry)
                    break
            if filling:
                with lock:
                    fcntl.flock(lock, fcntl.LOCK_SH)
            if file:
                if entry.key in self._checked or entry.is_intact(path):
                    self._checked.add(entry.key)
                    return file
                with file, self._guard():
                    if os.fstat(file.fileno()).st_nlink:  # or another has already replaced it
                        path.unlink()
        with self._filled(entry, lock):
            return _pinned(path)

    def fetch_ahead(self, entry: Entry, wanted: Callable[[], bool]) -> None:
        """Brings the content in once there is room beside all claims, unless no longer `wanted`.

        The caller may fall far behind its reader at any point. So `wanted` is asked under the
        guard, where nothing is evicted meanwhile, and no file is held against eviction.
        """
        path = self.path(entry.key)
        while True:
            with self._guard():
                if not wanted():
                    return
                if path.exists():
                    lock = None
                    break
                filling = _in_use(path.with_suffix(".fill"))
                if not filling and self._make_room(entry.size, urgent=False):
                    lock = self._reserve(entry)
                    break
            time.sleep(POLL_SECONDS)
        if lock:
            with self._filled(entry, lock):
                return
        if entry.key not in self._checked and entry.is_intact(path):  # or its reader replaces it
            self._checked.add(entry.key)

    @contextmanager
    def claims(self) -> Iterator[Callable[[Iterable[str]], None]]:
        """Gives a function that sets which keys this reader needs next."""
        path = self.path(secrets.token_hex(32)).with_suffix(".claim")

        def claim(keys: Iterable[str]) -> None:
            files = [self.path(key) for key in keys]
            with self._guard():
                path.write_text(" ".join(file.name for file in files))
                for file in files:
                    with suppress(FileNotFoundError):
                        os.utime(file)

        with self._guard():
            lock = _locked(path)
        with lock:
            try:
                yield claim
            finally:
                with self._guard():
                    path.unlink(missing_ok=True)

    def _guard(self) -> FileIO:
        return _locked(self.folder / ".lock")

    def _reserve(self, entry: Entry) -> FileIO:
        """Under the guard. Returns the lock that `_filled` needs."""
        fill = self.path(entry.key).with_suffix(".fill")
        fill.write_text(str(entry.size))
        return _locked(fill)

    @contextmanager
    def _filled(self, entry: Entry, lock: FileIO) -> Iterator[None]:
        """Writes the content. The block runs under the guard, so before it can be evicted."""
        path = self.path(entry.key)
        fill, part = path.with_suffix(".fill"), path.with_suffix(".part")
        with lock:
            try:
                entry.write(part)
                with self._guard():
                    part.replace(path)
                    fill.unlink()
                    self._checked.add(entry.key)
                    yield
            except BaseException:
                with self._guard():
                    part.unlink(missing_ok=True)
                    fill.unlink(missing_ok=True)
                raise

    def _make_room(self, size: int, urgent: bool) -> bool:
        """Evicts the files that were wanted longest ago."""
        files, claimed, excess = {}, set(), size - self.capacity
        for path in list(self.folder.iterdir()):
            if not OURS.fullmatch(path.name):
                continue
            if not path.suffix:
                files[path] = path.stat()
                excess += files[path].st_size
            elif not _in_use(path):
                path.with_suffix(".part").unlink(missing_ok=True)
                path.unlink()
            elif path.suffix == ".fill":
                excess += int(path.read_text())
            else:
                claimed.update(path.read_text().split())
        for path in sorted(files, key=lambda path: (path.name in claimed, files[path].st_mtime_ns)):
            if excess <= 0 or (path.name in claimed and not urgent):
                break
            with FileIO(path, "r+") as file:
                if not _try_lock(file):
                    continue
                path.unlink()
            excess -= files[path].st_size
            if path.name in claimed:
                say_once(
                    f"The cache in {self.folder} is too small for all that is being read, so some "
                    "shards will be fetched again. Raise --cache-gib."
                )
        return excess <= 0 or not self._strict


def _locked(path: Path) -> FileIO:
    file = FileIO(path, "a")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _try_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _in_use(path: Path) -> bool:
    try:
        with FileIO(path, "r+") as file:
            return not _try_lock(file)
    except FileNotFoundError:
        return False


def _pinned(path: Path) -> FileIO | None:
    try:
        file = FileIO(path)
    except FileNotFoundError:
        return None
    fcntl.flock(file, fcntl.LOCK_SH)
    if os.fstat(file.fileno()).st_nlink:
        return file
    file.close()  # evicted between the two calls
    return None
