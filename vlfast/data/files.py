"""Users' JSON files, and the image ids in them."""

import codecs
import gzip
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from vlfast.errors import InputError

IMAGE_ID = re.compile(r"(?:.*[_/])?0*([0-9]{1,18})(?:\.0|\.jpe?g|\.png)?", re.IGNORECASE)


def read_json(path: Path, schema: Any = Any, expected: str = "") -> Any:
    """Parses UTF-8 JSON, gzipped if the name ends in .gz.

    With a `schema`, any type that msgspec decodes, the result has that type and numbers may be
    written as strings. `expected` describes the schema to a user whose file does not fit it.
    """
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}. {expected}".rstrip()) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        near = f" near {content[max(int(place[1]) - 20, 0) :][:40]!r}" if place else ""
        raise InputError(
            f"{path}: {error}{near}. It must be one complete JSON value, without NaN or comments, "
            "saved as UTF-8; if it is gzipped, its name must end in .gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not a complete gzip file ({error}). Fetch it again, or drop the .gz "
            "from its name if it is already unpacked."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def parse_image_id(value: int | str) -> int:
    """The number in 123, "000000000123" or "COCO_train2014_000000000123"."""
    match = IMAGE_ID.fullmatch(str(value).strip())
    if not match:
        raise InputError(
            f"{str(value)[:60]!r} is not an image id. Write a whole number such as 123, or a name "
            "that ends in one, such as COCO_train2014_000000000123."
        )
    return int(match[1])


def listing(values: Sequence[object], limit: int = 20) -> str:
    """The first few values, for a message."""
    rest = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + rest
