"""Users' JSON, TOML and text files, and the image ids in them."""

import codecs
import gzip
import hashlib
import io
import os
import re
import tomllib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from vlfast.data.files import limits
from vlfast.errors import InputError

IMAGE_ID = re.compile(r"(?:.*[_/])?0*([0-9]{1,18})(?:\.0|\.jpe?g|\.png)?", re.IGNORECASE)
PICTURE_SUFFIX = re.compile(r"\.(jpe?g|png|webp)\Z", re.IGNORECASE)
NAMED_IMAGES = 10**18  # ids from here on are hashes, of images that have no number
# tomllib's memory grows with the square of the number of a key's parts.
DEEP_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)""" + f"{{{limits.DEPTH}}}"
)


def read_json(path: Path, schema: Any = Any, expected: str = "") -> Any:
    """Parses UTF-8 JSON, gzipped if the name ends in .gz.

    With a `schema`, any type that msgspec decodes, the result has that type and numbers may be
    written as strings. `expected` describes the schema to a user whose file does not fit it.
    """
    with opened(path) as file:
        return decode_json(file.read(), schema, str(path), expected)


def read_toml(path: Path, remedy: str = "It must be TOML, saved as UTF-8.") -> dict[str, Any]:
    with opened(path) as file:
        content = file.read(limits.TOML_BYTES + 1)
    if len(content) > limits.TOML_BYTES:
        raise InputError(
            f"{path} is larger than the {limits.TOML_BYTES >> 10} KiB that settings may take. "
            "Check that it is the right file."
        )
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        if DEEP_KEY.search(text):
            raise RecursionError
        values = tomllib.loads(text)
    except RecursionError:
        raise limits.too_deep(path) from None
    except ValueError as error:
        raise InputError(f"{path}: {error}. {remedy}") from None
    limits.require_shallow(values, path)
    return values


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line with its number from 1, trimmed. The file is gzipped if its name ends in .gz."""
    if path.suffix.lower() == ".gz" and path.is_file():
        with opened(path) as file:  # its lines could take minutes to reach the limit
            for _ in range(2 * limits.ALLOWANCE >> 20):
                file.read(1 << 20)
    with opened(path) as file:
        # Some spreadsheets end lines with CR alone, and csv on Windows with CR CR LF.
        lines = (line for chunk in file for line in chunk.rstrip(b"\r\n").split(b"\r"))
        for number, line in enumerate(lines, 1):
            yield number, line.removeprefix(codecs.BOM_UTF8).strip()


def read_entries(path: Path) -> list[str]:
    """A vocabulary, whose line k, from 0, is entry k."""
    entries = []
    for number, line in read_lines(path):
        try:
            entries.append(line.decode())
        except UnicodeDecodeError:
            raise InputError(f"{path}, line {number} is not UTF-8. Save it as that.") from None
    while entries and not entries[-1]:
        entries.pop()
    if "" in entries:
        raise InputError(
            f"{path}, line {entries.index('') + 1} is blank. Entry k is line k, so a blank line "
            "would shift the entries after it. Remove it, or name that entry."
        )
    return entries


def read_json_lines(path: Path, schema: Any, expected: str) -> Iterator[tuple[int, Any]]:
    """As `read_json`, for each line that is not blank, with its number."""
    for number, line in read_lines(path):
        if line:
            yield number, decode_json(line, schema, f"{path}, line {number}", expected)


class _Unpacking(io.RawIOBase):
    """A gzip file's content, up to where it outgrows what has been read of the file."""

    def __init__(self, packed: io.BufferedReader) -> None:
        self._packed, self._content, self._size = packed, gzip.GzipFile(fileobj=packed), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._size += (count := self._content.readinto(buffer))
        if self._size > limits.ALLOWANCE and self._size > limits.most_unpacked(self._packed.tell()):
            raise InputError(
                f"{self._packed.name} unpacks to more than {limits.ALLOWANCE >> 20} MiB plus "
                f"{limits.EXPANSION} times its size, far more than annotations do. If it is the "
                "right file, unpack it first."
            )
        return count


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield io.BufferedReader(_Unpacking(file)) if path.suffix.lower() == ".gz" else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not a complete gzip file ({error}). Fetch it again, or drop the .gz "
            "from its name if it is already unpacked."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def decode_json(content: bytes, schema: Any, where: str, expected: str) -> Any:
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        value = msgspec.json.decode(content, type=schema, strict=False)
    except RecursionError:
        raise limits.too_deep(where) from None
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}. {expected}".rstrip()) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        near = f" near {content[max(int(place[1]) - 20, 0) :][:40]!r}" if place else ""
        raise InputError(
            f"{where}: {error}{near}. It must be one complete JSON value, without NaN or comments, "
            "saved as UTF-8; if the file is gzipped, its name must end in .gz."
        ) from None
    limits.require_shallow(value, where)
    return value


def walk(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """The files at any depth, as strings: paths would take seconds to make for a whole data set."""
    seen = set()  # links may lead in a circle
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        # Hidden files include the ._NAME.npy that macOS leaves in archives.
        folders[:] = [] if real in seen else sorted(n for n in folders if n[0] != ".")
        if real not in seen:
            files = (n for n in sorted(names) if n[0] != "." and n.lower().endswith(suffixes))
            yield from (parent + os.sep + name for name in files)
        seen.add(real)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def parse_image_id(value: int | str) -> int:
    """The number in 123, "000000000123" or "COCO_train2014_000000000123"."""
    if type(value) is int and 0 <= value < NAMED_IMAGES:
        return value
    match = IMAGE_ID.fullmatch(str(value).strip())
    if not match:
        raise InputError(
            f"{str(value)[:60]!r} is not an image id. Write a whole number such as 123, or a name "
            "that ends in one, such as COCO_train2014_000000000123."
        )
    return int(match[1])


def named_image_id(name: bytes) -> int:
    """For an image that has no number, from its name or its content."""
    return NAMED_IMAGES + int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) // 4


class _Named(int):
    """An id that messages show as the name it came from."""

    name: str

    def __str__(self) -> str:
        return self.name


def any_image_id(value: int | str) -> int:
    """As `parse_image_id`. Any other name counts whole, without a picture's suffix."""
    if IMAGE_ID.fullmatch(name := str(value).strip()):
        return parse_image_id(name)
    image_id = _Named(named_image_id(PICTURE_SUFFIX.sub("", name).encode(errors="surrogatepass")))
    image_id.name = name
    return image_id


def listing(values: Sequence[object], limit: int = 20) -> str:
    """The first few values, for a message."""
    rest = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + rest
