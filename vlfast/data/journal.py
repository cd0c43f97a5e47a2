"""What an unfinished conversion has done, so that repeating it can keep the finished shards.

A journal's first line says what is being converted. Each later line is the receipt of a shard,
added once that is on disk. A kill or a full disk can tear only the last line.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.data.manifest import Member, Shard

Job = dict[str, str]  # a digest of each thing that decides the shards, by a name for messages
LAYOUT = "format"  # the name in every job that stands for how the tars are laid out


class Receipt(msgspec.Struct):
    shard: Shard
    members: dict[str, Member]
    spans: dict[str, bytes]  # the shard's part of the index, as int64
    origins: str | None = None  # a digest of its samples' rows of `PerSample`
    ended: bool = True  # or else its tar is still open, and the next run adds to it


@dataclass(frozen=True)
class PerSample:
    """An input with a row for each sample, such as the stamp of an image's file.

    A changed row costs only the shards from its own on, so a bad file can be replaced.
    """

    rows: NDArray[Any]

    def digest(self, start: int, count: int) -> str:
        return _describe(self.rows[start : start + count])


def digests(values: Mapping[str, Any]) -> Job:
    """A path counts by where it leads, its size and its times: features are too large to hash."""
    return {
        name: hashlib.sha256(msgspec.json.encode(value, enc_hook=_describe)).hexdigest()
        for name, value in values.items()
    }


def _describe(value: Any) -> Any:
    if not isinstance(value, Path):
        return hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
    if not value.exists():
        return None  # its reader explains that
    status = value.stat()  # ctime too, since copies and archives can restore the mtime
    return os.fsencode(value.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> tuple[Job, list[Receipt]]:
        job: Job = {}
        receipts = []
        unreadable = FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError
        with suppress(*unreadable), self.path.open("rb") as file:
            job = msgspec.json.decode(file.readline(), type=Job)
            for line in file:
                receipts.append(msgspec.json.decode(line, type=Receipt))
        return job, receipts

    def keep(self, lines: list[Job | Receipt]) -> None:
        """Cuts the journal to these, its first lines. That takes no room on a full disk."""
        os.truncate(self.path, sum(len(_line(entry)) for entry in lines))

    def append(self, entry: Job | Receipt) -> None:
        with self.path.open("ab") as file:
            file.write(_line(entry))
            file.flush()
            os.fsync(file.fileno())


def _line(entry: Job | Receipt) -> bytes:
    # The newline leads, so a line that parses is whole.
    start = b"\n" if isinstance(entry, Receipt) else b""
    return start + msgspec.json.encode(entry)
