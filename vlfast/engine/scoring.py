"""Scores groups of items, each on one rank."""

from collections.abc import Callable, Sequence, Sized
from contextlib import closing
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
    with (
        progress(title, sum(map(len, groups)), unit) as advance,
        closing(coming) as batches,
    ):
        for turn, batch in enumerate(batches):
            parts.append(score(batch))
            advance(sum(map(len, groups[turn * count : (turn + 1) * count])))
    if not ranks.active():
        return torch.cat(parts)
    by_rank = ranks.gather([part.cpu() for part in parts])
    return torch.cat([by_rank[at % count][at // count] for at in range(len(groups))]).to(device)
