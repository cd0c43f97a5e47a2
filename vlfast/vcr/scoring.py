"""Scores the four responses of many items."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.engine.scoring import score_groups
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.batches import ItemReader
from vlfast.vcr.model import Model
from vlfast.vcr.model_inputs import Inputs

# Words in a batch. On a GPU a recurrence's launches then count for little, at about 2 GB.
BATCH_WORDS = {"cuda": 65_536, "cpu": 4096}


def score_items(model: Model, reader: ItemReader, runtime: Runtime) -> NDArray[np.float32]:
    """Logits [items, 4], in file order. The model must be in evaluation mode."""
    split, samples = reader.split, reader.table["sample"]
    items = np.argsort(split.sample_shards[samples], kind="stable")  # to read each shard once
    groups, build, inputs = _batches(model, reader, items, runtime.max_rows)
    logits = score_groups(
        groups,
        build,
        lambda batch: model(inputs(batch)).view(-1, CHOICES),
        model.device,
        runtime.workers,
        f"score {reader.task}",
        "questions",
        None if reader.resident else (split, samples),
    )
    scores = logits.float().cpu().numpy()[items.argsort()]

    if len(broken := np.flatnonzero(~np.isfinite(scores).all(1))):
        sample, number = (reader.table[name][broken[0]] for name in ("sample", "question"))
        records = split.read_json(sample)["questions"]
        name = next(record["annot_id"] for record in records if record["question"] == number)
        raise InputError(
            f"The {reader.task} model scored NaN or infinity in {len(broken)} items of "
            f"{reader.split.folder}, first for question {name}. Its weights or those embeddings "
            "are damaged; use another checkpoint, or shard again."
        )
    return scores


def _batches(
    model: Model, reader: ItemReader, items: Indices, max_rows: int | None
) -> tuple[list[Indices], Callable[[Indices], Any], Callable[[Any], Inputs]]:
    """The groups of items, what builds one on the host, and what finishes it on the device."""
    if model.cnn:
        from vlfast.vcr.cnn.batches import CnnReader

        own = CnnReader(reader)
        return own.groups(items, max_rows), own.batch, lambda batch: own.inputs(model, batch)[0]
    words = max_rows or BATCH_WORDS[model.device.type]
    places = (reader.word_counts[items].cumsum() - 1) // words
    return np.split(items, np.flatnonzero(np.diff(places)) + 1), reader.batch, reader.inputs
