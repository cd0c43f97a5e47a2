"""VQA: a score for each answer of a fixed list, fitted to how many people gave it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine.scoring import score_groups
from vlfast.engine.task import Pass, summed_loss
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.inputs import Inputs
from vlfast.models.model import Model
from vlfast.models.packing import Masking
from vlfast.models.start import with_heads
from vlfast.pretrain.answers import CREDIT, TYPES
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.settings import OBJECTIVE, TABLE, VqaRecipe
from vlfast.pretrain.task import SentenceBatch, SentenceTask


class VqaTask(SentenceTask[VqaRecipe]):
    def passes(
        self, epoch: int, items: Indices, shares: Sequence[Indices] = ()
    ) -> list[Pass[SentenceBatch]]:
        reader, passes = self.reader, []
        # It hides nothing, but gives each question its own image, and so batches fewer shapes.
        masking = Masking(reader.tokenizer, 0.0, 0.0)
        for at in self._parts(reader.sizes(items)):
            chunk = reader.pack(items[at], masking=masking, bucketed=self.graphed)
            batch = SentenceBatch(chunk, torch.from_numpy(reader.table["votes"][items[at]]).long())
            passes.append(Pass(batch, {"answers": len(at)}, self.graphed))
        return passes

    def losses(self, batch: SentenceBatch) -> dict[str, Tensor]:
        logits = self.model(batch.chunk.inputs).answers
        each = self.recipe.loss(logits, soft_targets(batch.labels, logits))
        return {"answers": summed_loss(self.recipe, each, len(logits), "question")}

    def validate(self) -> dict[str, float] | None:
        reader, recipe = self.val_reader, self.recipe
        if reader is None:
            return None
        chosen = choose([(self.model, reader, 1)], self.max_rows, recipe.workers, recipe.val_items)
        return measure(reader, chosen)

    def _initialise(self, model: Model, start: Checkpoint) -> None:
        if self.recipe.new_head == "fitted" and "answer_head.decoder.bias" not in start.weights:
            votes = self.reader.table["votes"]
            counts = np.bincount(votes[votes >= 0], minlength=start.config.answers)
            shares = torch.from_numpy((counts + 1) / (votes.size + 2))
            softmax = self.recipe.objective == "softmax"
            model.answer_head.start_at(shares.log() if softmax else shares.logit())

    def _rate(self, name: str) -> float:
        return self.recipe.head_lr if name.startswith("answer_head.") else self.recipe.lr

    def _reader(self, split: Split, start: Checkpoint) -> SentenceReader:
        _require_votes(split)
        head_answers(start, split)
        return SentenceReader(split, start)

    def _with_head(
        self, start: Checkpoint, recipe: VqaRecipe, split: Split
    ) -> tuple[Checkpoint, dict[str, Any]]:
        _require_votes(split)
        if start.config.answers:
            try:
                head_answers(start, split)
            except InputError as error:
                if not recipe.adapt:
                    raise InputError(f"{error} Or pass --adapt, for a new head.") from None
                start = with_heads(start, answers=0)
        answers = split.manifest.details["answers"]
        return with_heads(start, len(answers)), {"answers": answers, OBJECTIVE: recipe.objective}


def soft_targets(votes: Tensor, like: Tensor) -> Tensor:
    """From [questions, 10] classes, where -1 is none of them, to [questions, answers]."""
    counts = torch.zeros_like(like).scatter_add_(1, votes.clamp(min=0), (votes >= 0).to(like.dtype))
    return (CREDIT * counts).clamp(max=1)


def head_answers(model: Checkpoint, split: Split) -> list[str]:
    """What each class of the model's head means. The split's votes must mean the same."""
    details, count = split.manifest.details, model.config.answers
    if not count:
        raise InputError(f"{model.source} has no answer head. Train one with vqa_pretrain.")
    if (answers := model.inputs.get("answers")) is None:  # ViLBERT's files record none
        if details["built_answers"] or len(details["answers"]) != count:
            raise InputError(
                f"{model.source} does not say what its {count:,} answers are. Shard "
                f"{split.folder} again, giving --answers the list that it was trained with."
            )
        say(f"Taking the classes of {model.source} to be the answers of {split.folder}, in order.")
        return details["answers"]
    if "votes" in split.items[TABLE] and answers != details["answers"]:
        raise InputError(
            f"{split.folder} has other answers than the head of {model.source}, or has them in "
            "another order. Shard it again with the same --answers as the training split."
        )
    return answers


def choose(
    models: Sequence[tuple[Model, SentenceReader, float]],
    max_rows: int,
    workers: int,
    count: int | None = None,
) -> NDArray[np.int64]:
    """For each of the first questions, the class with the highest weighted mean probability."""
    model, reader, _ = models[0]

    def build(items: Indices) -> list[Inputs]:
        return [each.pack(items).inputs for _, each, _ in models]

    def score(batch: list[Inputs]) -> Tensor:
        chances = []
        for (each, own, weight), inputs in zip(models, batch, strict=True):
            logits = each(inputs).answers.double()
            chances.append(weight * (logits.softmax(1) if own.softmax else logits.sigmoid()))
        best = torch.stack(chances).sum(0).max(1)
        return torch.where(best.values.isnan(), best.values, best.indices)

    groups = max((each.groups(count, max_rows) for _, each, _ in models), key=len)
    source = reader.split, reader.table["sample"]
    chosen = score_groups(groups, build, score, model.device, workers, "score", "questions", source)
    reader.require_numbers(chosen)
    return chosen.long().cpu().numpy()


def accuracies(reader: SentenceReader, chosen: Indices) -> NDArray[np.float64]:
    agreeing = (reader.table["votes"][: len(chosen)] == chosen[:, None]).sum(1)
    return np.minimum(CREDIT * agreeing, 1)


def measure(reader: SentenceReader, chosen: Indices) -> dict[str, float]:
    """The accuracy on all questions, and on each type that has any."""
    each, kinds = accuracies(reader, chosen), reader.table["answer_type"][: len(chosen)]
    parts = {"accuracy": each} | {name: each[kinds == at] for at, name in enumerate(TYPES.values())}
    return {name: float(part.mean()) for name, part in parts.items() if len(part)}


def _require_votes(split: Split) -> None:
    if "votes" not in split.items[TABLE]:
        raise InputError(
            f"{split.folder} has no true answers, which training and validation need. Shard it "
            "with --annotations."
        )
