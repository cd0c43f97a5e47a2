"""Scores a split with one or more checkpoints."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine import ranks
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.engine.settings import Runtime
from vlfast.metrics import option_ranks
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.provenance import require_match
from vlfast.models.splitting import row_budget
from vlfast.visdial.rounds import Indices, RoundReader
from vlfast.visdial.scoring import measure, score_rounds
from vlfast.visdial.settings import InputSettings, LongDialogs
from vlfast.visdial.submission import write_ranks


def evaluate(
    checkpoints: Sequence[Checkpoint],
    split: Split,
    out: Path,
    runtime: Runtime,
    long_dialogs: LongDialogs = "truncate",
) -> dict[str, float]:
    """Writes scores.npz and ranks.json, and returns the metrics: none for a test split."""
    readers = []
    for checkpoint in checkpoints:
        require_match(checkpoint, split)
        inputs = InputSettings.of(checkpoint.inputs)
        readers.append(RoundReader(split, inputs, checkpoint.config, checkpoint.tokenizer))
    reader = readers[0]
    items = reader.select(True, long_dialogs)
    if split.manifest.details["built_options"]:
        say(f"{split.folder} has options that vlfast built: its metrics are not the benchmark's.")

    split.hold("relevance")
    each = [_score(*pair, items, runtime) for pair in zip(checkpoints, readers, strict=True)]
    scores = (each[0] if len(each) == 1 else _ensemble(each)).cpu().numpy()
    image_ids, round_ids = reader.table["image_id"][items], reader.table["round_id"][items]
    if ranks.first():
        np.savez(out / "scores.npz", scores=scores, image_id=image_ids, round_id=round_ids)
        write_ranks(out / "ranks.json", image_ids, round_ids, option_ranks(scores))

    answered = reader.table["gt_index"][items] >= 0
    return measure(scores[answered], reader, items[answered]) if answered.any() else {}


def _score(
    checkpoint: Checkpoint, reader: RoundReader, items: Indices, runtime: Runtime
) -> torch.Tensor:
    device = choose_device(runtime.device)
    dtype = compute_dtype(runtime.precision, device)
    model = checkpoint.scoring_model().compute_in(dtype).to(device)
    max_rows = runtime.max_rows or row_budget(model, dtype, training=False)
    return score_rounds(model, reader, items, max_rows, runtime.workers)


def _ensemble(scores: list[torch.Tensor]) -> torch.Tensor:
    """The log of the models' mean probability, each normalised over a round's options."""
    return torch.stack(scores).log_softmax(-1).logsumexp(0) - math.log(len(scores))
