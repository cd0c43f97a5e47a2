"""Arrays as base64, which should be float32 but carry no type of their own."""

from typing import Any

import numpy as np
import pybase64
from numpy.typing import NDArray

from vlfast.errors import InputError

ENCODED = (str, bytes, memoryview)
CUT_SHORT = "Fetch the file again or, if it was published so, add one with a whole copy."
BOX_TYPES = {2: "float16", 8: "float64"}  # by the float32 values that four of them fill


def decode(name: str, value: Any, rows: int) -> NDArray[np.float32]:
    if rows < 1:
        raise InputError(f"It has {rows} boxes. Every image needs at least one.")
    if value[:2] in (b"b'", "b'"):  # Python 3's csv module writes the repr of bytes
        value = value[2:-1]
    try:
        array = np.frombuffer(pybase64.b64decode(value, validate=True), "<f4").reshape(rows, -1)
    except ValueError:
        raise InputError(
            f"Its {name} are not base64 of {rows} rows of float32, so it is cut short or damaged. "
            + CUT_SHORT
        ) from None
    if name == "boxes" and (kind := BOX_TYPES.get(array.shape[1])):
        raise _other_type(name, kind)
    return array


def require_float32(features: NDArray[np.float32]) -> None:
    """Judges by the values, which costs too much to do for every image.

    Read as float32, the exponents of float16 values lie eight times as far apart. Half of the
    words of float64 values are the ends of mantissas, which make absurd numbers.
    """
    words = features.ravel()
    with np.errstate(all="ignore"):  # any bits may be a signalling NaN
        halves = words.view("<f2")
        low, high, whole = _exponents(halves[::2]), _exponents(halves[1::2]), _exponents(words)
        # In real float32, the low halves are noise.
        alike = min(len(low), len(high)) >= 4 and abs(low.mean() - high.mean()) < 3
        if alike and max(low.std(), high.std()) < 4 < whole.std():
            raise _other_type("features", "float16")
        if features.shape[1] % 2 == 0 and len(doubles := _exponents(words.view("<f8"))) >= 4:
            sound = doubles.min() > -60 and doubles.max() < 16
            if sound and not (whole < 60).all():
                raise _other_type("features", "float64")


def _exponents(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.log2(np.abs(values[values != 0].astype(np.float64)))


def _other_type(name: str, kind: str) -> InputError:
    return InputError(
        f"Its {name} look like {kind}, but base64 fields must hold float32. Convert them with "
        'astype("float32") before encoding, or save .npz files, which record their type.'
    )
