"""Pickles of plain data and numeric arrays, read without running anything that they name.

NumPy's own constructors trust a pickled dtype's flags and offsets, so they are never called.
Stand-ins take their names, and make arrays from bytes, a shape and a plain number type.
"""

import io
import pickle
import re
from typing import Any

import numpy as np


def load_plain(content: bytes) -> Any:
    """An array may be the whole value, or one in its outermost dict."""
    try:
        value = _unwrapped(_Unpickler(io.BytesIO(content), encoding="latin1").load())
        if isinstance(value, dict):
            return {key: _unwrapped(entry) for key, entry in value.items()}
        return value
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise pickle.UnpicklingError(str(error)) from None


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufSUO]\d+", code):
            raise ValueError(f"it holds an array of type {code}")
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = ">" if state[1] == ">" else "<"

    def decode(self, content: Any, shape: Any, order: str = "C") -> Any:
        if self.code[0] == "O":  # as np.save wraps a dict
            return content[0] if shape == () else content
        if isinstance(content, str):  # Python 2's bytes
            content = content.encode("latin1")
        array: Any = np.frombuffer(content, self.order + self.code)
        return array.reshape(shape, order=order)


class _Array:
    def __init__(self, *_: object) -> None:
        self.value = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.value = dtype.decode(content, shape, "F" if fortran else "C")


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, _Array) else value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # The functions are made afresh, since a pickle can set attributes on what it names.
        match module.replace("numpy._core", "numpy.core"), name:
            case "collections", "OrderedDict":  # csv.DictReader's rows in Python 3.6 and 3.7
                return dict
            case ("_codecs", "encode") | ("__builtin__", "bytes"):  # bytes before protocol 3
                return lambda text="", *_: text.encode("latin1")
            case "numpy", "dtype":
                return _Dtype
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return _Array
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, content: dtype.decode(content, ()).item()
            case "numpy.core.numeric", "_frombuffer":  # protocol 5
                return lambda content, dtype, shape, order: dtype.decode(content, shape, order)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and could run code")
