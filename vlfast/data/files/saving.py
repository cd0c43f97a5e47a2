"""Writes a file so that a reader finds the old one or the whole new one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file takes the name once the block has ended and its content is on disk."""
    new = path.with_name(f".vlfast-{path.name}")  # a name that no user's file has
    try:
        with new.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def json_bytes(value: object) -> bytes:
    """The content of a JSON file that people read."""
    return json.dumps(value, indent=2).encode() + b"\n"
