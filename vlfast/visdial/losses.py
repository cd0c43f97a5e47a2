"""VisDial's objectives, each with one value a round."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from vlfast.models.losses import ranking_score


@dataclass(frozen=True)
class Rounds:
    """What a loss reads: whole rounds, with no filler. Option 0 of each is the true answer."""

    logits: Tensor  # [rounds, options, 2]; class 0 means that the option is correct
    relevance: Tensor | None  # [rounds, options], under the dense objective
    # [rounds, options]: the places beyond a round's options. An experiment's `loss` gets rounds of
    # one length at a time, and so None.
    absent: Tensor | None = None

    @property
    def scores(self) -> Tensor:
        """[rounds, options]: z0 - z1, which ranks."""
        return ranking_score(self.logits)


def nsp_loss(logits: Tensor, absent: Tensor | None = None) -> Tensor:
    """The options' mean cross-entropy, with class 0 for the true one and class 1 for the others."""
    log_chances = logits.log_softmax(-1)
    counts = logits.shape[1] if absent is None else (~absent).sum(1)
    return -(log_chances[:, 0, 0] + _filled(log_chances[..., 1], absent, 0)[:, 1:].sum(1)) / counts


def softmax_loss(logits: Tensor, absent: Tensor | None = None) -> Tensor:
    return -_filled(ranking_score(logits), absent).log_softmax(1)[:, 0]


def dense_loss(
    scores: Tensor, relevance: Tensor, normalised: bool, absent: Tensor | None = None
) -> Tensor:
    """Σ y·(log y - log softmax(scores)). Normalised, a round with no relevant option has y = 0."""
    relevance = _filled(relevance.to(scores.dtype), absent, 0 if normalised else -math.inf)
    targets = functional.normalize(relevance, p=1, dim=1) if normalised else relevance.softmax(1)
    log_chances = _filled(_filled(scores, absent).log_softmax(1), absent, 0)
    return functional.kl_div(log_chances, targets, reduction="none").sum(1)


def _filled(values: Tensor, absent: Tensor | None, value: float = -math.inf) -> Tensor:
    return values if absent is None else values.masked_fill(absent, value)
