"""Names that load on first use, so that importing a package needs no torch."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, **homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, given the module that defines each name."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    return load


def lazily(address: str) -> Callable[..., Any]:
    """The function or class at MODULE:NAME, which is imported when it is called."""
    return lambda *given, **named: pkgutil.resolve_name(address)(*given, **named)
