"""vlfast: a fast training engine for VisDial-BERT and TAB-VCR."""

import importlib
import pkgutil
from typing import Any

# A checkout shadows the installed package when Python starts in it, and has no compiled _C.
__path__ = pkgutil.extend_path(__path__, __name__)


def __getattr__(name: str) -> Any:
    if name == "fit":
        return pkgutil.resolve_name("vlfast.fitting:fit")
    if name in ("metrics", "vcr", "visdial"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
