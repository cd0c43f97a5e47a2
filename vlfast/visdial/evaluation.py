"""Scores a split with one or more checkpoints."""

import torch

from vlfast.arrays import Indices
from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine.settings import Runtime
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.provenance import require_match
from vlfast.models.scoring import load_checkpoints, scoring_models
from vlfast.scores import Measured
from vlfast.visdial.results import SMALL_MEMBERS, RoundScores
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.scoring import measure, score_rounds
from vlfast.visdial.settings import VisDialScoring


def evaluate(split: Split, settings: VisDialScoring) -> list[RoundScores]:
    checkpoints, readers = load_checkpoints(settings), []
    for checkpoint in checkpoints:
        require_match(checkpoint, split)
        readers.append(RoundReader.of(split, checkpoint))
    items = readers[0].select(True, settings.long_dialogs)
    if split.manifest.details["built_options"]:
        say(f"{split.folder} has options that vlfast built: its metrics are not the benchmark's.")

    split.hold(*SMALL_MEMBERS)
    each = (_score(*pair, items, settings) for pair in zip(checkpoints, readers, strict=True))
    return [RoundScores.of_split(scores.numpy(force=True), split, items) for scores in each]


def validation(scores: torch.Tensor, reader: RoundReader, items: Indices) -> Measured:
    """The metrics of `score_rounds`' result, with the scores for the run to keep."""
    return Measured(
        measure(scores, reader, items),
        lambda: RoundScores.of_split(scores.numpy(force=True), reader.split, items),
    )


def _score(
    checkpoint: Checkpoint, reader: RoundReader, items: Indices, runtime: Runtime
) -> torch.Tensor:
    (model,), max_rows = scoring_models([checkpoint], runtime)
    return score_rounds(model, reader, items, max_rows, runtime.workers)
