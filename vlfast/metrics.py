"""VisDial's metrics: MRR, recall at 1, 5 and 10, mean rank and NDCG.

Higher scores rank first, ranks start at 1, and a tie goes to the lower option index. Arguments may
be numpy arrays, tensors on any device or nested lists, of any real dtype. This module does not
import torch.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlfast.errors import InputError
from vlfast.ops import ranking

if TYPE_CHECKING:
    from torch import Tensor

    Values = ArrayLike | Tensor

RECALL_AT = (1, 5, 10)
LOWER_IS_BETTER = {"mean_rank"}


def visdial_metrics(
    scores: Values,
    gt_index: Values,
    relevance: Values | None = None,
    dense_round_id: Values | None = None,
) -> dict[str, float]:
    """`mrr`, `r1`, `r5`, `r10` (fractions) and `mean_rank` of scores [dialogs, rounds, options].

    `gt_index` [dialogs, rounds] is each round's true option, from 0. `relevance` [dialogs, options]
    describes each dialog's round `dense_round_id` [dialogs], from 1. It adds `ndcg`, and
    `ndcg_excluded`: how many of those rounds have no relevant option and are left out of it. If
    all are left out, `ndcg` is absent.
    """
    if _is_tensor(scores) and (found := ranking.tally(scores, gt_index, dense_round_id, relevance)):
        return _means(found[0], None if relevance is None else found[1])
    table = _scores(scores, ("dialogs", "rounds", "options"))
    _together(relevance=relevance, dense_round_id=dense_round_id)
    rows = None
    if dense_round_id is not None:
        dialogs, rounds, _ = table.shape
        round_ids = _indices("dense_round_id", dense_round_id, (dialogs,), 1, rounds)
        rows = np.arange(dialogs) * rounds + round_ids - 1
    return _metrics(table, gt_index, rows, relevance)


def round_metrics(
    scores: Values,
    gt_index: Values,
    dense_rounds: Values | None = None,
    relevance: Values | None = None,
) -> dict[str, float]:
    """`visdial_metrics` for scores [rounds, options] of which only some rounds are dense.

    `relevance` [dense, options] describes the rows `dense_rounds` [dense] of `scores`, from 0.
    """
    table, rows = _flat(scores, dense_rounds, relevance)
    return _metrics(table, gt_index, rows, relevance)


def metrics_by_round(
    scores: Values,
    gt_index: Values,
    dense_rounds: Values | None = None,
    relevance: Values | None = None,
) -> dict[str, NDArray[np.float64]]:
    """The values [rounds] that `round_metrics` averages. `ndcg` is NaN where a round has none."""
    table, rows = _flat(scores, dense_rounds, relevance)
    values = _of_ranks(_true_ranks(table, gt_index))
    if rows is not None and relevance is not None:
        ndcg = _ndcg(table, rows, relevance)
        if (defined := ndcg >= 0).any():
            values["ndcg"] = np.full(len(table), np.nan)
            values["ndcg"][rows[defined]] = ndcg[defined]
    return values


def option_ranks(scores: Values) -> NDArray[np.int32]:
    """The rank of every option in scores [..., options], as a numpy array of the same shape."""
    table = _scores(scores)
    ranks = ranking.option_ranks(table.reshape(-1, table.shape[-1]))
    if not ranks[:, 0].all():
        raise _nan_error(table)
    return ranks.reshape(table.shape)


def _flat(
    scores: Values, dense_rounds: Values | None, relevance: Values | None
) -> tuple[ranking.Scores, NDArray[np.int64] | None]:
    table = _scores(scores, ("rounds", "options"))
    _together(relevance=relevance, dense_rounds=dense_rounds)
    if dense_rounds is None:
        return table, None
    rows = _array("dense_rounds", dense_rounds)
    return table, _indices("dense_rounds", rows, (rows.size,), 0, len(table) - 1)


def _metrics(
    scores: ranking.Scores,
    gt_index: Values,
    dense_rows: NDArray[np.int64] | None,
    relevance: Values | None,
) -> dict[str, float]:
    counts = np.bincount(_true_ranks(scores, gt_index), minlength=scores.shape[-1] + 1)
    if dense_rows is None or relevance is None:
        return _means(counts, None)
    return _means(counts, _ndcg(scores, dense_rows, relevance))


def _means(counts: NDArray[Any], ndcg: NDArray[np.float64] | None) -> dict[str, float]:
    """`counts` is the number of rounds with each rank, from 0."""
    names, values = _by_rank(len(counts) - 1)
    means = (values * counts[1:]).sum(1) / counts.sum()
    metrics = dict(zip(names, means.tolist(), strict=True))
    if ndcg is not None:
        defined = ndcg[ndcg >= 0]
        if defined.size:
            metrics["ndcg"] = float(defined.sum()) / defined.size
        metrics["ndcg_excluded"] = ndcg.size - defined.size
    return metrics


@functools.lru_cache(8)
def _by_rank(options: int) -> tuple[list[str], NDArray[np.float64]]:
    values = _of_ranks(np.arange(1, options + 1))
    return list(values), np.stack(list(values.values()))


def _true_ranks(scores: ranking.Scores, gt_index: Values) -> NDArray[np.int32]:
    *leading, options = scores.shape
    truth = _indices("gt_index", gt_index, tuple(leading), 0, options - 1).ravel()
    if not truth.size:
        raise InputError(f"scores has shape {list(scores.shape)}. Pass at least one round.")
    ranks = ranking.true_ranks(scores.reshape(-1, options), truth)
    if not ranks.all():
        raise _nan_error(scores)
    return ranks


def _of_ranks(ranks: NDArray[np.integer]) -> dict[str, NDArray[Any]]:
    recalls = {f"r{k}": 1.0 * (ranks <= k) for k in RECALL_AT}
    return {"mrr": 1 / ranks, **recalls, "mean_rank": 1.0 * ranks}


def _ndcg(scores: ranking.Scores, rows: NDArray[np.int64], relevance: Values) -> NDArray[Any]:
    options = scores.shape[-1]
    rounds = scores.reshape(-1, options)
    return ranking.ndcg(rounds, rows, _relevance(relevance, len(rows), options))


def _scores(values: Values, axes: tuple[str, ...] | None = None) -> ranking.Scores:
    on_device = ranking.kernel_scores(values) if _is_tensor(values) else None
    scores = _ordered_floats(_array("scores", values)) if on_device is None else on_device
    if not scores.ndim or not scores.shape[-1] or (axes and scores.ndim != len(axes)):
        raise InputError(
            f"scores has shape {list(scores.shape)}. "
            f"Pass [{', '.join(axes or ('...', 'options'))}], with at least one option."
        )
    return scores


def _ordered_floats(array: NDArray[Any]) -> NDArray[Any]:
    """Floats in the same order as the values, and with no ties that those lack."""
    floats = _floats(array)
    if array.dtype.kind == "f":
        exact = array.itemsize <= floats.itemsize
    else:
        exact = np.abs(floats).max(initial=0) < 2**53
    if exact:
        return floats
    places = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    return _floats(np.where(np.isnan(floats), np.nan, places))


def _floats(array: NDArray[Any]) -> NDArray[Any]:
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def _relevance(values: Values, dense: int, options: int) -> NDArray[Any]:
    relevance = _floats(_array("relevance", values))
    if dense or relevance.size:  # an empty list has no second axis
        _check_shape("relevance", relevance, (dense, options))
    if not 0 <= relevance.min(initial=0) <= relevance.max(initial=0) < np.inf:
        where = _first("relevance", relevance, ~np.isfinite(relevance) | (relevance < 0))
        raise InputError(f"{where}. Relevance must be finite and at least 0.")
    return relevance


def _indices(
    name: str, values: Values, shape: tuple[int, ...], low: int, high: int
) -> NDArray[np.int64]:
    array = _array(name, values)
    if array.dtype == bool:
        raise InputError(f"{name} holds booleans. Pass indices, not a mask.")
    _check_shape(name, array, shape)
    valid = (array >= low) & (array <= high)
    if array.dtype.kind == "f":
        valid &= array == np.floor(array)
    if not valid.all():
        where = _first(name, array, ~valid)
        raise InputError(f"{where}. It must be a whole number from {low} to {high}.")
    return np.require(array, np.int64, ["C_CONTIGUOUS", "ALIGNED"])


def _array(name: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(_on_host(values))
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Pass a regular array.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} has dtype {array.dtype}. Pass real numbers.")
    return array


def _on_host(values: Any) -> Any:
    """Replaces tensors, also within lists, by numpy arrays."""
    if _is_tensor(values):
        narrow = values.is_floating_point() and values.itemsize < 4  # numpy has no bfloat16
        return (values.float() if narrow else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and not isinstance(values[0], int | float):
        return [_on_host(value) for value in values]
    return values


def _is_tensor(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def _together(**arguments: Values | None) -> None:
    if len({value is None for value in arguments.values()}) > 1:
        raise InputError(f"NDCG needs both {' and '.join(arguments)}. Pass both or neither.")


def _check_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(f"{name} has shape {list(array.shape)}. These scores need {list(shape)}.")


def _nan_error(scores: ranking.Scores) -> InputError:
    array = _array("scores", scores)
    nans = np.isnan(array)
    return InputError(
        f"{_first('scores', array, nans)} (NaNs in all: {nans.sum()}), and a NaN has no rank. "
        "Check the model's weights and inputs."
    )


def _first(name: str, array: NDArray[Any], wrong: NDArray[np.bool]) -> str:
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    value = "NaN" if np.isnan(array[index]) else str(array[index])
    return f"{name}[{', '.join(map(str, index))}] is {value}"
