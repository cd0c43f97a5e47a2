"""Turns a task's batches into updates of its weights."""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from vlfast.data.order import Order
from vlfast.engine import ranks
from vlfast.engine.batch_norm import share_batch_norms
from vlfast.engine.device import compute_dtype
from vlfast.engine.graphs import Graphs
from vlfast.engine.loader import prefetch, to_device
from vlfast.engine.optimizer import Adam
from vlfast.engine.reducer import Reducer
from vlfast.engine.settings import Training
from vlfast.engine.task import B, Pass, Task
from vlfast.ops import streams
from vlfast.ops.dispatch import use_kernel


@dataclass(frozen=True)
class Batch(Generic[B]):
    """Everything that this rank trains on in one update."""

    step: int  # from 1
    epoch: int  # from 0
    passes: list[Pass[B]]
    names: list[str]  # of the losses
    scales: Tensor  # per loss, one over its count in all passes, so that splitting changes nothing
    counts: list[int]  # per loss, in this rank's passes


class Updates(Generic[B]):
    def __init__(self, task: Task[B], settings: Training) -> None:
        self.task, self.settings = task, settings
        self.device = next(task.model.parameters()).device
        self.order = Order(
            task.item_shards, settings.batch_size, settings.seed, settings.shuffle_window
        )
        if task.shard_source:
            task.shard_source.require_room(self.order)
        self.length = settings.steps or (settings.epochs or 0) * self.order.steps_per_epoch
        # A rank with no items runs one of another's at no weight, so it meets every collective.
        self._counted = ranks.rank() < min(settings.batch_size, len(task.item_shards))
        if ranks.active():
            share_batch_norms(task.model, self._counted)
        dtype = compute_dtype(settings.precision, self.device)
        self.optimizer = Adam(
            task.model,
            task.group,
            task.compute_parameters(),
            dtype,
            settings.clip_norm,
            settings.adam,
        )
        self._reducer = Reducer(self.optimizer) if ranks.active() else None
        self.cut = 1.0  # the share of the rate that plateaus have left
        # The reducer's events would have to follow both streams.
        alone = self.device.type == "cuda" and not self._reducer
        forked = alone and use_kernel("streams", self.optimizer.grad)
        self._side = torch.cuda.Stream(self.device) if forked else None
        self._graphs = Graphs(self._forked_backward if forked else self._backward, self.device)

    def batches(self, done: int, stop: int) -> Generator[Batch[B], None, None]:
        steps = range(done + 1, stop + 1)
        batches = prefetch(self.batch, steps, self.device, self.settings.workers)
        split = self.task.shard_source
        return split.ahead(batches, self.order, done, stop) if split else batches

    def batch(self, step: int) -> Batch[B]:
        epoch, items = self.order.batch(step - 1)
        if ranks.count() == 1:
            passes = self.task.passes(epoch, items)
        else:
            shares = [items[at] for at in ranks.divide(self.task.sizes(items), ranks.count())]
            passes = self.task.passes(epoch, shares[ranks.rank() * self._counted], shares)
        counter: Counter[str] = Counter()
        for part in passes:
            counter.update(part.counts)
        names = sorted(counter)
        counts = [counter[name] * self._counted for name in names]
        return Batch(step, epoch, passes, names, _scales(counts), counts)

    def rate(self, peak: float, step: int) -> float:
        return self.settings.rate(peak * self.cut, step, self.length)

    def accumulate(self, batch: Batch[B]) -> Tensor:
        """Sums the batch's gradient in the optimiser, and returns its mean losses."""
        # Seeding each step makes dropout a function of the step, so resuming needs no saved state.
        seeds = np.random.SeedSequence([self.settings.seed, batch.step])
        seed = seeds.generate_state(ranks.rank() + 1, np.uint64)[-1]
        _generator(self.device).manual_seed(int(seed))
        self.task.model.train()
        if self._reducer is None:
            return self._run(batch.passes, batch.scales)

        scales = to_device(_scales(ranks.total(*batch.counts)) * self._counted, self.device)
        with ranks.lockstep():
            losses = self._run(batch.passes, scales)
            self._reducer.finish(losses)
        self._reducer.agree()
        return losses

    def apply(self, batch: Batch[B]) -> Tensor:
        """One update, with no read from the device. Returns the losses, then the gradient norm."""
        losses = self.accumulate(batch)
        norm = self.optimizer.step(
            batch.step, lambda peak: self.rate(peak, batch.step), losses.sum()
        )
        return torch.cat([losses, norm[None]])

    def _run(self, passes: list[Pass[B]], scales: Tensor) -> Tensor:
        losses = torch.zeros_like(scales)
        for part in passes:
            if self._reducer:
                self._reducer.sending = part is passes[-1] and not part.capturable
            run = self._graphs if part.capturable else self._backward
            losses += run(part.batch, scales)
        return losses

    def _forked_backward(self, batch: B, scales: Tensor) -> Tensor:
        assert self._side is not None
        with streams.forked(self._side):
            return self._backward(batch, scales)

    def _backward(self, batch: B, scales: Tensor) -> Tensor:
        sums = self.task.losses(batch)
        losses = torch.stack([sums[name] for name in sorted(sums)]) * scales
        (self._reducer or self.optimizer).accumulate(losses.sum())
        return losses.detach()


def _scales(counts: Sequence[int]) -> Tensor:
    return torch.tensor([1 / max(count, 1) for count in counts], dtype=torch.float64)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
