"""The records of a file of rows, one at a time, each with the place that a message names."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from vlfast.data.files.documents import decode_json, opened, read_json_lines
from vlfast.data.rows.columns import Columns
from vlfast.errors import InputError
from vlfast.extras import needs_extra

Records = Iterator[tuple[str, Any]]

DELIMITERS = ",;\t"  # spreadsheets use semicolons where the comma is the decimal mark
SEPARATOR_HINT = re.compile(r"sep=.\n")  # a first line for Excel
HEADER_CHARACTERS = 10_000  # that show the separator; csv refuses far longer cells
PARQUET_BATCH = 1024


def records(path: Path, columns: Columns) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in FORMATS:
        raise InputError(
            f"The name of {path} does not tell its format. It must end in {', '.join(FORMATS)}, "
            "and then in .gz if it is gzipped. Save a workbook as CSV UTF-8."
        )
    return FORMATS[suffix](path, columns)


def _json_lines(path: Path, columns: Columns) -> Records:
    for number, record in read_json_lines(path, Any, ""):
        yield f"{path}, line {number}", record


def _json_list(path: Path, columns: Columns) -> Records:
    """The text is held whole, and parsed a row at a time."""
    with opened(path) as file:
        content = file.read()
    if content.removeprefix(codecs.BOM_UTF8).lstrip()[:1] == b"{":
        raise InputError(
            f"{path} starts with an object, not a list of rows. If it has a row on each line, end "
            "its name in .jsonl. Otherwise save the list alone."
        )
    line, start = 1, 0
    rows = decode_json(content, list[msgspec.Raw], str(path), "It must be a list of rows.")
    for number, text in enumerate(map(bytes, rows), 1):
        found = content.index(text, start)
        line += content.count(b"\n", start, found)
        where = f"{path}, line {line}, row {number}"
        yield where, decode_json(text, Any, where, "")
        line, start = line + text.count(b"\n"), found + len(text)


def _csv(path: Path, columns: Columns) -> Records:
    lines = _cells(path)
    where, header = next(lines, ("", []))
    try:
        columns.require_distinct(header)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if header and not any(map(columns.wants, header)):
        raise InputError(
            f"{where} must name the columns, such as question and options, but holds "
            f"{', '.join(header)[:200]!r}. Remove any lines above the names, or say which column "
            "is which with --columns NAME=THEIRS."
        )
    named = max((place + 1 for place, name in enumerate(header) if name.strip()), default=0)
    for where, cells in lines:
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}. Give every row "
                "all its cells, and put double quotes around one that holds a separator or a "
                "line break."
            )
        if cells != header:  # as where files were joined
            yield where, dict(zip(header, cells, strict=False))


def _cells(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Of each row that is not empty."""
    with opened(path) as file:
        lines = _decoded(path, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"))  # type: ignore[type-var]
        top = []  # up to the header
        for line in lines:
            top.append("\n" if SEPARATOR_HINT.fullmatch(line) else line)
            if top[-1].strip(DELIMITERS + " \n"):
                break
        header = "".join(top[-1:])[:HEADER_CHARACTERS]
        names = {d: next(csv.reader([header], delimiter=d)) for d in DELIMITERS}
        delimiter = max(DELIMITERS, key=lambda d: len(names[d]))
        # Only in a file that is typed that way are spaces after a separator not part of the cell.
        spaced = all(name.startswith(" ") for name in names[delimiter][1:])
        reader = csv.reader(
            itertools.chain(top, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
        )
        start = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield f"{path}, line {start}", cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {start} is not valid CSV: {error}. Close every quoted cell, and "
                'write a quote within one as "".'
            ) from None


def _decoded(path: Path, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        try:
            line.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"{path}, line {number} is not UTF-8. Save the file as CSV UTF-8."
            ) from None
        yield line


def _parquet(path: Path, columns: Columns) -> Records:
    with needs_extra("formats", f"Reading {path}"):
        import pyarrow
        from pyarrow import parquet
    with opened(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            unread = dict.fromkeys(table.schema_arrow.names)  # which a message still lists
            wanted = [name for name in unread if columns.wants(name)]
            batches = table.iter_batches(PARQUET_BATCH, columns=wanted, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, record in enumerate(rows, 1):
                yield f"{path}, row {number}", unread | record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is not a complete Parquet file ({error}). Fetch or save it again."
            ) from None


FORMATS: dict[str, Callable[[Path, Columns], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_list,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
