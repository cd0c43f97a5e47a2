"""Which readers the paths that a user gives call for."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlfast.data.features import lmdb, npy
from vlfast.data.features.base import Reader
from vlfast.data.features.h5 import H5
from vlfast.data.features.tsv import BottomUpTsv
from vlfast.errors import InputError

FORMATS = (
    "--features takes bottom-up TSV files, H5 files, LMDB folders, and folders of those or of one "
    ".npy or .npz file an image. Unpack an archive first."
)
READERS: dict[str, type[Reader[Any]]] = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), H5),
    **dict.fromkeys((".mdb", ".lmdb"), lmdb.Lmdb),
    **dict.fromkeys(npy.SUFFIXES, npy.NumpyFiles),
}
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z")
HOLDS_MANY = re.compile(r"[^.].*\.(tsv(\.\d+)?|h5|hdf5?|lmdb)", re.IGNORECASE)


def open_readers(paths: Sequence[Path]) -> list[Reader[Any]]:
    """A file that two paths lead to is read once."""
    return list({r.path.resolve(): r for path in paths for r in _readers(path)}.values())


def _readers(path: Path) -> Iterator[Reader[Any]]:
    if path.is_file():
        if path.suffix.lower() in ARCHIVES:
            raise InputError(f"{path} is an archive. {FORMATS}")
        yield READERS.get(path.suffix.lower(), BottomUpTsv)(path)
    elif (path / lmdb.DATA).is_file():
        yield lmdb.Lmdb(path / lmdb.DATA)
    else:
        if path.is_dir():
            yield npy.NumpyFiles(path)
            inside = path.iterdir()
        else:  # NAME.tsv stands for its parts, NAME.tsv.0 and on
            inside = path.parent.glob(f"{glob.escape(path.name)}.[0-9]*")
        parts = sorted(part for part in inside if HOLDS_MANY.fullmatch(part.name))
        if not (parts or path.is_dir()):
            raise InputError(f"{path} is not a file or a folder. {FORMATS}")
        for part in parts:
            yield from _readers(part)
