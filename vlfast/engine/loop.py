"""The training loop: step, log, save, validate."""

import itertools
import math
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, Generic, NoReturn

import torch
from torch import Tensor

from vlfast.console import Advance, format_metrics, progress, say
from vlfast.data.remote.address import Address
from vlfast.engine import ranks
from vlfast.engine.checkpoints import Saved
from vlfast.engine.outline import outline
from vlfast.engine.run_folder import RunFolder
from vlfast.engine.schedule import out_of_patience, plateau_cut
from vlfast.engine.settings import Training
from vlfast.engine.task import B, Task
from vlfast.engine.updates import Batch, Updates
from vlfast.errors import InputError
from vlfast.stopping import Abandoned, on_signal

LOG_SECONDS = 0.5  # reading a loss waits for the GPU, so losses are read in groups
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Trainer(Generic[B]):
    def __init__(self, task: Task[B], settings: Training, run: RunFolder) -> None:
        self.task, self.settings, self.run = task, settings, run
        self.updates = Updates(task, settings)
        self.step = run.resume(task.fingerprint, self.updates.optimizer.load_state)
        self._unlogged: list[tuple[dict[str, Any], list[str], Tensor]] = []
        self._main_loss = ""
        self._logged_at = self._saved_at = time.monotonic()

    def train(self) -> dict[str, float]:
        """Trains to the end or to `max_steps`, and returns the metrics of the best checkpoint."""
        settings, length = self.settings, self.updates.length
        stop, every = self.updates.stop, self.updates.between_validations
        resumes, start = self.run.start is not None, settings.validate_start and settings.init
        if resumes:
            say(f"Resuming {self.run.path} after step {self.step:,} of {length:,}.")
        if self.step < stop:
            outline(self.updates, self.step)

        def validate() -> Saved | None:
            return self._validate(self.step % every == 0 or self.step == length)

        best, inherited = None, settings.inherited(self.task)
        with (
            self.run.training(settings, inherited) if ranks.first() else nullcontext(),
            # Outside a stretch of steps, all is saved or being saved.
            on_signal(_stop_signals(), self._stop),
            self._finishing_saves(),
            progress("train", max(stop, self.step), "steps", self.step) as advance,
        ):
            if self.step == 0 and (start or stop == 0):
                if stop == 0 and not resumes:
                    self._save()
                best = self._validate(scheduled=bool(start), saved=resumes or stop == 0)
            # A run may have died after saving this step and before validating it.
            elif self.step and (self.step % every == 0 or self.step >= stop):
                best = validate()
            while self.step < stop:
                history = ranks.on_first(lambda: self._history(every))
                if out_of_patience(history, settings.patience):
                    say(f"Stopping early: {settings.patience} validations without a new best.")
                    break
                if settings.schedule == "plateau":
                    self.updates.cut = plateau_cut(history)
                self._train_to(min(stop, (self.step // every + 1) * every), advance)
                best = validate()
        return ranks.on_first(lambda: self._conclude(best))

    def _history(self, every: int) -> list[float]:
        """The validations' merits at each multiple of `every` steps."""
        validations = self.run.validations().items()
        return [self.settings.merit(one) for step, one in validations if step and not step % every]

    def _conclude(self, best: Saved | None) -> dict[str, float]:
        """Says which step is the best and what it gained, and returns its metrics."""
        if best is None or not (metrics := best.metrics):
            return {}
        select, start = self.settings.select, self.run.validations().get(0)
        result = f"best/ is step {best.step:,} of {self.step:,}: {select} {metrics[select]:.4f}"
        if start and best.step:
            gains = {k: v - start[k] for k, v in metrics.items() if isinstance(start.get(k), float)}
            say(f"{result}, from {start[select]:.4f} at the start ({gains.pop(select):+.4f}).")
            if others := [f"{name} {gain:+.4f}" for name, gain in gains.items()]:
                say(f"The other changes: {'  '.join(others)}")
        elif start and self.step:
            say(f"{result}. That is the starting model, which no later step has beaten.")
        else:
            say(f"{result}.")
        return metrics

    def _train_to(self, end: int, advance: Advance) -> None:
        self._logged_at = time.monotonic()
        caught: list[int] = []  # a signal waits for the step to end and be saved
        saved, remote = self.step, isinstance(self.settings.data, Address)
        with (
            on_signal(_stop_signals(), caught.append),
            closing(self.updates.batches(self.step, end)) as batches,
        ):
            for batch in _arriving(batches, remote):
                values = self.updates.apply(batch)
                self.step = batch.step
                rate = self.updates.rate(self.settings.lr, self.step)
                record = {"step": self.step, "epoch": batch.epoch, "lr": rate}
                self._main_loss = next(iter(batch.passes[0].counts))
                self._unlogged.append((record, batch.names, values))

                now = time.monotonic()
                overdue = now - self._saved_at >= 60 * self.settings.save_minutes
                # Clocks and signals differ between ranks, so any one's wish counts for all.
                overdue_on, stale_on, signalled_on = ranks.total(
                    overdue, now - self._logged_at >= LOG_SECONDS, bool(caught)
                )
                if signalled_on:
                    break
                if overdue_on or stale_on:
                    advance(*self._log())
                if overdue_on:
                    self._save()
                    saved = self.step
            logged = self._log() if self._unlogged else None
            if self.step > saved:
                self._save()
            if logged:  # after the save, since drawing fails once the terminal has hung up
                advance(*logged)
            if any(signalled := ranks.total(*(number in caught for number in SIGNALS))):
                caught += itertools.compress(SIGNALS, signalled)
                ranks.on_first(self.run.finish_saving)
        if caught:
            self._stop(caught[0])

    @contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """Whatever ends the run, a save under way outlasts the SIGTERM that torchrun then sends."""
        try:
            yield
        finally:
            with on_signal(_stop_signals(), lambda _: None):
                self.run.finish_saving()

    def _stop(self, signal_number: int) -> NoReturn:
        say(f"Stopped after step {self.step:,}. Repeat the command to resume.")
        raise SystemExit(128 + signal_number)

    def _log(self) -> tuple[int, str]:
        """Returns the number of steps, and a note, for the progress bar."""
        rows = torch.stack([values for _, _, values in self._unlogged]).tolist()
        now = time.monotonic()
        seconds = (now - self._logged_at) / len(rows)
        records: list[dict[str, Any]] = []
        for (record, names, _), (*losses, norm) in zip(self._unlogged, rows, strict=True):
            if not math.isfinite(sum(losses) + norm):
                self.run.log(records)
                raise InputError(
                    f"The loss or its gradient is not finite at step {record['step']:,}. It "
                    "reached no weight and no checkpoint. Start again with a lower --lr."
                )
            parts = {f"{name}_loss": loss for name, loss in zip(names, losses, strict=True)}
            extras = {"grad_norm": norm, "seconds": seconds}
            records.append(record | {"loss": sum(losses)} | parts | extras)
        self.run.log(records)
        self._unlogged, self._logged_at = [], now
        # The total can fall while the model gets no better at its task.
        main = statistics.fmean(record[f"{self._main_loss}_loss"] for record in records)
        return len(records), f"{self._main_loss} loss {main:.3f} lr {records[-1]['lr']:.2g}"

    def _save(self) -> None:
        if ranks.first():
            optimizer, task = self.updates.optimizer, self.task
            weights = optimizer.weights() | dict(task.model.named_buffers())
            self.run.save(self.step, task.fingerprint, weights, optimizer.state(), task.save)
        self._logged_at = self._saved_at = time.monotonic()

    def _validate(self, scheduled: bool, saved: bool = True) -> Saved | None:
        """Returns the best checkpoint. A model that is not yet `saved` is, if it gets metrics."""
        if not ranks.on_first(lambda: self.run.validated):
            self.task.model.eval()
            if (metrics := self.task.validate()) and ranks.first():
                if not saved:
                    self._save()
                self.run.record_validation(self.step, metrics, scheduled)
                say(f"step {self.step:,}: {format_metrics(metrics)}")
        return ranks.on_first(self.run.select)


def _stop_signals() -> list[int]:
    """Under nohup, a hang-up stays ignored."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in SIGNALS if not (nohup and number == signal.SIGHUP)]


def _arriving(batches: Iterator[Batch[B]], remote: bool) -> Iterator[Batch[B]]:
    """Ends early, on all ranks, if a signal ends the wait for a remote shard on any."""
    (remote_on,) = ranks.total(remote)
    while True:
        batch = None
        with suppress(Abandoned):
            batch = next(batches, None)
        if (remote_on and any(ranks.total(batch is None))) or batch is None:
            return
        yield batch
