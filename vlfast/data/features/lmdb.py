"""An LMDB with a pickled dict for each image, under a key that is or ends in its id.

ViLBERT's and visdial-bert's hold the rows of bottom-up TSVs, still in base64. Those of
vilbert-multi-task and MMF hold arrays, which their own detectors made.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlfast.data.features.base import Reader, load_record
from vlfast.errors import InputError
from vlfast.extras import needs_extra

DATA = "data.mdb"
KEYS_AT_ONCE = 256
_OPEN = threading.Lock()  # a process may have a database open only once


class Lmdb(Reader[bytes]):
    """`path` is the data file itself."""

    def scan(self) -> Iterator[tuple[int, bytes]]:
        keys = [key for key in self._keys() if key != b"keys"]  # which lists the others
        if b"__keys__" in keys:
            raise InputError(
                f"{self.path} is UNITER's image database, which vlfast does not read. Give the "
                "folder of .npz files that it was made from."
                if any(key.endswith(b".npz") for key in keys)
                else f"{self.path} has the entry __keys__, as tensorpack's databases do, whose "
                "keys are not image ids. Give the files that it was made from."
            )
        for key in keys:
            try:
                yield self.image_id(key.decode(errors="replace")), key
            except InputError as error:
                raise InputError(f"{self.where(key)}: {error}") from None

    def record(self, place: bytes) -> dict[str, Any]:
        with self._transaction() as transaction:
            content = transaction.get(place)
        return load_record(content)

    def where(self, place: bytes) -> str:
        return f"{self.path}, key {place.decode(errors='replace')}"

    def _keys(self) -> Iterator[bytes]:
        keys = [b"\0"]
        while keys:
            with self._transaction() as transaction:
                cursor, last = transaction.cursor(), keys[-1]
                later = cursor.iternext(values=False) if cursor.set_range(last) else ()
                keys = [key for key in itertools.islice(later, KEYS_AT_ONCE) if key != last]
            yield from keys

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        """Opens the file anew, since every page read through one mapping stays resident."""
        with needs_extra("formats", f"Reading {self.path}"):
            import lmdb
        try:
            with _OPEN, lmdb.open(str(self.path), subdir=False, readonly=True, lock=False) as env:
                # Reading a mapped page beyond the file's end would kill the process.
                if self.path.stat().st_size < (env.info()["last_pgno"] + 1) * env.stat()["psize"]:
                    raise InputError(f"{self.path} is cut short. Fetch it again.")
                with env.begin() as transaction:
                    yield transaction
        except lmdb.Error as error:
            raise InputError(
                f"Cannot read {self.path} as an LMDB ({error}). Fetch it again."
            ) from None
