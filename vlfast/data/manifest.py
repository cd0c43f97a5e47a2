"""What a split holds. A folder is a complete split exactly when it has a manifest."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from vlfast.data.files.documents import decode_json
from vlfast.data.files.limits import require_size
from vlfast.data.sources import source_identity
from vlfast.errors import InputError

FORMAT_VERSION = 2  # 1 has no checksums of pages, and none of the manifest itself
MANIFEST = "manifest.json"
INDEX = "index.safetensors"
SHARD_AGAIN = "Copy the split again, or shard it again with --overwrite."
DELETE_FIRST = "Copy the split again, or delete it and shard it again."  # without a valid manifest
SEAL = "manifest_sha256"  # of the file's other fields
# What a fingerprint covers. Runs save it, so a field that is added later stays out.
CONTENT = (
    *("format_version", "method", "samples", "items", "vocabulary_hash", "details", "members"),
    *("index_sha256", "shards"),
)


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


class _Details(dict[str, Any]):
    where = MANIFEST

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(f"{self.where} is damaged: its details lack {name!r}. {DELETE_FIRST}")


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
    tokenizer_rules: dict[str, str] | None = None  # format 1 has none

    @property
    def feature_width(self) -> int | None:
        return self._width("features")

    @property
    def classes(self) -> int | None:
        return self._width("classes")

    @property
    def fingerprint(self) -> str:
        """A hash of the content, the same wherever the split and its inputs were."""
        content = {name: value for name, value in asdict(self).items() if name in CONTENT}
        content |= {  # either name may hold a path
            "tokenizer": None,
            "feature_source": source_identity(self.feature_source),
        }
        return _sha256(content)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    @classmethod
    def parse(cls, content: bytes, where: str) -> "Manifest":
        fields = decode_json(content, dict, where, DELETE_FIRST)
        version, seal = fields.get("format_version"), fields.pop(SEAL, None)
        if seal is not None and seal != _sha256(fields):
            raise InputError(f"{where} is damaged, or has been edited. {DELETE_FIRST}")
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{where} has format version {version}, but this vlfast reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade vlfast, or shard the data again with this one."
            )
        manifest: Manifest = decode_json(content, cls, where, DELETE_FIRST)
        if seal is None and version != 1:
            raise InputError(f"{where} is damaged: it has no {SEAL}. {DELETE_FIRST}")
        counts = [shard.samples for shard in manifest.shards]
        if sum(counts) != manifest.samples or min(counts, default=0) < 0:
            raise InputError(
                f"{where} counts {manifest.samples:,} samples, but its shards do not. "
                + DELETE_FIRST
            )
        for name, member in manifest.members.items():
            require_size(f"In {where}, a row of {name}", member.row_shape, 1)
        details = _Details(manifest.details)
        details.where = where
        return replace(manifest, details=details)

    def to_json(self) -> bytes:
        fields = json.loads(json.dumps(asdict(self)))  # as `parse` will see them
        return json.dumps(fields | {SEAL: _sha256(fields)}, indent=2).encode() + b"\n"

    def _width(self, member: str) -> int | None:
        return self.members[member].row_shape[-1] if member in self.members else None


def _sha256(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
