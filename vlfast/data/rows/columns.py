"""Which of a file's columns hold a row's fields."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlfast.data.files.documents import listing
from vlfast.errors import InputError

LABELS = ("label", "label_index", "label_text")  # the last two say how to read "2"
FIELDS = ("id", "image", "caption", "history", "question", "options", *LABELS, "relevance")
REQUIRED = ("question", "options")
SPREAD = ("options", "relevance")  # lists that may have a column for each entry


def plain_name(column: object) -> str:
    """Headers are typed by hand, so case and outer spaces do not count."""
    return str(column).strip().casefold()


class Columns:
    """From NAME=THEIRS pairs, or a dict of them. A field that is not named keeps its own name.

    THEIRS may lead into an object, as choices.text, or be several columns, as A,B,C,D. If it
    is empty, no column holds the field.
    """

    def __init__(self, pairs: Sequence[str] | Mapping[str, str] = ()) -> None:
        if isinstance(pairs, Mapping):
            pairs = [f"{field}={theirs}" for field, theirs in pairs.items()]
        self.named: dict[str, list[str]] = {}
        for pair in pairs:
            field, sign, theirs = (part.strip() for part in pair.partition("="))
            names = [plain_name(n) for n in (theirs.split(",") if field in SPREAD else [theirs])]
            if sign and not theirs and field not in REQUIRED:
                names = []
            if field not in FIELDS or not all(names):
                raise InputError(
                    f"--columns takes NAME=THEIRS, such as options=choices, but got {pair!r}. "
                    f"NAME is one of {', '.join(FIELDS)}."
                )
            if field in self.named or len(set(names)) < len(names):
                raise InputError(f"--columns repeats a name in or before {pair!r}. Give each once.")
            self.named[field] = names
        taken = {name.partition(".")[0] for names in self.named.values() for name in names}
        if self.named.keys() & LABELS:
            taken.update(LABELS)
        self._sources = {field: [field] for field in FIELDS if field not in taken} | self.named

    def wants(self, column: str) -> bool:
        name = plain_name(column)
        return any(name in (n, n.partition(".")[0]) for own in self._sources.values() for n in own)

    def missing(self, record: Mapping[str, Any], labels: bool) -> set[str]:
        """The columns that were named, and that the record lacks. Labels may not count."""
        cells, unread = self._cells(record), () if labels else (*LABELS, "relevance")
        names = (name for field, own in self.named.items() if field not in unread for name in own)
        return {name for name in names if _find(cells, name) is ...}

    def take(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The record's values by field, without those that it lacks."""
        cells, values = self._cells(record), {}
        for field, names in self._sources.items():
            if len(names) > 1:
                values[field] = _filled([_find(cells, name) for name in names])
            elif names and (found := _find(cells, names[0])) is not ... and not is_empty(found):
                values[field] = found
        for field in REQUIRED:
            if field not in values:
                raise InputError(
                    f"It has no {field}, among the columns {listing(list(record))}. Fill that in, "
                    f"or name its column with --columns {field}=THEIRS"
                    + (", or several as options=A,B,C,D." if field in SPREAD else ".")
                )
        return values

    def _cells(self, record: Mapping[str, Any]) -> dict[str, Any]:
        cells = {plain_name(column): value for column, value in record.items()}
        if len(cells) < len(record):
            self.require_distinct(list(record))
        return cells

    def require_distinct(self, header: Sequence[str]) -> None:
        names = [plain_name(column) for column in header]
        for name in names:
            if names.count(name) > 1 and self.wants(name):
                raise InputError(f"Two columns are named {name}. Rename or remove one.")


def is_empty(value: object) -> bool:
    """pandas has NaN where a value is missing."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def _find(cells: Mapping[str, Any], name: str) -> Any:
    """Ellipsis if there is no such column."""
    outer, _, inner = name.partition(".")
    if inner and name not in cells and isinstance(held := cells.get(outer), Mapping):
        return _find({plain_name(key): value for key, value in held.items()}, inner)
    return cells.get(name, ...)


def _filled(values: Sequence[Any]) -> list[Any]:
    """A row with fewer entries leaves the last columns empty. An earlier gap keeps its place."""
    entries = ["" if value is ... or is_empty(value) else value for value in values]
    while entries and entries[-1] == "":
        entries.pop()
    return entries
