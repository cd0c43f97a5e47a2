"""Describes a data set from its manifests and indexes, without reading the shards."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from vlfast.data.files.documents import listing
from vlfast.data.reader import Split
from vlfast.data.verify import find_splits


def summarise(data_dir: Path, only: str | None = None) -> None:
    names, unfinished = find_splits(data_dir, only)
    for line in unfinished:
        print(line, end="\n\n")
    for name in names:
        print(data_dir / name, *_describe(Split(data_dir, name)), sep="\n  ", end="\n\n")


def _describe(split: Split) -> Iterator[str]:
    manifest = split.manifest
    size = decimal(sum(shard.size for shard in manifest.shards))
    facts = {
        "method": manifest.method,
        "samples": f"{manifest.samples:,}",
        "shards": f"{len(manifest.shards):,}, {size} in all",
        "tokenizer": f"{manifest.tokenizer} (vocabulary {manifest.vocabulary_hash[:12]})",
        "feature_source": manifest.feature_source,
        **manifest.details,
    }
    for name, value in facts.items():
        yield f"{name}: {_text(value)}"
    members = {
        f"{name} {np.dtype(member.dtype)} [{', '.join(map(str, ['rows', *member.row_shape]))}]": (
            split.rows(name)
        )
        for name, member in manifest.members.items()
    }
    yield from _statistics("rows a sample", members)
    for table, count in manifest.items.items():
        yield from _statistics(f"table {table}: {count:,} items", split.items[table])


def _text(value: Any) -> str:
    if isinstance(value, list):
        return listing([repr(inner) for inner in value], 5) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(inner)}" for name, inner in value.items()) or "none"
    return f"{value:.3g}" if isinstance(value, float) else "none" if value is None else str(value)


def _statistics(title: str, columns: Mapping[str, NDArray[Any]]) -> Iterator[str]:
    def line(label: str, cells: list[str]) -> str:
        return f"{label:42}" + "".join(f" {cell:>10}" for cell in cells)

    yield line(title, ["least", "median", "95%", "most", "mean"])
    for name, values in sorted(columns.items()):
        if values.size:
            marks = np.quantile(values, [0, 0.5, 0.95, 1], method="inverted_cdf")
            yield line(f"  {name}", [*map(str, marks), f"{values.mean():.2f}"])
