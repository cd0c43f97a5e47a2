"""Scores a split with an answer model, a rationale model, or both."""

import csv
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine import ranks
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError
from vlfast.vcr.analysis import analyse, print_analysis, question_type
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.batches import SMALL_MEMBERS, ItemReader
from vlfast.vcr.checkpoint import Checkpoint, load_checkpoint
from vlfast.vcr.provenance import require_match
from vlfast.vcr.scoring import score_items
from vlfast.vcr.settings import ACCURACIES, Subtask

Scores = NDArray[np.float32]


def checkpoints_by_task(
    paths: Sequence[Path], subtask: Subtask | None = None, new_tags: bool | None = None
) -> dict[Subtask, Checkpoint]:
    """Ours know their task. Released files take the tasks that are left, the answer first."""
    if len(paths) > (1 if subtask else 2):
        raise InputError(
            f"There are {len(paths)} checkpoints. VCR takes an answer model and a rationale "
            "model, or one of them, and --subtask goes with one alone."
        )
    checkpoints = [load_checkpoint(path) for path in paths]
    known = [checkpoint.description.task for checkpoint in checkpoints]
    left = (task for task in ([subtask] if subtask else ACCURACIES) if task not in known)
    chosen: dict[Subtask, Checkpoint] = {}
    for checkpoint in checkpoints:
        own = checkpoint.description
        tagged = own.new_tags if new_tags is None else new_tags
        task = own.task or next(left)
        if checkpoint.released:
            say(
                f"{checkpoint.source} does not record its task, so its position decides: it is "
                f"the {task} model, {'with' if tagged else 'without'} new tags. --subtask and "
                "--new-tags change that."
            )
            checkpoint = replace(checkpoint, description=replace(own, new_tags=tagged))
        elif (subtask or task, tagged) != (task, own.new_tags):
            raise InputError(
                f"{checkpoint.source} is the {task} model, with new_tags {own.new_tags}. Drop "
                "--subtask and --new-tags, which describe released files."
            )
        if task in chosen:
            raise InputError(
                f"{chosen[task].source} and {checkpoint.source} are both {task} models. Give one "
                "answer model and one rationale model."
            )
        chosen[task] = checkpoint
    return {task: chosen[task] for task in ACCURACIES if task in chosen}


def evaluate(
    checkpoints: dict[Subtask, Checkpoint], split: Split, out: Path, runtime: Runtime
) -> dict[str, float]:
    """Writes scores.npz, analysis.json and leaderboard.csv. A test split has no metrics.

    All ranks score, and the first alone writes the files and has the metrics.
    """
    for checkpoint in checkpoints.values():
        require_match(checkpoint, split)
    device = choose_device(runtime.device)
    if ranks.first():
        out.mkdir(parents=True, exist_ok=True)
    split.hold(*SMALL_MEMBERS)
    questions = _questions(split)
    ids = [question["annot_id"] for question in questions]
    types = [question_type(question["tokens"]) for question in questions]
    answers = split.items["answer"]["label"]
    labelled = answers[0] >= 0

    scores, right, analyses = dict[str, Any](), {}, {}
    for task, checkpoint in checkpoints.items():
        model = checkpoint.model().compute_in(compute_dtype(runtime.precision, device))
        reader = ItemReader(split, task, checkpoint.description)  # one pass: nothing stays resident
        scores[task] = score_items(model.eval().to(device), reader, runtime)
        if not ranks.first():
            continue
        if labelled:
            right[task] = scores[task].argmax(1) == reader.table["label"]
        elif task == "rationale":
            scores[task] = scores[task].reshape(-1, CHOICES, CHOICES)
        analyses[task] = analyse(reader, types, right.get(task))
        print_analysis(task, analyses[task])
    if not ranks.first():
        return {}
    np.savez(out / "scores.npz", annot_id=ids, **scores)
    (out / "analysis.json").write_text(json.dumps(analyses, indent=2) + "\n")
    metrics = {ACCURACIES[task]: float(flags.mean()) for task, flags in right.items()}

    path = out / "leaderboard.csv"
    if len(scores) == 1:
        stale = f" {path} is from an earlier evaluation." if path.exists() else ""
        say(f"Q→AR and the leaderboard file need an answer and a rationale model.{stale}")
        return metrics
    rationales = scores["rationale"]
    if labelled:
        metrics["q_ar"] = float((right["answer"] & right["rationale"]).mean())
        rationales = np.zeros((len(ids), CHOICES, CHOICES), np.float32)
        rationales[np.arange(len(ids)), answers] = scores["rationale"]
        say(f"In {path}, rationales are scored under the true answer. The other columns hold 0.25.")
    else:
        say(f"{split.folder} has no labels. Submit {path} to the VCR leaderboard.")
    _write_leaderboard(path, ids, scores["answer"], rationales)
    return metrics


def _write_leaderboard(path: Path, ids: list[str], answers: Scores, rationales: Scores) -> None:
    """From logits [questions, 4] and [questions, assumed answer, 4]."""
    logits = torch.from_numpy(np.concatenate([answers[:, None], rationales], 1))
    rows = logits.double().softmax(2).flatten(1).tolist()
    groups = ["answer", *(f"rationale_conditioned_on_a{a}" for a in range(CHOICES))]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["annot_id", *(f"{group}_{i}" for group in groups for i in range(CHOICES))])
        writer.writerows([name, *row] for name, row in zip(ids, rows, strict=True))


def _questions(split: Split) -> list[dict[str, Any]]:
    records = (split.read_json(sample)["questions"] for sample in range(split.manifest.samples))
    return sorted((q for record in records for q in record), key=lambda q: q["question"])
