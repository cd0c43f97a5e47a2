"""Scores groups of items, each on one rank."""

import time
from collections.abc import Callable, Sequence, Sized
from contextlib import closing
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.console import progress
from vlfast.data.reader import Split
from vlfast.engine import ranks
from vlfast.engine.loader import prefetch
from vlfast.engine.task import B

G = TypeVar("G", bound=Sized)

_trial_seconds: ContextVar[float | None] = ContextVar("trial_seconds", default=None)


class _Tried(Exception):
    """Ends a trial, with the seconds that the rest of its groups would take."""


def estimate_seconds(work: Callable[[], object], trial: float) -> float:
    """How long `work` takes, from about `trial` seconds of the `score_groups` that it calls."""
    token, start, rest = _trial_seconds.set(trial), time.perf_counter(), 0.0
    try:
        work()
    except _Tried as tried:
        (rest,) = tried.args
    finally:
        _trial_seconds.reset(token)
    return time.perf_counter() - start + rest


@torch.no_grad()
def score_groups(
    groups: Sequence[G],
    build: Callable[[G], B],
    score: Callable[[B], Tensor],
    device: torch.device,
    workers: int,
    title: str,
    unit: str,
    source: tuple[Split, NDArray[np.integer]] | None = None,
) -> Tensor:
    """All groups' scores back to back, on every rank. The ranks must give the same groups.

    They take whole groups in turn, so a score does not depend on how many they are. If `build`
    reads shards, `source` has the split and each item's sample, and the groups go shard by shard.
    """
    count, own = ranks.count(), groups[ranks.rank() :: ranks.count()]
    coming = prefetch(build, own, device, workers)
    if source:
        split, samples = source
        coming = split.scan(coming, (samples[np.asarray(group)] for group in own))
    parts: list[Tensor] = []
    trial, start = _trial_seconds.get(), time.perf_counter()
    with (
        progress(title, sum(map(len, groups)), unit) as advance,
        closing(coming) as batches,
    ):
        for turn, batch in enumerate(batches):
            parts.append(score(batch))
            advance(sum(map(len, groups[turn * count : (turn + 1) * count])))
            if trial is not None and time.perf_counter() - start > trial:
                break
    if trial is not None:  # on every rank, so that none waits for the others' scores
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        done, left = (sum(map(len, some)) for some in (own[: len(parts)], own[len(parts) :]))
        raise _Tried((time.perf_counter() - start) * left / max(done, 1))
    if not ranks.active():
        return torch.cat(parts)
    by_rank = ranks.gather([part.cpu() for part in parts])
    return torch.cat([by_rank[at % count][at // count] for at in range(len(groups))]).to(device)
