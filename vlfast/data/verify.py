"""Checks every byte of a data set against its manifests."""

from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import numpy as np

from vlfast.console import progress
from vlfast.data.checksums import Checksums
from vlfast.data.files.documents import file_sha256, listing
from vlfast.data.index import CHECKSUMS, index_problems, map_index
from vlfast.data.manifest import INDEX, MANIFEST, SHARD_AGAIN, Manifest, Shard, shard_name
from vlfast.data.partial import Partial
from vlfast.data.shard_files import WRONG_SHA256, size_problem
from vlfast.errors import InputError


def find_splits(data_dir: Path, only: str | None) -> tuple[list[str], list[str]]:
    """The names of the splits, even damaged ones, and a line on each unfinished conversion."""
    if (data_dir / MANIFEST).is_file():
        raise InputError(f"{data_dir} is a single split. Name the folder above it.")
    files = (
        path for name in (MANIFEST, INDEX, "shard-*.tar") for path in data_dir.glob(f"*/{name}")
    )
    present = sorted({path.parent.name for path in files if path.parent.name[0] != "."})
    names, begun = (
        [name for name in found if only in (None, name)]
        for found in (present, Partial.names(data_dir))
    )
    if not names and not begun:
        state = f"has no split {only!r}, only {listing(present)}" if present else "has no splits"
        raise InputError(
            f"{data_dir} {state if data_dir.is_dir() else 'is not a folder'}. Name the folder "
            "that was --out when sharding."
        )
    return names, [_unfinished(data_dir, name) for name in begun]


def verify_splits(data_dir: Path, only: str | None = None) -> None:
    """Prints a line for each split, and raises an error that lists whatever is wrong."""
    names, problems = find_splits(data_dir, only)
    damaged = []
    for name in names:
        found = list(_split_problems(data_dir / name))
        print(f"{data_dir / name}: {'damaged' if found else 'ok'}")
        damaged += found
    if damaged:
        problems += [*damaged, SHARD_AGAIN]
    if problems:
        raise InputError("\n  ".join([f"{data_dir} did not pass.", *problems]))


def check_shard(path: Path, shard: Shard) -> Checksums | str:
    """The shard's checksums if it is as its manifest says, or else what is wrong."""
    try:
        with path.open("rb") as file:
            if problem := size_problem(path, shard):
                return problem
            checksums = Checksums.of_file(file.fileno())
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}."
    return checksums if checksums.sha256 == shard.sha256 else f"{path} {WRONG_SHA256}"


def _unfinished(data_dir: Path, name: str) -> str:
    partial = Partial(data_dir, name)
    done = len(partial.journal.read()[1])
    return (
        f"The conversion of {data_dir / name} is unfinished, with {done} shards done. "
        f"Unless it is still running, repeat its command or delete {partial.folder}."
    )


def _split_problems(folder: Path) -> Iterator[str]:
    try:
        manifest = Manifest.read(folder)
    except InputError as error:
        yield str(error)
        return
    index, pages = {}, []
    if not (path := folder / INDEX).is_file():
        yield f"{path} is missing."
    elif file_sha256(path) != manifest.index_sha256:
        yield f"{path} {WRONG_SHA256}"
    else:
        with FileIO(path) as file:
            index = map_index(file)
        yield from (f"{path} {problem}." for problem in index_problems(index, manifest))
    with progress(f"Verifying {folder.name}", len(manifest.shards), "shards") as advance:
        for number, shard in enumerate(manifest.shards):
            if isinstance(found := check_shard(folder / shard_name(number), shard), str):
                yield found
            else:
                pages.append(found.pages)
            advance()
    comparable = CHECKSUMS in index and 0 < len(pages) == len(manifest.shards)
    if comparable and not np.array_equal(index[CHECKSUMS], np.concatenate(pages)):
        yield f"{path} does not have the checksums of the shards' pages."
