"""A shard's two kinds of checksum: the SHA-256 of the file, and a quick one of each 4 KiB page.

The pages' let a reader check just what it reads.
"""

import hashlib
import os

import numpy as np
from numpy.typing import NDArray

from vlfast.ops.dispatch import extension

PAGE: int = extension.page_bytes
READ_BYTES = 256 * PAGE


def page_count(size: int) -> int:
    return -(-size // PAGE)


class Checksums:
    """Of content that arrives in pieces."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._pages: list[NDArray[np.uint32]] = []
        self._begun = b""  # the page that is not yet whole

    @classmethod
    def of_file(cls, descriptor: int) -> "Checksums":
        checksums, offset = cls(), 0
        while piece := os.pread(descriptor, READ_BYTES, offset):
            checksums.update(piece)
            offset += len(piece)
        return checksums

    def update(self, piece: bytes) -> None:
        self._hash.update(piece)
        lacking = -len(self._begun) % PAGE
        self._begun += piece[:lacking]
        if len(piece) >= lacking:
            rest = memoryview(piece)[lacking:]
            self._pages += _whole_pages(self._begun), _whole_pages(rest)
            self._begun = bytes(rest[len(rest) // PAGE * PAGE :])

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @property
    def pages(self) -> NDArray[np.uint32]:
        """The last page is filled up with zeros."""
        last = self._begun + bytes(-len(self._begun) % PAGE)
        return np.concatenate([*self._pages, _whole_pages(last)])


def _whole_pages(content: bytes | memoryview) -> NDArray[np.uint32]:
    return extension.page_checksums(np.frombuffer(content, np.uint8))
