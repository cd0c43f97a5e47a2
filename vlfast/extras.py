"""Optional dependencies, which only the features that need them import."""

from collections.abc import Iterator
from contextlib import contextmanager

from vlfast.errors import InputError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Names the extra to install when an import in the block fails.

    with needs_extra("formats", f"Reading {path}"):
        import h5py
    """
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs a package that is missing ({error}). Run "
            f"`pip install '.[{extra}]'` in vlfast's checkout."
        ) from None
