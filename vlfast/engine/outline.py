"""What a run says before it starts, and what a dry run measures."""

import math
import resource
import statistics
import sys
import time
from contextlib import closing
from datetime import timedelta
from typing import Any

import torch

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine import ranks
from vlfast.engine.device import compute_dtype
from vlfast.engine.scoring import estimate_seconds
from vlfast.engine.updates import Updates

TRIAL_SECONDS = 10.0  # of a dry run's updates, and then of its validation
FEWEST_TRIED, MOST_TRIED = 3, 200  # updates


def outline(updates: Updates[Any], done: int) -> None:
    """Of a run that has `done` updates behind it."""
    settings, task, device = updates.settings, updates.task, updates.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    where = f"{device} ({name or _count(torch.get_num_threads(), 'thread')})"
    if ranks.count() > 1:
        where += f", the first of {ranks.count()} ranks"
    in_bf16 = compute_dtype(settings.precision, device) == torch.bfloat16
    say(f"Device: {where}, computing in {'bf16' if in_bf16 else 'float32'}.")

    parameters = list(task.model.parameters())
    total, learning = (
        sum(one.numel() for one in parameters if one.requires_grad or every)
        for every in (True, False)
    )
    say(
        f"Parameters: {total:,}" + ("." if learning == total else f", of which {learning:,} learn.")
    )
    length, epoch = updates.length, updates.order.steps_per_epoch
    items = len(task.item_shards)
    say(
        f"Items: {items:,}, in batches of {min(settings.batch_size, items):,}, for "
        f"{round(length / epoch, 2):g} epochs."
    )

    schedule = settings.schedule_for(length)
    warmup = 0 if schedule.shape == "plateau" else math.ceil(schedule.warmup)
    say(
        f"Updates: {length:,} in all, {warmup:,} of warm-up, {updates.between_validations:,} "
        "between validations."
    )
    if updates.stop < length:
        say(f"--max-steps stops it after {updates.stop:,}.")
    last = updates.rate(settings.lr, length)
    end = "" if schedule.shape == "plateau" else f", and {last:.3g} at the end"
    say(f"Schedule: {schedule.shape}, with a peak rate of {settings.lr:g}{end}.")
    if warmup > length:
        say("This --warmup outlasts the run, so the rate never reaches --lr.")
    if count := _validations(updates, done):
        most = "at most " if settings.patience else ""
        say(f"Validations: {most}{count:,}, which choose best/ by {settings.select}.")


def dry_run(updates: Updates[Any], done: int) -> dict[str, float]:
    """Times a few updates and the start of a validation. It changes the model's weights."""
    outline(updates, done)
    if (left := updates.stop - done) <= 0:
        say("The run has no updates left.")
        return {}
    times = _time_updates(updates, done)
    step = statistics.median(times[len(times) // 2 :])  # the first ones allocate and capture
    validation, count = 0.0, _validations(updates, done)
    if count:
        updates.task.model.eval()
        validation = max(ranks.gather(estimate_seconds(updates.task.validate, TRIAL_SECONDS)))
    total, memory = left * step + count * validation, max(ranks.gather(_peak_gib(updates.device)))
    validating = f" and {validation:,.1f} s a validation" if count else ""
    say(
        f"Measured over {_count(len(times), 'update')}: {step:.3g} s an update{validating}. The "
        f"{left:,} to come would take about {timedelta(seconds=round(total))} (h:mm:ss), and "
        f"{memory:.1f} GiB of {'GPU ' if updates.device.type == 'cuda' else ''}memory."
    )
    say("This was a dry run: nothing was saved.")
    return {
        "update_seconds": step,
        "validation_seconds": validation,
        "total_seconds": total,
        "memory_gib": memory,
    }


def _time_updates(updates: Updates[Any], done: int) -> list[float]:
    times: list[float] = []
    with closing(updates.batches(done, min(done + MOST_TRIED, updates.stop))) as batches:
        before = time.perf_counter()
        for batch in batches:
            updates.apply(batch).cpu()  # which waits for the device
            times.append((now := time.perf_counter()) - before)
            before = now
            if any(ranks.total(len(times) >= FEWEST_TRIED and sum(times) > TRIAL_SECONDS)):
                break
    return times


def _validations(updates: Updates[Any], done: int) -> int:
    settings, every = updates.settings, updates.between_validations
    if not (settings.data and Split.exists(settings.data, settings.val_split)):
        return 0
    at_start = bool(done == 0 and settings.validate_start and settings.init)
    return at_start + math.ceil(updates.stop / every) - done // every


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
