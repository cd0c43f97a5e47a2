"""95% percentile intervals from resampling images.

An image's rounds or questions are drawn together, since their errors are not independent.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlfast.analysis.saved import load_scores
from vlfast.errors import InputError
from vlfast.scores import Scores, join

RESAMPLES = 2000
FEW_IMAGES = 30  # below this, the intervals are clearly too narrow

Runs = Path | str | Scores | Sequence[Path | str | Scores]


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def intervals(runs: Runs, *, seed: int = 0, resample_runs: bool = False) -> dict[str, Interval]:
    """Each metric of a run, an evaluation folder or a scores file; of several, their mean.

    `resample_runs` also draws the runs with replacement, to add the variance between seeds.
    """
    return _bootstrap([_loaded(runs)], seed, resample_runs)


def compare(
    baseline: Runs, other: Runs, *, seed: int = 0, resample_runs: bool = False
) -> dict[str, Interval]:
    """`other` minus `baseline`, with the same draws for both. All must have scored the same items.

    Either may be several seeds of one recipe, as in `intervals`.
    """
    return _bootstrap([_loaded(other), _loaded(baseline)], seed, resample_runs)


def chances(baseline: Scores, other: Scores, seed: int = 0) -> dict[str, float]:
    """How often each metric differs as much if the two models swap random images' results.

    Unlike an interval, this p-value holds for any number of images. The items must be joined.
    """
    _, owners = np.unique(baseline.arrays["image_id"], return_inverse=True)
    signs = (
        np.random.default_rng([seed, 2]).integers(
            2, size=(RESAMPLES, owners.max() + 1), dtype=np.int8
        )
        * 2
        - 1
    )
    before, after, found = baseline.values(), other.values(), {}
    for name in before.keys() & after.keys():
        gains = np.bincount(owners, np.nan_to_num(after[name] - before[name]))
        extreme = np.abs(np.einsum("ri,i", signs, gains)) >= abs(gains.sum()) - 1e-9
        least = 2.0 ** (1 - np.count_nonzero(gains))  # of swapping none, or all
        found[name] = min(max((1 + extreme.sum()) / (1 + RESAMPLES), least), 1.0)
    return found


def _loaded(runs: Runs) -> list[Scores]:
    each = [runs] if isinstance(runs, Path | str | Scores) else list(runs)
    if not each:
        raise InputError("The list of runs is empty. Give at least one folder or scores file.")
    return [run if isinstance(run, Scores) else load_scores(run) for run in each]


def _bootstrap(sides: list[list[Scores]], seed: int, resample_runs: bool) -> dict[str, Interval]:
    """Of the first side, less any second one."""
    members = [member for side in sides for member in side]
    members = join(members) if len(members) > 1 else members
    values = [member.values() for member in members]
    names = [name for name in values[0] if all(name in own for own in values)]
    if not names:
        raise InputError(
            f"No metric is defined for {' and '.join(member.source for member in members)}. Give "
            "scores of one task on a labelled split."
        )
    table = np.array([[own[name] for name in names] for own in values])  # [runs, metrics, items]
    images, owners = np.unique(members[0].arrays["image_id"], return_inverse=True)
    # The labels are shared, so one run shows which items have each metric.
    columns = np.concatenate([np.nan_to_num(table), ~np.isnan(table[:1])])
    by_image = [np.bincount(owners, column) for column in columns.reshape(-1, len(owners))]
    totals = _draws(len(images), seed) @ np.array(by_image).T
    totals = totals.reshape(1 + RESAMPLES, -1, len(names))
    with np.errstate(invalid="ignore"):  # a draw may hold no dense round
        means = totals[:, :-1] / totals[:, -1:]

    rng, estimates = np.random.default_rng([seed, 1]), []
    for runs in np.split(means, np.cumsum([len(side) for side in sides])[:-1], 1):
        if resample_runs:
            drawn = rng.integers(runs.shape[1], size=(RESAMPLES, runs.shape[1], 1))
            runs[1:] = np.take_along_axis(runs[1:], drawn, 1)
        estimates.append(runs.mean(1))
    estimate = estimates[0] - sum(estimates[1:])
    rows = np.stack([estimate[0], *np.nanquantile(estimate[1:], [0.025, 0.975], 0)], 1)
    return {name: Interval(*row) for name, row in zip(names, rows.tolist(), strict=True)}


@functools.lru_cache(1)
def _draws(images: int, seed: int) -> NDArray[np.uint8]:
    """How often each image is drawn: [1 + resamples, images]. Row 0 is the data as they are."""
    rng, counts = np.random.default_rng(seed), np.ones((1 + RESAMPLES, images), np.uint8)
    for row in counts[1:]:
        row[:] = np.bincount(rng.integers(images, size=images), minlength=images)
    return counts
