"""What a run does when validation stalls.

Both rules are functions of the validation scores so far, higher being better, so resuming needs no
other state.
"""

import math
from collections.abc import Sequence

FACTOR, PATIENCE, COOLDOWN, THRESHOLD = 0.5, 1, 2, 1e-4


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
