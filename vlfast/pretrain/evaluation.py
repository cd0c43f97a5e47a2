"""Scores a split of captions or questions with checkpoints."""

import json
from collections.abc import Sequence

from vlfast.data.reader import Split
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.scoring import scoring_models
from vlfast.pretrain import cc, vqa
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.settings import CC, VQA
from vlfast.scores import ANSWERS, SCORES, Files, npz_bytes


def evaluate(
    checkpoints: Sequence[Checkpoint],
    split: Split,
    runtime: Runtime,
    weights: Sequence[float] = (),
) -> tuple[dict[str, float], Files]:
    """The metrics, of which a test split has none, and VQA's scores.npz and answers.json."""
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
        return cc.measure(model, reader, max_rows, runtime.workers), {}

    answers, *others = (vqa.head_answers(checkpoint, split) for checkpoint in checkpoints)
    if any(other != answers for other in others):
        raise InputError("The checkpoints have different answers. Evaluate them one at a time.")
    models, max_rows = scoring_models(checkpoints, runtime)
    members = list(zip(models, readers, weights or [1.0] * len(models), strict=True))
    chosen = vqa.choose(members, max_rows, runtime.workers)
    ids, labelled = reader.table["question_id"], "votes" in reader.table
    accuracy = {"accuracy": vqa.accuracies(reader, chosen)} if labelled else {}
    pairs = zip(ids.tolist(), chosen.tolist(), strict=True)
    submission = [{"question_id": one, "answer": answers[label]} for one, label in pairs]
    files = {
        SCORES: npz_bytes(VQA, question_id=ids, answer=chosen, **accuracy),
        ANSWERS: json.dumps(submission).encode() + b"\n",
    }
    return vqa.measure(reader, chosen) if labelled else {}, files
