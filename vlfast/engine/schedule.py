"""A run's learning rates and validations, in updates, and what it does when validation stalls.

The rules for a stall are functions of the validation scores so far, higher being better, so
resuming needs no other state.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Shape = Literal["linear", "drops", "plateau"]

DROPS = 60, 80  # percent of the horizon
PERCENT = re.compile(r"\d{1,6}(\.\d+)?%")
FACTOR, PATIENCE, COOLDOWN, THRESHOLD = 0.5, 1, 2, 1e-4  # of the plateau rule


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    warmup: float
    horizon: int
    floor: float
    fitted: bool  # whether one update takes the peak itself, and none takes 0

    def rate(self, peak: float, step: int) -> float:
        """The learning rate of update `step`, counted from 1."""
        if self.shape == "plateau":  # whose cuts are already in `peak`
            return peak
        if step < self.warmup:
            share = step / self.warmup
        elif self.fitted and step == max(1, math.ceil(round(self.warmup, 6))):
            share = 1.0
        elif self.shape == "drops":
            share = 0.1 ** sum(100 * step > percent * self.horizon for percent in DROPS)
        elif self.fitted and step >= self.horizon:  # half the last rate that is above 0
            share = 0.5 / max(self.horizon - self.warmup, 1)
        else:
            share = (self.horizon - step) / max(self.horizon - self.warmup, 1e-9)
        return max(min(self.floor, peak), peak * share)


def updates_in(span: int | str, length: int) -> int:
    """A number of updates, or a percentage of `length` as one."""
    return max(1, round(float(span[:-1]) * length / 100)) if isinstance(span, str) else span


def plateau_cut(scores: Sequence[float]) -> float:
    """The share of the rate that torch's `ReduceLROnPlateau` leaves with the constants above."""
    cut, best, stalled, cooling = 1.0, -math.inf, 0, 0
    for score in scores:
        if score > best * (1 + math.copysign(THRESHOLD, best)):
            best, stalled = score, 0
        else:
            stalled += 1
        if cooling:
            cooling, stalled = cooling - 1, 0
        if stalled > PATIENCE:
            cut, cooling, stalled = cut * FACTOR, COOLDOWN, 0
    return cut


def out_of_patience(scores: Sequence[float], patience: int | None) -> bool:
    """Whether the best score, the earliest on ties, lies `patience` or more back."""
    if not scores or patience is None:
        return False
    return len(scores) - 1 - scores.index(max(scores)) >= patience
