"""TAB-VCR's training and scoring, with the shards resident and streamed."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import asdict, replace

import torch
from torch import Tensor

from benchmarks.cases import VCR_TARGETS
from benchmarks.checks import flat, require_close, require_scores
from benchmarks.harness import Bench, Lap, Work
from benchmarks.models import vcr_stock
from benchmarks.models.training import updating
from benchmarks.models.vcr_world import SPLIT, write_world
from benchmarks.report import Row
from vlfast.data.order import Order
from vlfast.engine.loader import to_device
from vlfast.engine.updates import Updates
from vlfast.recipes import tabvcr_answer, tabvcr_rationale
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.model import TabVcr
from vlfast.vcr.scoring import score_items
from vlfast.vcr.settings import SIZES, Resident, VcrRecipe
from vlfast.vcr.task import VcrTask

MODES: dict[str, Resident] = {"": "always", "_streamed": "never"}
CPU_TARGET = 2.0
PEER_BATCHES = 12  # in the peer's lap; on a GPU each is captured as a graph of its own
NOTE = "The peer's batches are already on the device; ours come from the shards."


def _recipe(bench: Bench, name: str) -> VcrRecipe:
    size = bench.size.vcr
    return replace(
        tabvcr_answer() if name.endswith("answer") else tabvcr_rationale(),
        data=write_world(bench.scratch, size),
        train_split=SPLIT,
        val_split=SPLIT,
        batch_size=size.batch,
        device=str(bench.device),
        precision=bench.options.precision,
        **{width: getattr(size.model, width) for width in SIZES},
    )


def workload(bench: Bench, name: str, shorter: int) -> Lap:
    size = bench.size.vcr
    return updating(_recipe(bench, name), max(size.questions // size.batch // shorter, 2))


def run(bench: Bench, name: str) -> Iterator[Row]:
    size, recipe = bench.size.vcr, _recipe(bench, name)
    peer = Peer(bench, replace(recipe, resident="never"), packed=bench.on_gpu)
    prepare = _training if "train" in name else _scoring
    works = {
        suffix: prepare(bench, replace(recipe, resident=mode), peer)
        for suffix, mode in MODES.items()
    }
    peers = [peer]
    if not bench.on_gpu and bench.dtype != torch.float32:  # which may suit nn.LSTM better
        precise = copy.copy(bench)
        precise.dtype = torch.float32
        peers.append(Peer(precise, replace(recipe, resident="never"), packed=False))
    works |= {one.name: one.training() if "train" in name else one.scoring() for one in peers}
    seconds = bench.race(works)
    peer = min(peers, key=lambda one: seconds[one.name])
    widths = {key: value for key, value in asdict(size.model).items() if type(value) is int}
    has_target = bench.on_gpu and bench.size.name == "full"
    for suffix in MODES:
        yield Row(
            name + suffix,
            bench.device.type,
            "questions/s",
            size.questions / seconds[suffix],
            peer.name,
            peer.questions / seconds[peer.name],
            target_ratio=None if bench.on_gpu else CPU_TARGET,
            target_value=VCR_TARGETS[name] if has_target and not suffix else None,
            sizes=widths | {"questions": size.questions, "batch": size.batch},
            note=NOTE,
        )


class Peer:
    """The first epoch's batches, and a model with the weights that ours starts from."""

    def __init__(self, bench: Bench, recipe: VcrRecipe, packed: bool) -> None:
        task = VcrTask(recipe)
        assert isinstance(task.model, TabVcr)
        self._bench, self._recipe, self._model = bench, recipe, task.model
        layout = vcr_stock.Packed if packed else vcr_stock.Padded
        precision = str(bench.dtype).removeprefix("torch.")
        self.name = f"{'graphed cuDNN LSTM' if packed else 'padded nn.LSTM'}, {precision}"
        order = Order(task.item_shards, recipe.batch_size, recipe.seed)
        self.items = [order.batch(step)[1] for step in range(order.steps_per_epoch)]
        timed = self.items[:PEER_BATCHES]
        self.questions = sum(map(len, timed))
        self._batches: list[vcr_stock.Batch] = to_device(
            [layout.read(task.reader, items, bench.dtype) for items in timed], bench.device
        )
        self._reference = to_device(
            vcr_stock.Padded.read(task.reader, timed[0], torch.float32), bench.device
        )
        self.references = functools.cache(self._references)

    def training(self) -> Work:
        dtype = self._bench.dtype
        gradient = self._first(self._batches[0], dtype, gradient=True)
        require_close("the peer's gradient", gradient, *self.references(gradient=True))
        trainer = vcr_stock.Trainer(self._model, dtype, self._recipe)
        return self._bench.graphed([functools.partial(trainer.step, b) for b in self._batches])

    def scoring(self) -> Work:
        model = vcr_stock.copy_in(self._model, self._bench.dtype).eval()
        scores = torch.zeros(self.questions, CHOICES, device=self._bench.device)

        @torch.no_grad()
        def score(batch: vcr_stock.Batch, out: Tensor) -> None:
            out.copy_(vcr_stock.logits(model, batch))

        parts = scores.split([len(batch.labels) for batch in self._batches])
        fill = self._bench.graphed(
            [functools.partial(score, *each) for each in zip(self._batches, parts, strict=True)]
        )

        def lap() -> Tensor:
            fill()
            return scores.cpu()

        scores.zero_()  # what the warm-up wrote
        require_scores(lap()[: len(parts[0])], *self.references(gradient=False))
        return lap

    def _first(self, batch: vcr_stock.Batch, dtype: torch.dtype, gradient: bool) -> Tensor:
        """The batch's scores, or its gradient in training without dropout."""
        model = vcr_stock.copy_in(self._model, dtype).train(gradient)
        model.object_dropout = model.encoder.dropout = 0.0
        if not gradient:
            return vcr_stock.logits(model, batch).detach().cpu()
        return flat(grad for _, grad in sorted(vcr_stock.gradients(model, batch).items()))

    def _references(self, gradient: bool) -> tuple[Tensor, Tensor | None]:
        """For the first batch, in float32 and in any lower precision that the bench uses."""
        dtype = self._bench.dtype
        rounded = None if dtype == torch.float32 else self._first(self._reference, dtype, gradient)
        return self._first(self._reference, torch.float32, gradient), rounded


def _training(bench: Bench, recipe: VcrRecipe, peer: Peer) -> Work:
    exact = replace(recipe, dropout=0.0, object_dropout=0.0)
    checked = Updates(VcrTask(exact), exact)
    (batch,) = checked.batches(0, 1)
    for _ in range(1 + bench.on_gpu):  # CUDA graphs take over after the first pass
        checked.optimizer.grad.zero_()
        checked.accumulate(batch)
    gradient = flat(grad for _, grad in sorted(checked.optimizer.gradients().items()))
    require_close("gradient", gradient, *peer.references(gradient=True))

    return updating(recipe, len(peer.items)).work


def _scoring(bench: Bench, recipe: VcrRecipe, peer: Peer) -> Work:
    task = VcrTask(recipe)
    assert task.validation is not None
    model = task.model.compute_in(bench.dtype).eval()
    lap = functools.partial(score_items, model, task.validation, recipe)
    scores = torch.from_numpy(lap()[peer.items[0]])
    require_scores(scores, *peer.references(gradient=False))
    return lap
