"""Checks every byte of a data set against its manifests."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from vlfast.console import progress
from vlfast.data.files import file_sha256, listing
from vlfast.data.journal import Partial
from vlfast.data.manifest import INDEX, MANIFEST, SHARD_AGAIN, Manifest, Member, shard_name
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


def file_problem(path: Path, sha256: str, size: int | None = None) -> str | None:
    try:
        if size not in (None, found := path.stat().st_size):
            return f"{path} has {found:,} bytes, but its manifest says {size:,}."
        if file_sha256(path) != sha256:
            return f"{path} does not have the SHA-256 that its manifest gives."
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}."
    return None


def _unfinished(data_dir: Path, name: str) -> str:
    partial = Partial(data_dir, name)
    return (
        f"The conversion of {data_dir / name} is unfinished, with {len(partial.read()[1])} shards "
        f"done. Unless it is still running, repeat its command or delete {partial.folder}."
    )


def _split_problems(folder: Path) -> Iterator[str]:
    try:
        manifest = Manifest.read(folder)
    except InputError as error:
        yield str(error).removesuffix(SHARD_AGAIN).strip()
        return
    counts = [shard.samples for shard in manifest.shards]
    if sum(counts) != manifest.samples or min(counts, default=0) < 0:
        yield f"{folder / MANIFEST} counts {manifest.samples:,} samples, but its shards do not."
    elif problem := file_problem(folder / INDEX, manifest.index_sha256):
        yield problem
    else:
        index = safetensors.numpy.load_file(folder / INDEX)
        for problem in *_span_problems(index, manifest), *_table_problems(index, manifest):
            yield f"{folder / INDEX} {problem}."
    with progress(f"Verifying {folder.name}", len(counts), "shards") as advance:
        for number, shard in enumerate(manifest.shards):
            if problem := file_problem(folder / shard_name(number), shard.sha256, shard.size):
                yield problem
            advance()


def _span_problems(index: dict[str, NDArray[Any]], manifest: Manifest) -> Iterator[str]:
    shards = np.repeat(np.arange(len(manifest.shards)), [s.samples for s in manifest.shards])
    sizes = np.array([shard.size for shard in manifest.shards], np.float64)[shards]
    for name, member in (manifest.members | {"json": Member("u1", ())}).items():
        spans = index.get(f"spans/{name}", np.empty((0, 2)))
        if spans.shape != (manifest.samples, 2):
            yield f"does not have one span of {name} a sample"
            continue
        try:
            row_bytes = np.dtype(member.dtype).itemsize * math.prod(member.row_shape)
        except TypeError:
            yield f"has spans of {name}, whose type in {MANIFEST}, {member.dtype!r}, is unknown"
            continue
        starts, rows = spans.T.astype(np.float64)  # exact to 8 PB, and never wraps around
        outside = (starts < 0) | (rows < 0) | (starts + rows * row_bytes > sizes)
        if outside.any():
            sample = outside.argmax()
            yield f"puts {name} of sample {sample} outside {shard_name(shards[sample])}"


def _table_problems(index: dict[str, NDArray[Any]], manifest: Manifest) -> Iterator[str]:
    for table, count in manifest.items.items():
        samples = index.get(f"items/{table}/sample")
        columns = [values for key, values in index.items() if key.startswith(f"items/{table}/")]
        if samples is None or any(column.shape[:1] != (count,) for column in columns):
            yield f"does not have the {count:,} rows of the table {table}"
        elif ((samples < 0) | (samples >= manifest.samples)).any():
            yield f"has rows in the table {table} that name no sample"
