"""VisDial-BERT: ranks the candidate answers of a round of visual dialog."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlfast.data.regions import Regions
    from vlfast.visdial.ranker import Ranker

__all__ = ["Ranker", "Regions"]

_HOMES = {"Ranker": "vlfast.visdial.ranker", "Regions": "vlfast.data.regions"}


def __getattr__(name: str) -> Any:  # on first use, so that importing the package needs no torch
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
