"""Ranks and NDCG per round. `vlfast.metrics` checks the arguments and averages the results.

Scores are contiguous [rounds, options] in float32 or float64: a numpy array on the host, or a
tensor from `kernel_scores` for the CUDA kernels. Everything else is a numpy array. The definitions
sort in numpy, since metrics need no torch.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlfast.ops import dispatch

if TYPE_CHECKING:
    from torch import Tensor

    Scores = NDArray[Any] | Tensor


def kernel_scores(scores: Any) -> Tensor | None:
    """A tensor as the kernels take it, or None if it is to be ranked on the host."""
    usable = scores.is_floating_point() and dispatch.on_gpu(scores)
    if not (usable and dispatch.use_kernel("ranking", scores)):
        return None
    return (scores if scores.itemsize == 8 else scores.float()).detach().contiguous()


def true_ranks(scores: Scores, truth: NDArray[np.int64]) -> NDArray[np.int32]:
    """The rank of option `truth[r]` in each round r, from 1; 0 where the round holds a NaN."""
    if not isinstance(scores, np.ndarray):
        return _launch("ranks_cuda", scores, [truth], truth.shape, "int32")
    if dispatch.switched_off("ranking"):
        return ranks_reference(scores)[np.arange(len(truth)), truth]
    return dispatch.extension.true_ranks(scores, truth, _threads())


def option_ranks(scores: Scores) -> NDArray[np.int32]:
    """Every option's rank, from 1; a row of 0 where the round holds a NaN."""
    if not isinstance(scores, np.ndarray):
        return _launch("ranks_cuda", scores, [None], scores.shape, "int32")
    if dispatch.switched_off("ranking"):
        return ranks_reference(scores)
    return dispatch.extension.option_ranks(scores, _threads())


def ndcg(scores: Scores, rows: NDArray[np.int64], relevance: NDArray[Any]) -> NDArray[np.float64]:
    """The NDCG of `scores[rows[d]]` against `relevance[d]`; -1 where no option is relevant."""
    if not isinstance(scores, np.ndarray):
        arrays = [rows, relevance.astype(np.float64)]
        return _launch("ndcg_cuda", scores, arrays, rows.shape, "float64")
    if dispatch.switched_off("ranking"):
        return ndcg_reference(scores[rows], relevance)
    return dispatch.extension.ndcg(scores, rows, relevance, _threads())


def ranks_reference(scores: NDArray[Any]) -> NDArray[np.int32]:
    ranks = np.argsort(-scores, kind="stable").argsort() + 1
    return np.where(np.isnan(scores).any(1, keepdims=True), 0, ranks).astype(np.int32)


def ndcg_reference(scores: NDArray[Any], relevance: NDArray[Any]) -> NDArray[np.float64]:
    relevant = np.count_nonzero(relevance, axis=1)

    def gain(order: NDArray[Any]) -> NDArray[np.float64]:
        ranks = ranks_reference(order)
        return (relevance * (ranks <= relevant[:, None]) / np.log2(ranks + 1.0)).sum(1)

    return np.divide(
        gain(scores), gain(relevance), out=np.full(len(scores), -1.0), where=relevant > 0
    )


def tally(
    scores: Any, truth: Any, round_ids: Any, relevance: Any
) -> tuple[NDArray[Any], NDArray[np.float64]] | None:
    """The rounds with each rank from 0, and each dialog's NDCG, with one read from the GPU.

    It takes `visdial_metrics`' arguments where all are contiguous int64 or float32 tensors on one
    GPU. For any others, or any bad value, it returns None.
    """
    import torch

    if scores.dim() != 3 or not scores.numel() or not dispatch.use_kernel("tally", scores):
        return None
    dialogs, rounds, options = shape = scores.shape
    wanted = [(scores, torch.float32, shape), (truth, torch.int64, shape[:2])]
    if dense := round_ids is not None or relevance is not None:
        wanted += (round_ids, torch.int64, (dialogs,)), (relevance, torch.float32, shape[::2])
    device = scores.device
    for tensor, dtype, size in wanted:
        usable = isinstance(tensor, torch.Tensor) and tensor.is_contiguous()
        if not usable or (tensor.dtype, tensor.shape, tensor.device) != (dtype, size, device):
            return None

    result = scores.new_zeros(options + 1 + dense * dialogs, dtype=torch.float64)
    addresses = map(dispatch.address, (truth, round_ids, relevance, result))
    dispatch.launch("tally_cuda", scores, scores.data_ptr(), dialogs, rounds, options, *addresses)
    values = result.cpu().numpy()
    if values[0] or math.isnan(values.sum()):
        return None
    return values[: options + 1], values[options + 1 :]


def _launch(
    kernel: str,
    scores: Tensor,
    arrays: Sequence[NDArray[Any] | None],
    shape: tuple[int, ...],
    dtype: str,
) -> NDArray[Any]:
    """Copies `arrays` to the device, runs a warp per row of the result, and copies that back."""
    import torch

    inputs = [None if a is None else torch.tensor(a, device=scores.device) for a in arrays]
    result = scores.new_empty(shape, dtype=getattr(torch, dtype))
    table = (scores.data_ptr(), scores.dtype == torch.float64, shape[0], scores.shape[1])
    dispatch.launch(kernel, scores, *table, *map(dispatch.address, (*inputs, result)))
    return result.numpy(force=True)


def _threads() -> int:
    """OMP_NUM_THREADS, which also limits torch and numpy, or else the usable cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal():
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
