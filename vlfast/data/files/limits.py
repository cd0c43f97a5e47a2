"""What a file may make its reader do, so that a small file cannot take much time or memory."""

import math
from collections.abc import Sequence
from typing import Any

from vlfast.errors import InputError

DEPTH = 64  # levels of JSON or TOML
FLAT = frozenset({str, int, float})
TOML_BYTES = 256 << 10
ALLOWANCE = 128 << 20  # bytes that any file may unpack to, and that one image's array may take
EXPANSION = 100  # further bytes for each stored one; real annotations unpack to at most 25
LAYERS = 1024  # of one stream of a model
AXIS = 1 << 24  # any other size in its config


def most_unpacked(stored: int) -> int:
    return ALLOWANCE + EXPANSION * stored


def too_deep(where: object) -> InputError:
    return InputError(
        f"{where} is nested more than {DEPTH} levels deep, which no file of its kind is. Check "
        "that it is the right file."
    )


def require_shallow(value: Any, where: object) -> None:
    """Whatever prints, compares or saves a parsed value does so by recursion."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEPTH):
        held = (box.values() if isinstance(box, dict) else box for box in level)
        # Nearly every box holds only texts or numbers, which this finds without a loop in Python.
        mixed = (values for values in held if not FLAT.issuperset(map(type, values)))
        if not (level := [one for box in mixed for one in box if isinstance(one, (dict, list))]):
            return
    raise too_deep(where)


def require_size(name: str, shape: Sequence[int], item_bytes: int, most: int = ALLOWANCE) -> None:
    """Of an array that a file declares. An axis of 0 does not excuse the others."""
    if math.prod(max(length, 1) for length in (*shape, item_bytes)) > most:
        raise InputError(
            f"{name} is declared with the shape {list(shape)}, which takes more than the limit of "
            f"{most >> 20:,} MiB. The file is damaged or of another kind; fetch or save it again."
        )
