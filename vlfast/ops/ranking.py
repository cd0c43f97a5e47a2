"""Ranks and NDCG per round. `vlfast.metrics` checks the arguments and averages the results.

Scores are contiguous [rounds, options] in float32 or float64. Indices are int64.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.ops import dispatch

Scores = NDArray[Any]


def true_ranks(scores: Scores, truth: NDArray[np.int64]) -> NDArray[np.int32]:
    """The rank of option `truth[r]` in each round r, from 1; 0 where the round holds a NaN."""
    return dispatch.extension.true_ranks(scores, truth, _threads())


def option_ranks(scores: Scores) -> NDArray[np.int32]:
    """Every option's rank, from 1; a row of 0 where the round holds a NaN."""
    return dispatch.extension.option_ranks(scores, _threads())


def ndcg(scores: Scores, rows: NDArray[np.int64], relevance: NDArray[Any]) -> NDArray[np.float64]:
    """The NDCG of `scores[rows[d]]` against `relevance[d]`; -1 where no option is relevant."""
    return dispatch.extension.ndcg(scores, rows, relevance, _threads())


def _threads() -> int:
    """OMP_NUM_THREADS, which also limits torch and numpy, or else the usable cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal():
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
