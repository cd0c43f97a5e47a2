"""Scores a split of captions or questions with checkpoints."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.data.saving import replacing
from vlfast.engine import ranks
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.scoring import scoring_models
from vlfast.pretrain import cc, vqa
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.settings import CC, VQA
from vlfast.scores import FORMAT_VERSION, SCORES


def evaluate(
    checkpoints: Sequence[Checkpoint],
    split: Split,
    out: Path,
    runtime: Runtime,
    weights: Sequence[float] = (),
) -> dict[str, float]:
    """For VQA it also writes scores.npz and answers.json. A test split has no metrics."""
    readers = [SentenceReader(split, checkpoint) for checkpoint in checkpoints]
    reader = readers[0]
    if split.manifest.method == CC:
        if len(checkpoints) > 1:
            raise InputError("Conceptual Captions has no ensembles. Give one --checkpoint.")
        (only,) = checkpoints
        lacking = {"word_head.bias", "region_head.decoder.bias"} - only.weights.keys()
        if lacking and not only.change:
            raise InputError(
                f"{only.source} lacks {', '.join(sorted(lacking))}. Train from it with --init."
            )
        (model,), max_rows = scoring_models(checkpoints, runtime)
        return cc.measure(model, reader, max_rows, runtime.workers)

    answers, *others = (vqa.head_answers(checkpoint, split) for checkpoint in checkpoints)
    if any(other != answers for other in others):
        raise InputError("The checkpoints have different answers. Evaluate them one at a time.")
    models, max_rows = scoring_models(checkpoints, runtime)
    members = list(zip(models, readers, weights or [1.0] * len(models), strict=True))
    chosen = vqa.choose(members, max_rows, runtime.workers)
    ids, labelled = reader.table["question_id"], "votes" in reader.table
    if ranks.first():
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "method": VQA}
        if labelled:
            arrays["accuracy"] = vqa.accuracies(reader, chosen)
        with replacing(out / SCORES) as file:
            np.savez(file, question_id=ids, answer=chosen, **arrays)
        pairs = zip(ids.tolist(), chosen.tolist(), strict=True)
        submission = [{"question_id": one, "answer": answers[label]} for one, label in pairs]
        (out / "answers.json").write_text(json.dumps(submission) + "\n")
    if not labelled:
        say(f"{split.folder} has no true answers. Submit {out / 'answers.json'} to EvalAI.")
    return vqa.measure(reader, chosen) if labelled else {}
