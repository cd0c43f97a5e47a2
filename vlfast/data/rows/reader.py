"""Reads a file of rows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vlfast.console import say
from vlfast.data.files.documents import listing
from vlfast.data.rows.columns import Columns
from vlfast.data.rows.formats import records
from vlfast.data.rows.labels import AmbiguousLabel, readings
from vlfast.data.rows.row import Row, as_list
from vlfast.errors import InputError

EVIDENCE = 20  # rows that must show how a column's labels are meant


def read_rows(
    path: str | Path, columns: Sequence[str] | Mapping[str, str] = (), labels: bool = True
) -> Iterator[Row]:
    """The rows in order. A bad one raises InputError when its turn comes.

    `columns` are as `Columns` takes them. Without `labels`, those and relevance are left out.
    """
    path, names = Path(path), Columns(columns)
    _require_columns(path, names, labels)
    return _rows(path, names, "label" if labels else None)


def _rows(path: Path, columns: Columns, labels: str | None) -> Iterator[Row]:
    for number, (where, record) in enumerate(records(path, columns), 1):
        try:
            row = Row.from_dict(record, number, where, columns, labels)
        except AmbiguousLabel:
            if not (labels := _kind_of_labels(path, columns)):
                raise
            meaning = "an option's place" if labels == "label_index" else "an option's text"
            say(f"{where}: The label is read as {meaning}, like every clear label in the file.")
            row = Row.from_dict(record, number, where, columns, labels)
        yield row


def _require_columns(path: Path, columns: Columns, labels: bool) -> None:
    """A row may lack an optional field, so a mistyped name shows only in the file as a whole."""
    missing: set[str] | None = None
    first: list[str] = []
    for _, record in records(path, columns):
        if not isinstance(record, Mapping):
            return  # which reading it reports
        with suppress(InputError):  # likewise
            lacks, first = columns.missing(record, labels), first or list(record)
            missing = lacks if missing is None else missing & lacks
        if not missing:
            return
    if missing is None:
        raise InputError(f"{path} has no rows. Check that it is the right file.")
    raise InputError(
        f"--columns names {listing(sorted(missing))}, which no row of {path} has. Its columns are "
        f"{listing(first, 40)}."
    )


def _kind_of_labels(path: Path, columns: Columns) -> str | None:
    """label_index or label_text, if many labels can only be that, and none only the other."""
    kinds = Counter[str]()
    for _, record in records(path, columns):
        with suppress(InputError, KeyError, AttributeError):  # a bad or unlabelled row
            values = columns.take(record)
            if len(found := readings(values["label"], as_list("options", values["options"]))) == 1:
                kinds.update(found.keys())
    return next(iter(kinds)) if len(kinds) == 1 and kinds.total() >= EVIDENCE else None
