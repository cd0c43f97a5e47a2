"""TAB-VCR: visual commonsense reasoning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlfast.vcr.checkpoint import load_model
    from vlfast.vcr.new_tags import find_new_tags

__all__ = ["find_new_tags", "load_model"]

_HOMES = {"find_new_tags": "vlfast.vcr.new_tags", "load_model": "vlfast.vcr.checkpoint"}


def __getattr__(name: str) -> Any:  # on first use, so that importing the package needs no torch
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
