"""Scores a split of captions or questions with checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path

from vlfast.console import say
from vlfast.data.files.saving import json_bytes
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.models.scoring import load_checkpoints, scoring_models
from vlfast.models.settings import Scoring
from vlfast.pretrain import cc, vqa
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.settings import VQA
from vlfast.scores import ANSWERS, METRICS, SCORES, Files, Outcome, npz_bytes


@dataclass(frozen=True)
class StageOutcome(Outcome):
    measured: dict[str, float]  # a test split has none
    others: Files
    split: Split

    def metrics(self) -> dict[str, float]:
        return self.measured

    def files(self) -> Files:
        return self.others | {METRICS: json_bytes(self.measured)}

    def explain(self, out: Path) -> None:
        if not self.measured:
            say(f"{self.split.folder} has no true answers. Submit {out / ANSWERS} to EvalAI.")


def evaluate_cc(split: Split, settings: Scoring) -> list[StageOutcome]:
    only, *others = load_checkpoints(settings)
    reader = SentenceReader(split, only)
    if others:
        raise InputError("Conceptual Captions has no ensembles. Give one --checkpoint.")
    lacking = {"word_head.bias", "region_head.decoder.bias"} - only.weights.keys()
    if lacking and not only.change:
        raise InputError(
            f"{only.source} lacks {', '.join(sorted(lacking))}. Train from it with --init."
        )
    (model,), max_rows = scoring_models([only], settings)
    return [StageOutcome(cc.measure(model, reader, max_rows, settings.workers), {}, split)]


def evaluate_vqa(split: Split, settings: Scoring) -> list[StageOutcome]:
    checkpoints = load_checkpoints(settings)
    readers = [SentenceReader(split, checkpoint) for checkpoint in checkpoints]
    reader = readers[0]
    answers, *others = (vqa.head_answers(checkpoint, split) for checkpoint in checkpoints)
    if any(other != answers for other in others):
        raise InputError("The checkpoints have different answers. Evaluate them one at a time.")
    models, max_rows = scoring_models(checkpoints, settings)
    members = list(zip(models, readers, settings.weights or [1.0] * len(models), strict=True))
    chosen = vqa.choose(members, max_rows, settings.workers)
    ids, labelled = reader.table["question_id"], "votes" in reader.table
    accuracy = {"accuracy": vqa.accuracies(reader, chosen)} if labelled else {}
    pairs = zip(ids.tolist(), chosen.tolist(), strict=True)
    submission = [{"question_id": one, "answer": answers[label]} for one, label in pairs]
    files = {
        SCORES: npz_bytes(VQA, question_id=ids, answer=chosen, **accuracy),
        ANSWERS: json.dumps(submission).encode() + b"\n",
    }
    return [StageOutcome(vqa.measure(reader, chosen) if labelled else {}, files, split)]
