"""Whole updates of each recipe, against padded batches with fused Adam and CUDA graphs."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import H100_TARGETS
from benchmarks.checks import flat, require, require_close
from benchmarks.harness import Bench, Lap
from benchmarks.models import stock
from benchmarks.models.flops import forward_flops
from benchmarks.models.padding import UNSPLIT, pad
from benchmarks.report import Row
from benchmarks.sizes import describe
from vlfast import recipes
from vlfast.console import say
from vlfast.data.order import Order
from vlfast.engine.loader import to_device
from vlfast.engine.settings import Training
from vlfast.engine.task import Pass
from vlfast.engine.updates import Updates
from vlfast.methods import make_task
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.models.packing import Chunk
from vlfast.ops.dispatch import kernels
from vlfast.visdial.settings import VisDialRecipe

RECIPES = {
    "train_base": recipes.visdial_base(),
    "train_dense_joint": replace(recipes.visdial_dense(), attention="joint"),
    "train_dense_shared": replace(recipes.visdial_dense(), attention="shared"),
    "train_fast": recipes.visdial_fast(),
}
PEER_STEPS = 12  # each is a graph to capture; its batches are ready, so a short lap costs nothing


def recipe_for(bench: Bench, name: str, config: EncoderConfig) -> VisDialRecipe | None:
    return on_shards(bench, RECIPES[name], config)


def on_shards(bench: Bench, recipe: VisDialRecipe, config: EncoderConfig) -> VisDialRecipe | None:
    """The recipe on the bench's shards and random weights, or None if they do not suit it."""
    split = bench.world.split
    if recipe.objective == "dense" and not split.items["rounds"]["dense"].any():
        say(f"Skipped: {split.folder} has no dense annotations. Choose another --split.")
        return None
    return replace(
        recipe,
        data=Path(str(split.folder)).parent,
        train_split=split.folder.name,
        val_split=split.folder.name,
        init=bench.world.checkpoint(config),
        images=None,
        option_layers=None,  # at full width, as the stock peers are
        device=str(bench.device),
        precision=bench.options.precision,
        kernels=bench.options.kernels,
    )


def unit_of(recipe: VisDialRecipe) -> tuple[str, int]:
    """The unit of the recipe's rate, and how many of it make a round."""
    return ("sequences/s", 2) if recipe.objective == "nsp" else ("rounds/s", 1)


def sized(bench: Bench, name: str, config: EncoderConfig) -> VisDialRecipe | None:
    steps, recipe = bench.size.steps[name], recipe_for(bench, name, config)
    return recipe and replace(
        recipe,
        batch_size=steps.rounds or recipe.batch_size,
        options=steps.options or recipe.options,
    )


def workload(bench: Bench, name: str, shorter: int) -> Lap:
    recipe = sized(bench, name, bench.size.model)
    require(recipe, "these shards do not suit the recipe.")
    assert recipe
    return updating(recipe, max(bench.size.steps[name].count // shorter, 2))


def updating(recipe: Training, steps: int) -> Lap:
    return lap_of(Updates(make_task(recipe), recipe), steps)


def lap_of(updates: Updates[Any], steps: int) -> Lap:
    def lap() -> None:
        with closing(updates.batches(0, steps)) as batches:
            for batch in batches:
                updates.apply(batch)
        require(updates.optimizer.healthy, "a loss or gradient was not finite, so updates stopped.")

    return Lap(lap, steps * updates.settings.batch_size)


def run(bench: Bench, name: str) -> Iterator[Row]:
    steps, recipe = bench.size.steps[name], sized(bench, name, bench.size.model)
    if recipe is None:
        return
    check(bench, replace(recipe, dropout=0.0), StockTrainer)
    row = compare(bench, name, recipe, steps.count, min(steps.count, PEER_STEPS), StockTrainer)
    unit, per_round = unit_of(recipe)
    options = bench.world.split.manifest.details["options"]
    yield replace(
        row,
        unit=unit,
        value=row.value * per_round,
        peer_value=row.peer_value * per_round,
        target_value=H100_TARGETS[name] if bench.has_h100_targets else None,
        sizes=row.sizes | {"options": min(recipe.options or options, options)},
        note=f"{stock.NOTE} {bench.world.note}".strip(),
    )


def compare(
    bench: Bench,
    name: str,
    recipe: Training,
    steps: int,
    peer_steps: int,
    trainer: type["StockTrainer"],
) -> Row:
    """Ours and the peer take the device in turn, so that each has its own peak of memory."""
    bench.reset()
    with bench.capped():
        seconds = bench.race({"ours": updating(recipe, steps).work})["ours"] / steps
    peak = bench.peak_gb()

    bench.reset()
    peer = trainer(bench, recipe)
    lap = bench.graphed([functools.partial(peer.step, peer.batch(i)) for i in range(peer_steps)])
    peer_seconds = bench.race({"peer": lap})["peer"] / peer_steps

    items = min(recipe.batch_size, len(peer.task.item_shards))
    return Row(
        name,
        bench.device.type,
        "items/s",
        items / seconds,
        stock.NAME,
        items / peer_seconds,
        peak_memory_gb=peak,
        peer_peak_memory_gb=bench.peak_gb(),
        useful_tflops=peer.flops / peer_steps / seconds / 1e12,
        sizes=describe(peer.model.config) | {"steps": steps, "batch": items},
    )


def check(bench: Bench, recipe: Training, trainer: type["StockTrainer"]) -> None:
    """The first batch's losses and gradient, without dropout."""
    with bench.capped():
        losses, gradient = _our_gradient(bench, recipe)
    bench.reset()
    peer = trainer(bench, recipe)
    batch = peer.batch(0)
    exact_losses, exact = peer.gradient(batch, torch.float32)
    if bench.dtype == torch.float32:
        require_close("losses", losses, exact_losses)
        require_close("gradient", gradient, exact)
    else:  # so few numbers can round luckily for the peer, hence bf16's own step for the losses
        rounded_losses, rounded = peer.gradient(batch, bench.dtype)
        require_close("losses", losses, exact_losses, rounded_losses, tolerance=2**-7)
        require_close("gradient", gradient, exact, rounded)


def _our_gradient(bench: Bench, recipe: Training) -> tuple[Tensor, Tensor]:
    updates = Updates(make_task(recipe), recipe)
    (batch,) = updates.batches(0, 1)
    for _ in range(1 + bench.on_gpu):  # CUDA graphs take over after the first pass
        updates.optimizer.grad.zero_()
        losses = updates.accumulate(batch)
    gradients = updates.optimizer.gradients()
    return flat([losses]), flat(gradients[name] for name in sorted(gradients))


class StockTrainer:
    """A task of its own gives it the same rounds, masks and losses, around the stock model."""

    def __init__(self, bench: Bench, recipe: Training) -> None:
        with kernels("stock"):
            task: Any = make_task(replace(recipe, max_rows=UNSPLIT))
        self.task = task
        self.model: Model = task.model.train()
        compiled = functools.partial(bench.compiled, dynamic=True)
        self._tuned = stock.Stock(self.model, bench.dtype, compiled)
        self.flops = 0  # of the batches built so far
        self._order = Order(self.task.item_shards, recipe.batch_size, recipe.seed)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), recipe.lr, eps=1e-6, fused=True, capturable=bench.on_gpu
        )

    def batch(self, step: int) -> list[Pass[Any]]:
        epoch, items = self._order.batch(step)
        passes = []
        for group in self.groups(items):
            with kernels("stock"):
                (part,) = self.task.passes(epoch, group)
            passes.append(
                replace(part, batch=to_device(self.padded(part.batch), self.model.device))
            )
        return passes

    def groups(self, items: Any) -> Any:
        """One padded pass or, where a round is many sequences, one a round: that pads least."""
        apart = not self.task.inputs.shared and self.task.sampling.options > 2
        return items[:, None] if apart else [items]

    def padded(self, batch: Any) -> Any:
        return replace(batch, chunk=self.pad(batch.chunk))

    def pad(self, chunk: Chunk) -> Chunk:
        self.flops += 3 * forward_flops(self.model.config, chunk.inputs)
        padded: Any = pad(chunk.inputs)
        return replace(chunk, inputs=padded)

    def step(self, passes: list[Pass[Any]], model: stock.Stock | None = None) -> None:
        self._backward(passes, model or self._tuned)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def gradient(self, passes: list[Pass[Any]], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        losses = self._backward(passes, stock.Stock(self.model, dtype))
        parameters = [parameter for _, parameter in sorted(self.model.named_parameters())]
        gradient = flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
        self._optimizer.zero_grad()
        return flat([losses]), gradient

    def _backward(self, passes: list[Pass[Any]], model: Any) -> Tensor:
        self.task.model = model
        counts = sum((Counter(part.counts) for part in passes), Counter[str]())
        means = []
        for part in passes:
            sums = self.task.losses(part.batch)
            losses = torch.stack([sums[name] / max(counts[name], 1) for name in sorted(sums)])
            losses.sum().backward()
            means.append(losses.detach())
        return torch.stack(means).sum(0)
