"""What a split holds. A folder is a complete split exactly when it has a manifest."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vlfast.data.files import decode_json
from vlfast.data.sources import source_identity
from vlfast.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
INDEX = "index.safetensors"
SHARD_AGAIN = "Copy the split again, or shard it again with --overwrite."


def shard_name(shard: int) -> str:
    return f"shard-{shard:06d}.tar"


@dataclass(frozen=True)
class Shard:
    samples: int
    size: int  # bytes
    sha256: str


@dataclass(frozen=True)
class Member:
    """An array that every sample has. Only its first dimension varies."""

    dtype: str
    row_shape: tuple[int, ...]


@dataclass(frozen=True)
class Manifest:
    format_version: int
    method: str
    samples: int
    items: dict[str, int]  # rows of each item table
    tokenizer: str
    vocabulary_hash: str
    feature_source: str | None
    details: dict[str, Any]  # the method's own
    members: dict[str, Member]
    index_sha256: str
    shards: tuple[Shard, ...]

    @property
    def feature_width(self) -> int | None:
        return self._width("features")

    @property
    def classes(self) -> int | None:
        return self._width("classes")

    @property
    def fingerprint(self) -> str:
        """A hash of the content, the same wherever the split and its inputs were."""
        content = asdict(self) | {  # either name may hold a path
            "tokenizer": None,
            "feature_source": source_identity(self.feature_source),
        }
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    @classmethod
    def parse(cls, content: bytes, where: str) -> "Manifest":
        version = decode_json(content, dict, where, SHARD_AGAIN).get("format_version")
        if version != FORMAT_VERSION:
            raise InputError(
                f"{where} has format version {version}, but this vlfast reads version "
                f"{FORMAT_VERSION}. Upgrade vlfast, or shard the data again with this one."
            )
        return decode_json(content, cls, where, SHARD_AGAIN)

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"

    def _width(self, member: str) -> int | None:
        return self.members[member].row_shape[-1] if member in self.members else None
