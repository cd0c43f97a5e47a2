"""Turns a task's batches into updates of its weights."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, cast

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
from vlfast.engine.task import B, Divisible, Pass, Task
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
        most, epoch = settings.max_steps, self.order.steps_per_epoch
        self.stop = self.length if most is None else min(self.length, most)
        self.between_validations = settings.validation_interval(self.length, epoch)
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
        self._side = streams.kept("vision", self.device) if forked else None
        self._graphs = Graphs(self._forked, self.device)
        self._warm = False  # whether the graphs have warmed up, which takes a backward pass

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
            if part.pieces:
                losses += self._run_pieces(part, scales, part is passes[-1])
            else:
                losses += self._train(part, part is passes[-1], self._backward, part.batch, scales)
        return losses

    def _run_pieces(self, part: Pass[B], scales: Tensor, last: bool) -> Tensor:
        """Keeps one piece's activations at a time. All but the final piece run forward twice."""
        generators = {torch.default_generator, _generator(self.device)}

        def random_state() -> dict[torch.Generator, Tensor]:
            return {generator: generator.get_state() for generator in generators}

        def restore(states: dict[torch.Generator, Tensor]) -> None:
            for generator, state in states.items():
                generator.set_state(state)

        states, outputs = [], []
        for piece in part.pieces:
            states.append(random_state())
            graphed = part.capturable and self._warm
            output = self._graphs(self._score, piece) if graphed else self._score(piece)
            outputs.append(output.clone())
        earlier = torch.cat(outputs)
        both = self._train(part, False, self._backward_final, part.batch, earlier, scales).clone()
        losses, grads = both[: len(scales)], both[len(scales) :].view_as(earlier).to(earlier.dtype)
        onward = random_state()
        by_piece = grads.split([len(output) for output in outputs])
        for piece, state, grad in zip(part.pieces, states, by_piece, strict=True):
            restore(state)  # the same dropout masks again
            final = last and piece is part.pieces[-1]
            losses += self._train(part, final, self._backward_piece, piece, grad, scales)
        restore(onward)
        return losses

    def _train(self, part: Pass[B], last: bool, work: Callable[..., Tensor], *given: Any) -> Tensor:
        """Runs a backward pass, which may be the update's `last`."""
        if self._reducer:
            self._reducer.sending = last and not part.capturable
        self._warm |= part.capturable
        return self._graphs(work, *given) if part.capturable else work(*given)

    def _forked(self, work: Callable[..., Tensor], *given: Any) -> Tensor:
        with streams.forked(self._side) if self._side else nullcontext():
            return work(*given)

    def _backward(self, batch: B, scales: Tensor) -> Tensor:
        return self._accumulate(_scaled(self.task.losses(batch), scales))

    def _score(self, piece: Any) -> Tensor:
        # Not no_grad, under which ops take other kernels, which round otherwise.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            return cast(Divisible, self.task).forward(piece)[0].detach()

    def _backward_final(self, batch: B, earlier: Tensor, scales: Tensor) -> Tensor:
        """The losses, then their sum's gradient with respect to the earlier pieces' outputs."""
        earlier = earlier.detach().requires_grad_()
        losses = _scaled(cast(Divisible, self.task).losses(batch, earlier), scales)
        (grad,) = torch.autograd.grad(losses.sum(), earlier, retain_graph=True)
        return torch.cat([self._accumulate(losses), grad.flatten().to(losses.dtype)])

    def _backward_piece(self, piece: Any, grad: Tensor, scales: Tensor) -> Tensor:
        outputs, sums = cast(Divisible, self.task).forward(piece)
        return self._accumulate(_scaled(sums, scales), (outputs * grad).sum())

    def _accumulate(self, losses: Tensor, spanning: Tensor | None = None) -> Tensor:
        total = losses.sum() if spanning is None else losses.sum() + spanning
        (self._reducer or self.optimizer).accumulate(total)
        return losses.detach()


def _scaled(sums: dict[str, Tensor], scales: Tensor) -> Tensor:
    return torch.stack([sums[name] for name in sorted(sums)]) * scales


def _scales(counts: Sequence[int]) -> Tensor:
    return torch.tensor([1 / max(count, 1) for count in counts], dtype=torch.float64)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
