"""The JSON of `--json`: a list of rows, each with the conditions that it was measured under."""

import json
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from benchmarks.report import CHART_TITLE, Row
from vlfast.data.files.saving import replacing
from vlfast.errors import InputError

Entry = dict[str, Any]
# A row replaces an earlier one only if these are the same, along with its name and its inputs.
SETTINGS = "device", "hardware", "threads", "precision", "kernels", "size", "data", "memory_cap_gb"


def entries(rows: list[Row], conditions: dict[str, Any]) -> list[Entry]:
    return [asdict(row) | {"ratio": row.ratio, "met": row.met} | conditions for row in rows]


def row_of(entry: Entry) -> Row:
    return Row(**{field.name: entry[field.name] for field in fields(Row) if field.name in entry})


def merge(old: list[Entry], new: list[Entry]) -> list[Entry]:
    def key(entry: Entry) -> tuple[object, ...]:
        return entry["name"], entry["sizes"].get("inputs"), *map(entry.get, SETTINGS)

    return list({key(entry): entry for entry in old + new}.values())


def read(path: Path) -> list[Entry]:
    """No file is an empty record."""
    return json.loads(path.read_bytes() or "[]") if path.exists() else []


def write(path: Path, text: str) -> None:
    with replacing(path.resolve()) as file:
        file.write(text.encode())


def is_record(content: bytes) -> bool:
    try:
        found = json.loads(content)
    except ValueError:
        return False
    needed = {"name", "unit", "value", "peer", "peer_value", "ratio", "met", "sizes"}
    return isinstance(found, list) and all(
        isinstance(entry, dict) and entry.keys() >= needed for entry in found
    )


def is_chart(content: bytes) -> bool:
    return content.startswith(b"<svg") and CHART_TITLE.partition("'")[0].encode() in content


def claim(path: Path, flag: str, is_ours: Callable[[bytes], bool]) -> None:
    """Before anything is timed, makes sure that writing the path will work and lose nothing."""
    if path.exists() and not (
        path.is_file() and (not path.stat().st_size or is_ours(path.read_bytes()))
    ):
        raise InputError(
            f"{path} exists, and {flag} did not write it, so it stays. Give {flag} another path."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
