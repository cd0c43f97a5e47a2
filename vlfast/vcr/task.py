"""VCR as the training loop sees it: a model, batches, a loss and an accuracy."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from vlfast.arrays import Indices
from vlfast.checkpoint.saved import resume_or_start
from vlfast.console import say, say_once
from vlfast.data.reader import Split
from vlfast.engine.device import choose_device, spare_bytes
from vlfast.engine.experiment import capturable
from vlfast.engine.task import Group, Pass, Splits, summed_loss
from vlfast.errors import InputError
from vlfast.ops.dispatch import use_kernel
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.batches import Batch, ItemReader
from vlfast.vcr.checkpoint import Checkpoint, load_checkpoint
from vlfast.vcr.evaluation import validation
from vlfast.vcr.model_inputs import Inputs
from vlfast.vcr.provenance import require_match
from vlfast.vcr.scoring import score_items
from vlfast.vcr.settings import METHOD, VcrRecipe
from vlfast.vcr.splits import require_labels
from vlfast.vcr.start import starting_checkpoint

GPU_WORKING_BYTES = 4 << 30  # kept free of resident shards, for activations and graphs


class VcrTask:
    def __init__(self, recipe: VcrRecipe, resume: Path | None = None) -> None:
        self.recipe = recipe
        device = choose_device(recipe.device)
        split, val = splits = Splits.open(recipe, METHOD)
        start = resume_or_start(
            recipe, resume, load_checkpoint, lambda: starting_checkpoint(recipe, split)
        )
        self.description = start.trained_by(recipe)
        # A CNN's step is bound by its arithmetic, and filler boxes would enter its batch norms.
        self.graphed = (
            capturable(recipe)
            and not start.config.cnn
            and use_kernel("graphs", torch.empty(0, device=device))
        )
        self.reader = self._labelled(split, start, self.graphed)
        self.item_shards = split.sample_shards[self.reader.table["sample"]]
        self.fingerprint = splits.fingerprint
        self.validation = self._labelled(val, start) if val else None

        torch.manual_seed(recipe.seed)
        self.model = start.model(recipe.dropout, recipe.object_dropout, recipe).to(device)
        self._keep_resident(device)
        self.shard_source = None if self.reader.resident else split

    def compute_parameters(self) -> list[nn.Parameter]:
        return self.model.compute_parameters()

    def group(self, name: str) -> Group:
        return Group(self.recipe.lr, self.recipe.weight_decay)

    def sizes(self, items: Indices) -> Indices:
        return self.reader.word_counts[items]

    def passes(
        self, epoch: int, items: Indices, shares: Sequence[Indices] = ()
    ) -> list[Pass[Batch]]:
        """Always one, since the batch norms span it."""
        # Their all-reduces are captured with the pass, which NCCL needs all ranks to do at once.
        coupled = [self.reader.items[share] for share in shares if self.recipe.head == "tabvcr"]
        graphed = self.graphed and all(len(share) == len(items) for share in coupled)
        if self.graphed and not graphed:
            say_once("TAB-VCR runs without CUDA graphs: the ranks do not divide --batch-size.")
        batch = self.reader.batch(self.reader.items[items], coupled if graphed else ())
        return [Pass(batch, {"choice": len(items)}, graphed)]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.choice_loss(self.reader.inputs(batch), batch.labels)

    def choice_loss(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        each = self.recipe.loss(self.model(inputs).view(-1, CHOICES), labels)
        return {"choice": summed_loss(self.recipe, each, len(labels), "question")}

    def validate(self) -> dict[str, float] | None:
        if self.validation is None:
            return None
        return validation(score_items(self.model, self.validation, self.recipe), self.validation)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self.description.save(weights, folder)

    def _labelled(self, split: Split, start: Checkpoint, bucketed: bool = False) -> ItemReader:
        require_match(start, split)
        require_labels(split)
        return ItemReader(split, self.recipe.subtask, start, bucketed)

    def _keep_resident(self, device: torch.device) -> None:
        if self.recipe.resident == "never":
            return
        room = spare_bytes(device) - GPU_WORKING_BYTES * (device.type == "cuda")
        for reader in filter(None, (self.reader, self.validation)):
            size = f"{reader.split.folder} takes {reader.resident_bytes / 2**30:.1f} GiB"
            if self.recipe.resident == "auto" and reader.resident_bytes > room:
                say(f"{size}, more than is spare on {device}: each batch is read from its shards.")
                continue
            try:
                reader.keep_on(device)
            except torch.OutOfMemoryError:
                raise InputError(f"{size}, which {device} lacks. Pass --resident never.") from None
            room -= reader.resident_bytes
