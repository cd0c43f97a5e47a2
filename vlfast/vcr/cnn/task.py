"""The variants that run their CNN in training, or that have R2C's auxiliary loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.engine.task import Group, Pass
from vlfast.vcr.cnn.batches import NO_CLASS, CnnReader
from vlfast.vcr.settings import VcrRecipe
from vlfast.vcr.task import VcrTask

LAYER4 = "cnn.after_roi_align."


class CnnTask(VcrTask):
    def __init__(self, recipe: VcrRecipe, resume: Path | None = None) -> None:
        super().__init__(recipe, resume)
        self.cnn_reader = CnnReader(self.reader)
        if self.validation and self.model.cnn:
            CnnReader(self.validation)  # refuses unknown classes now, and not after an epoch

    def group(self, name: str) -> Group:
        group, share = super().group(name), self.recipe.layer4_rate
        if share and name.startswith(LAYER4):
            return Group(group.peak_rate * share, group.decay)
        return group

    def passes(self, epoch: int, items: Indices, shares: Sequence[Indices] = ()) -> list[Pass[Any]]:
        (part,) = super().passes(epoch, items, shares)
        shifts = None
        if self.model.cnn:
            keys = ([self.recipe.seed, epoch, item] for item in items.tolist())
            shifts = np.stack([np.random.default_rng(key).random(2) for key in keys])
        batch = self.cnn_reader.batch(self.reader.items[items], part.batch, shifts)
        counts = part.counts
        if self.model.config.predicts_classes:
            assert batch.classes is not None
            counts = counts | {"class": int((batch.classes != NO_CLASS).sum())}
        return [Pass(batch, counts, part.capturable)]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        model = self.model
        inputs, features = self.cnn_reader.inputs(model, batch)
        losses = self.choice_loss(inputs, batch.words.labels)
        if model.config.predicts_classes:
            assert model.predictor is not None
            losses["class"] = F.cross_entropy(
                model.predictor(features), batch.classes, ignore_index=NO_CLASS, reduction="sum"
            )
        return losses

    def _keep_resident(self, device: torch.device) -> None:
        if self.model.cnn is None:  # which otherwise needs the memory, and reads the shards anyway
            super()._keep_resident(device)
