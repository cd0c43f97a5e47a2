"""Scores a split with answer models, rationale models, or both."""

from dataclasses import replace

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine.device import choose_device, compute_dtype, quantised_format
from vlfast.errors import InputError
from vlfast.scores import Array, Measured
from vlfast.vcr.batches import ItemReader
from vlfast.vcr.checkpoint import Checkpoint, load_checkpoint
from vlfast.vcr.provenance import require_match
from vlfast.vcr.results import QuestionScores
from vlfast.vcr.scoring import score_items
from vlfast.vcr.settings import ACCURACIES, Subtask, VcrScoring


def evaluate(split: Split, settings: VcrScoring) -> list[QuestionScores]:
    if settings.max_regions is not None:
        raise InputError("VCR's models read the objects that are tagged. Drop --max-regions.")
    checkpoints = _with_tasks(settings)
    for _, checkpoint in checkpoints:
        require_match(checkpoint, split)
    device, each = choose_device(settings.device), []
    types = compute_dtype(settings.precision, device), quantised_format(settings.precision, device)
    for task, checkpoint in checkpoints:
        model = checkpoint.model().compute_in(*types)
        reader = ItemReader(split, task, checkpoint)  # one pass: nothing stays resident
        logits = score_items(model.eval().to(device), reader, settings)
        each.append(QuestionScores.of(logits, reader))
    return each


def _with_tasks(settings: VcrScoring) -> list[tuple[Subtask, Checkpoint]]:
    """Ours know their task. Released files take `subtask`, or the tasks left, the answer first."""
    subtask, new_tags = settings.subtask, settings.new_tags
    checkpoints = [load_checkpoint(path, settings.recipe) for path in settings.checkpoint]
    known = [checkpoint.task for checkpoint in checkpoints]
    left = (task for task in ACCURACIES if task not in known)
    chosen = []
    for checkpoint in checkpoints:
        tagged = checkpoint.new_tags if new_tags is None else new_tags
        task = checkpoint.task or subtask or next(left, None)
        if task is None:
            raise InputError(
                f"{checkpoint.source} does not record its task, and both have a model already. "
                "Evaluate each task's models with --subtask, and join the results with --scores."
            )
        if checkpoint.released:
            say(
                f"{checkpoint.source} does not record its task: it is taken for the {task} model, "
                f"{'with' if tagged else 'without'} new tags. Its position, --subtask and "
                "--new-tags decide that."
            )
            checkpoint = replace(checkpoint, new_tags=tagged)
        elif (subtask or task, tagged) != (task, checkpoint.new_tags):
            raise InputError(
                f"{checkpoint.source} is the {task} model, with new_tags {checkpoint.new_tags}. "
                "Drop --subtask and --new-tags, which describe released files."
            )
        chosen.append((task, checkpoint))
    return chosen


def validation(logits: Array, reader: ItemReader) -> Measured:
    """The accuracy of `score_items`' result, with the scores for the run to keep."""
    accuracy = float((logits.argmax(1) == reader.table["label"]).mean())
    return Measured({ACCURACIES[reader.task]: accuracy}, lambda: QuestionScores.of(logits, reader))
