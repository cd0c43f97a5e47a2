"""What both stages give the training loop, short of their batches and losses."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vlfast.data.reader import Split
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.engine.experiment import Experiment, capturable
from vlfast.engine.task import Group, validates
from vlfast.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from vlfast.models.packing import Chunk
from vlfast.models.provenance import adapt, require_match
from vlfast.models.splitting import row_budget
from vlfast.models.training import decays, load_start, starting_model, with_streams
from vlfast.ops.dispatch import use_kernel
from vlfast.pretrain.sentences import Indices, SentenceReader, open_split
from vlfast.pretrain.settings import VQA, Limits, PretrainRecipe

R = TypeVar("R", bound=PretrainRecipe)


@dataclass(frozen=True)
class SentenceBatch:
    chunk: Chunk
    labels: Tensor  # CC: [sentences], 1 for another image's caption. VQA: [sentences, 10] votes


class SentenceTask(Generic[R]):
    def __init__(self, recipe: R, resume: Path | None = None) -> None:
        assert recipe.data is not None
        self.recipe = recipe
        device = choose_device(recipe.device)
        splits = [open_split(recipe.data, recipe.train_split, recipe.method)]
        if validates(recipe):
            splits.append(open_split(recipe.data, recipe.val_split, recipe.method))
        start = load_checkpoint(resume) if resume else self._start(splits[0])
        self.reader, *others = (self._reader(split, start) for split in splits)
        self.val_reader = others[0] if others else None
        self.shard_source = splits[0]
        self.item_shards = splits[0].sample_shards[self.reader.table["sample"]]
        self.fingerprint = "".join(split.manifest.fingerprint for split in splits)

        self.model = starting_model(start, recipe.seed, recipe.dropout).to(device)
        self._description = replace(start, weights={}, experiment=Experiment.of(recipe))
        dtype = compute_dtype(recipe.precision, device)
        self.max_rows = recipe.max_rows or row_budget(self.model, dtype, training=True)
        like = torch.empty(0, device=device)
        self.graphed = (
            capturable(recipe)
            and self.model.capturable(dtype)
            and use_kernel("pretrain_graphs", like)
        )

    def compute_parameters(self) -> list[nn.Parameter]:
        return self.model.compute_parameters()

    def group(self, name: str) -> Group:
        return Group(self._rate(name), self.recipe.weight_decay * decays(name, two_stream=True))

    def sizes(self, items: Indices) -> Indices:
        return self.reader.sizes(items)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        save_checkpoint(self._description, weights, folder)

    def _rate(self, name: str) -> float:
        raise NotImplementedError

    def _reader(self, split: Split, start: Checkpoint) -> SentenceReader:
        return SentenceReader(split, start)

    def _start(self, split: Split) -> Checkpoint:
        recipe = self.recipe
        files = recipe.init, recipe.model_config, recipe.text_encoder
        start = load_start(*files, answer_head=recipe.method == VQA)
        start = with_streams(start, True, split, recipe.model_config)
        if recipe.adapt:
            start = adapt(start, split)
        require_match(start, split, "Or pass --adapt, which resets the layers that depend on it.")
        start = self._with_head(start, split)
        limits = asdict(Limits(recipe.max_length, recipe.max_regions))
        answers = {"answers": start.inputs["answers"]} if start.config.answers else {}
        return replace(start, inputs={recipe.method: limits} | answers)

    def _with_head(self, start: Checkpoint, split: Split) -> Checkpoint:
        return start

    def _parts(self, sizes: Indices) -> Sequence[Indices]:
        """The positions of each pass. They are equally many, so that passes take few shapes."""
        count = min(-(-int(sizes.sum()) // self.max_rows), len(sizes))
        while True:
            parts = np.array_split(np.arange(len(sizes)), count)
            if all(len(at) == 1 or sizes[at].sum() <= self.max_rows for at in parts):
                return parts
            count += 1
