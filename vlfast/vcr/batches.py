"""Items to model inputs.

A split's small members are held as flat arrays, from which the host works out a batch's indices.
The embeddings and features are either flat arrays on the device too, or read for each batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.data.reader import Split
from vlfast.engine.loader import staging
from vlfast.models.packing import bucket
from vlfast.ops.lstm import Envelope, Packing
from vlfast.vcr.annotations import CHOICES, TASKS
from vlfast.vcr.checkpoint import Checkpoint
from vlfast.vcr.model_inputs import Inputs, Text, starts
from vlfast.vcr.settings import Subtask

SMALL_MEMBERS = ("json", *(f"{task}_{member}" for task in TASKS for member in ("tags", "table")))


def embedding_width(split: Split) -> int:
    return split.manifest.members["answer_embeddings"].row_shape[0]


@dataclass(frozen=True)
class Batch:
    texts: list[Text]
    tables: Tensor | None
    labels: Tensor  # [items]
    rows: Tensor  # of `features`, making the items' object tables
    # Both None where the reader's own are resident.
    embeddings: Tensor | None
    features: Tensor | None


class ItemReader:
    """`bucketed` adds filler so that batches take few distinct shapes, as CUDA graphs need."""

    def __init__(
        self, split: Split, task: Subtask, checkpoint: Checkpoint, bucketed: bool = False
    ) -> None:
        self.split, self.task, self.config = split, task, checkpoint.config
        self.table = {name: column.astype(np.int64) for name, column in split.items[task].items()}
        self.items = np.arange(len(self.table["sample"]))
        self.word_counts = self.table["lengths"].sum(1)
        self._row_counts = self.table["rows" if checkpoint.new_tags else "attribute_rows"]
        self._resident: tuple[Tensor, Tensor] | None = None

        split.hold(*SMALL_MEMBERS)
        samples = self.table["sample"]
        self._tags, firsts = self._read_all(f"{task}_tags")
        self._first_words = firsts[samples] + self.table["first_word"]
        self._table_rows, firsts = self._read_all(f"{task}_table")
        self._first_rows = firsts[samples] + self.table["first_row"]
        self._feature_counts = split.rows("features")
        self._first_features = starts(self._feature_counts)[samples]

        lengths = self._by_text(self.table["lengths"])
        self._envelopes = [Envelope(part) if bucketed else None for part in lengths]
        self._bucketed = bucketed

    @property
    def resident(self) -> bool:
        return self._resident is not None

    @property
    def resident_bytes(self) -> int:
        words = len(self._tags) * self.config.embedding_width
        return 2 * (words + int(self._feature_counts.sum()) * self.config.feature_width)

    def keep_on(self, device: torch.device) -> None:
        split, flat = self.split, {}
        for member in f"{self.task}_embeddings", "features":
            shape = int(split.rows(member).sum()), *split.manifest.members[member].row_shape
            flat[member] = torch.empty(shape, dtype=torch.float16, device=device)
        ends = dict.fromkeys(flat, 0)
        buffer = np.empty(0, np.float16)  # reused, since fresh pages cost more than the reads
        for group in split.sweep(np.arange(split.manifest.samples), f"load {split.folder.name}"):
            for member, rows in flat.items():
                counts = split.rows(member)[group]
                target = rows[ends[member] :][: counts.sum()]
                if target.numel() > len(buffer):
                    buffer = np.empty(2 * target.numel(), np.float16)
                part = buffer[: target.numel()].reshape(target.shape)
                split.gather(member, np.array(group), np.zeros_like(counts), counts, part)
                target.copy_(torch.from_numpy(part))
                ends[member] += len(part)
        embeddings, features = flat.values()
        self._resident = embeddings, features

    def tags(self, items: Indices) -> NDArray[np.int16]:
        """The items' words' table rows, back to back, with any new tags."""
        return self._tags[_ranges(self._first_words[items], self.word_counts[items])]

    def table_rows(self, items: Indices) -> tuple[Indices, Indices]:
        """The items' object tables back to back, as rows of their samples, and their lengths."""
        counts = self._row_counts[items]
        return self._table_rows[_ranges(self._first_rows[items], counts)].astype(np.int64), counts

    def batch(self, items: Indices, alike: Sequence[Indices] = ()) -> Batch:
        """On the host. Safe on several threads at once.

        With buckets, TAB-VCR's batches of the equally many items in `alike` get the same shapes.
        """
        lengths, (rows, counts) = self.table["lengths"][items], self.table_rows(items)
        first_rows = starts(counts)
        within = lengths.cumsum(1) - lengths
        stored = self._first_words[items]
        held = stored if self.resident else starts(self.word_counts[items])
        by_sequence = lengths, stored[:, None] + within, held[:, None] + within
        by_item = (np.repeat(values[:, None], 2 * CHOICES, 1) for values in (first_rows, counts))

        texts: list[Text] = []
        columns = map(self._by_text, (*by_sequence, *by_item))
        others = [self._by_text(self.table["lengths"][other]) for other in alike]
        for envelope, own, tag_at, word_at, first_row, count in zip(
            self._envelopes, *columns, strict=True
        ):
            packing, owners, positions = Packing.of(own, envelope, [o[len(texts)] for o in others])
            tags = self._tags[tag_at[owners] + positions]
            tags = first_row[owners] + tags * (tags < count[owners])  # a cut new tag reads as 0
            words = word_at[owners] + positions
            texts.append(Text(packing, torch.from_numpy(words), torch.from_numpy(tags)))

        tables = None
        if self.config.head == "r2c":
            places = np.arange(-(-counts.max() // 16) * 16 if self._bucketed else counts.max())
            tables = torch.from_numpy(
                np.where(places < counts[:, None], first_rows[:, None] + places, -1)
            )

        most = max(int(self._row_counts[other].sum()) for other in (items, *alike))
        size = bucket(most, 2) if self._bucketed else len(rows)
        embeddings = features = None
        if self.resident:
            rows += np.repeat(self._first_features[items], counts)
        else:
            samples, total = self.table["sample"][items], sum(len(text.words) for text in texts)
            spans = self.table["first_word"][items], self.word_counts[items]
            embeddings = self._gather(f"{self.task}_embeddings", samples, *spans, total)
            features = self._gather(
                "features", np.repeat(samples, counts), rows, np.ones_like(rows), size
            )
            rows = np.arange(len(rows))
        rows = np.pad(rows, (0, size - len(rows)), "edge")
        labels = torch.from_numpy(self.table["label"][items])
        return Batch(texts, tables, labels, torch.from_numpy(rows), embeddings, features)

    def inputs(self, batch: Batch) -> Inputs:
        """On the device, with no read from it."""
        embeddings, features = self._resident or (batch.embeddings, batch.features)
        assert embeddings is not None and features is not None
        return Inputs(embeddings, features.index_select(0, batch.rows), batch.texts, batch.tables)

    def _by_text(self, values: Indices) -> Indices:
        """From [items, 8] to [texts, sequences], in the model's order."""
        return values.reshape(-1, 2, CHOICES).swapaxes(0, 1).reshape(self.config.texts, -1)

    def _read_all(self, member: str) -> tuple[NDArray[Any], Indices]:
        parts = self.split.read_each(np.arange(self.split.manifest.samples), member)
        return np.concatenate(parts), starts(self.split.rows(member))

    def _gather(
        self, member: str, samples: Indices, firsts: Indices, counts: Indices, size: int
    ) -> Tensor:
        rows = staging((size, *self.split.manifest.members[member].row_shape), torch.float16)
        self.split.gather(member, samples, firsts, counts, rows.numpy())
        return rows


def _ranges(firsts: Indices, counts: Indices) -> Indices:
    return np.repeat(firsts - starts(counts), counts) + np.arange(counts.sum())
