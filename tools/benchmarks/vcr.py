"""TAB-VCR's training and scoring, with the shards resident and streamed."""

import copy
import functools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import vcr_stock
from benchmarks.cases import VCR_TARGETS
from benchmarks.checks import flat, require, require_close, require_scores
from benchmarks.harness import Bench, Work
from benchmarks.report import Row
from benchmarks.vcr_world import SPLIT, write_world
from vlfast.data.order import Order
from vlfast.engine.loader import to_device
from vlfast.engine.updates import Updates
from vlfast.recipes import tabvcr_answer, tabvcr_rationale
from vlfast.vcr.model import TabVcr
from vlfast.vcr.scoring import score_items
from vlfast.vcr.settings import SIZES, Resident, VcrRecipe
from vlfast.vcr.task import VcrTask

MODES: dict[str, Resident] = {"": "always", "_streamed": "never"}


def run(bench: Bench, name: str) -> Iterator[Row]:
    size = bench.size.vcr
    recipe = replace(
        tabvcr_answer() if name.endswith("answer") else tabvcr_rationale(),
        data=write_world(bench.scratch, size),
        train_split=SPLIT,
        val_split=SPLIT,
        batch_size=size.batch,
        device=str(bench.device),
        precision=bench.options.precision,
        **{width: getattr(size.model, width) for width in SIZES},
    )
    peer = Peer(replace(recipe, resident="never"))
    prepare = _training if "train" in name else _scoring
    works = {
        suffix: prepare(bench, replace(recipe, resident=mode), peer)
        for suffix, mode in MODES.items()
    }
    seconds = bench.race(works | {"peer": peer.train if "train" in name else peer.score})
    widths = {key: value for key, value in asdict(size.model).items() if type(value) is int}
    has_target = bench.on_gpu and bench.size.name == "full"
    for suffix in MODES:
        yield Row(
            name + suffix,
            bench.device.type,
            "questions/s",
            size.questions / seconds[suffix],
            vcr_stock.NAME,
            size.questions / seconds["peer"],
            target_value=VCR_TARGETS[name] if has_target and not suffix else None,
            sizes=widths | {"questions": size.questions, "batch": size.batch},
            note=vcr_stock.NOTE,
        )


class Peer:
    """The first epoch's batches, padded, and a model with the weights that ours starts from."""

    def __init__(self, recipe: VcrRecipe) -> None:
        task = VcrTask(recipe)
        assert isinstance(task.model, TabVcr)
        self._model, self._clip_norm = task.model, recipe.clip_norm or 0.0
        order = Order(task.item_shards, recipe.batch_size, recipe.seed)
        self.items = [order.batch(step)[1] for step in range(order.steps_per_epoch)]
        self._batches = to_device(
            [vcr_stock.pad(task.reader, items) for items in self.items], task.model.device
        )
        self._optimizer = torch.optim.Adam(
            task.model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        self.first = functools.cache(self._first)

    def train(self) -> None:
        self._model.train()
        for batch in self._batches:
            F.cross_entropy(vcr_stock.logits(self._model, batch), batch.labels).backward()
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm)
            self._optimizer.step()
            self._optimizer.zero_grad()

    @torch.no_grad()
    def score(self) -> Tensor:
        return torch.cat([vcr_stock.logits(self._model.eval(), b) for b in self._batches]).cpu()

    def _first(self, dtype: torch.dtype, gradient: bool) -> Tensor:
        """The first batch's scores, or its gradient in training without dropout."""
        model, batch = copy.deepcopy(self._model).compute_in(dtype), self._batches[0]
        model.encoder.lstm.flatten_parameters()
        model.object_dropout = model.encoder.dropout = 0.0
        scores = vcr_stock.logits(model.train(gradient), batch)
        if not gradient:
            return scores.detach().cpu()
        parameters = [parameter for _, parameter in sorted(model.named_parameters())]
        return flat(torch.autograd.grad(F.cross_entropy(scores, batch.labels), parameters))

    def references(self, dtype: torch.dtype, gradient: bool) -> tuple[Tensor, Tensor | None]:
        rounded = None if dtype == torch.float32 else self.first(dtype, gradient)
        return self.first(torch.float32, gradient), rounded


def _training(bench: Bench, recipe: VcrRecipe, peer: Peer) -> Work:
    exact = replace(recipe, dropout=0.0, object_dropout=0.0)
    checked = Updates(VcrTask(exact), exact)
    (batch,) = checked.batches(0, 1)
    for _ in range(1 + bench.on_gpu):  # CUDA graphs take over after the first pass
        checked.optimizer.grad.zero_()
        checked.accumulate(batch)
    gradient = flat(grad for _, grad in sorted(checked.optimizer.gradients().items()))
    require_close("gradient", gradient, *peer.references(bench.dtype, gradient=True))

    updates = Updates(VcrTask(recipe), recipe)

    def lap() -> None:
        with closing(updates.batches(0, len(peer.items))) as batches:
            for batch in batches:
                updates.apply(batch)
        require(updates.optimizer.healthy, "a loss or gradient was not finite, so updates stopped.")

    return lap


def _scoring(bench: Bench, recipe: VcrRecipe, peer: Peer) -> Work:
    task = VcrTask(recipe)
    assert task.validation is not None
    model = task.model.compute_in(bench.dtype).eval()
    lap = functools.partial(score_items, model, task.validation, recipe)
    scores = torch.from_numpy(lap()[peer.items[0]])
    require_scores(scores, *peer.references(bench.dtype, gradient=False))
    return lap
