"""The hidden folder in which a split is made, and what sharding may delete or replace.

.NAME.partial/
  journal.jsonl    written first and deleted last; it shows that a conversion made the folder
  split/           becomes NAME when it is complete
  replaced/        the old NAME, from just before that until it is deleted
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from vlfast.data.journal import LAYOUT, Job, Journal
from vlfast.data.manifest import INDEX, MANIFEST, Manifest, shard_name
from vlfast.errors import InputError

ELSEWHERE = "or choose another --out or --split."


class Partial:
    def __init__(self, data_dir: Path, name: str) -> None:
        self.target = data_dir / name
        self.folder = data_dir / f".{name}.partial"
        self.split, self._replaced = self.folder / "split", self.folder / "replaced"
        self.journal = Journal(self.folder / "journal.jsonl")

    @staticmethod
    def names(data_dir: Path) -> list[str]:
        """The splits whose conversion has begun and not ended."""
        return sorted(path.parent.stem[1:] for path in data_dir.glob(".*.partial/split"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other conversions out, and tidies up after one that was killed."""
        path = self.folder.with_suffix(".lock")
        if path.is_symlink() or (path.exists() and path.stat().st_size):  # locking empties it
            raise not_ours(path)
        try:
            lock = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self.target}. Wait for it to end."
            ) from None
        with lock:
            if stranger := next(self._strangers(), None):
                raise not_ours(stranger)
            self._put_back()
            if not self.split.exists():
                self.delete()
            yield

    def begin(self, job: Job) -> None:
        """Starts afresh."""
        self.delete()
        self.folder.mkdir(exist_ok=True)
        self.journal.append(job)
        self.split.mkdir(exist_ok=True)

    def require_replaceable(self, overwrite: bool) -> None:
        """Only a split is replaced: a manifest of vlfast's, and the files that it lists."""
        folder = self.target
        if folder.is_symlink() or folder.is_file():
            raise InputError(f"{folder} is a link or a file. Choose another --out or --split.")
        if not (paths := sorted(folder.iterdir()) if folder.exists() else []):
            return
        try:
            shards = Manifest.read(folder).shards
        except InputError:
            raise InputError(
                f"{folder} holds {paths[0].name}, and no valid {MANIFEST} to show that sharding "
                f"wrote it. Delete the folder if it is a damaged split, {ELSEWHERE}"
            ) from None
        listed = {MANIFEST, INDEX, *map(shard_name, range(len(shards)))}
        for path in paths:
            if path.name not in listed or path.is_dir():
                raise InputError(
                    f"{folder} holds {path.name}, which is not part of a split and would be lost. "
                    f"Move it, {ELSEWHERE}"
                )
        if not overwrite:
            raise InputError(f"{folder} already holds a split. Pass --overwrite to replace it.")

    def publish(self) -> None:
        try:
            if self.target.exists():
                self.target.rename(self._replaced)
            self.split.rename(self.target)
        finally:
            self._put_back()

    def delete(self) -> None:
        """Whatever someone else has put here stays."""
        for folder in self.split, self._replaced:
            for path in filter(_of_a_split, list(folder.glob("*"))):
                path.unlink()
            with suppress(OSError):
                folder.rmdir()
        self.journal.path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _put_back(self) -> None:
        """Undoes the first rename of `publish` unless the second followed."""
        if self._replaced.exists() and self.split.exists():
            self._replaced.rename(self.target)

    def _strangers(self) -> Iterator[Path]:
        if self.folder.is_symlink() or self.folder.is_file():
            yield self.folder
        begun = self.journal.path.is_file() and LAYOUT in self.journal.read()[0]
        for path in sorted(self.folder.glob("*")):
            if path.is_symlink():
                yield path
            elif path in (self.split, self._replaced) and path.is_dir():
                yield from (file for file in path.iterdir() if not (begun and _of_a_split(file)))
            elif path != self.journal.path or (not begun and path.stat().st_size):
                yield path


def _of_a_split(path: Path) -> bool:
    named = path.name in (MANIFEST, INDEX) or re.fullmatch(r"shard-\d{6}\.tar", path.name)
    return bool(named) and not path.is_dir()


def not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way, and nothing shows that sharding wrote it. Move it, {ELSEWHERE}"
    )
