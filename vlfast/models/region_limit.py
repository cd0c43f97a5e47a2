"""How many rows of an image a model reads. It reads them all, unless someone set a limit.

A limit counts the whole-image row. In a checkpoint's inputs, None is no limit. A released file
has no entry at all, and gets that of its authors' code.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlfast.console import say_once
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint

KEY = "max_regions"
PUBLISHED_ROWS = 101  # the most in bottom-up's files, which the authors' limits were meant for


def most_rows(split: Split) -> int:
    return int(split.rows("boxes").max(initial=0)) if "boxes" in split.manifest.members else 0


def with_max_regions(checkpoint: Checkpoint, limit: int | None) -> Checkpoint:
    """With the user's limit, if any, in place of its own."""
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise InputError(f"--max-regions, or max_regions, must be at least 1, not {limit!r}.")
    return replace(checkpoint, max_regions=limit)


class RegionLimit:
    """`recorded` are the checkpoint's inputs for one method, whose authors read `paper` rows."""

    def __init__(
        self, checkpoint: Checkpoint, recorded: Mapping[str, Any], paper: int | None
    ) -> None:
        self.rows: int | None = checkpoint.max_regions or recorded.get(KEY, paper)
        self._given, self._recorded = bool(checkpoint.max_regions), KEY in recorded
        self._source = checkpoint.source

    def check(self, rows: int, where: object) -> None:
        """Before images of up to `rows` rows are cut to the limit."""
        if self._given or self.rows is None or rows <= self.rows:
            return
        if not self._recorded and rows > PUBLISHED_ROWS:
            raise InputError(
                f"There are up to {rows - 1} regions an image in {where}, but {self._source} was "
                f"made for {self.rows - 1}. Choose with --max-regions, or max_regions in Python: "
                f"{rows} reads them all, and {self.rows} drops the rest."
            )
        say_once(
            f"The model reads only an image's first {self.rows - 1} regions, and there are more in "
            f"{where}. --max-regions, or max_regions in Python, sets that limit."
        )
