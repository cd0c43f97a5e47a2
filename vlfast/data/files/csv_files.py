"""Writes CSV in which users' text stays text, also in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# A signed whole number is no formula. Spreadsheets for East Asia also take the full-width signs.
FORMULA = re.compile(r"(?![+-][0-9]+\Z)\s*[=+@\uff1d\uff0b\uff0d\uff20-]")
SEPARATOR = re.compile(r"[;\t\r]")  # at which some spreadsheets start a cell, unless it is quoted


def csv_bytes(rows: Iterable[Sequence[str | float]]) -> bytes:
    """Text that would be run as a formula gets a leading apostrophe. All else is unchanged."""
    content = io.StringIO()
    plain = csv.writer(content, lineterminator="\n")
    quoted = csv.writer(content, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = [f"'{c}" if isinstance(c, str) and FORMULA.match(c) else c for c in row]
        splits = any(isinstance(cell, str) and SEPARATOR.search(cell) for cell in cells)
        (quoted if splits else plain).writerow(cells)
    return content.getvalue().encode()
