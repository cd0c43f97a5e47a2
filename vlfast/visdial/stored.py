"""Where each round's parts lie in a split. It imports no torch.

The table of rounds has some columns only if it needs them: where dialogs share an image, or rounds
have different numbers of options. These are the values without them.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.data.reader import Split


class StoredRounds:
    def __init__(self, split: Split) -> None:
        self.split, self.table = split, split.items["rounds"]
        self.options: int = split.manifest.details["options"]  # the most that a round has
        self.ragged = "option_count" in self.table
        self.option_counts = self._column("option_count", self.options)
        self.first_utterances = self._column("first_utterance", 0)

    @functools.cached_property
    def dialogs(self) -> Indices:
        """Of each round, an ascending number that those of one dialog share."""
        samples = self.table["sample"]
        if "first_utterance" not in self.table:
            return samples
        return np.append(
            0, (np.diff(samples) != 0) | (np.diff(self.first_utterances) != 0)
        ).cumsum()

    def relevance(self, items: Indices) -> NDArray[np.float32]:
        """[items, options] for dense rounds, in file order, and 0 beyond a round's options."""
        counts, starts = self.option_counts[items], self._column("first_relevance", 0)[items]
        rows = self.split.read_each(self.table["sample"][items], "relevance", starts, counts)
        relevance = np.zeros((len(items), self.options), np.float32)
        if rows:
            relevance[np.arange(self.options) < counts[:, None]] = np.concatenate(rows)
        return relevance

    def records(self, items: Indices) -> Callable[[int], dict[str, Any]]:
        """Gives the text of the dialog at a place in `items`."""
        read = functools.lru_cache(1)(self.split.read_json)

        def record(place: int) -> dict[str, Any]:
            item = items[place]
            whole = read(self.table["sample"].item(item))
            if "first_utterance" not in self.table:
                return whole
            return whole["dialogs"][self.table["dialog_number"][item] - 1]

        return record

    def _column(self, name: str, default: int) -> Indices:
        return self.table.get(name, np.broadcast_to(np.int32(default), len(self.table["sample"])))
