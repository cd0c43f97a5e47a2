"""VisDial's objectives, each with one value a round."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from vlfast.models.losses import ranking_score


@dataclass(frozen=True)
class Rounds:
    """What a loss reads: whole rounds, with no filler. Option 0 of each is the true answer."""

    logits: Tensor  # [rounds, options, 2]; class 0 means that the option is correct
    relevance: Tensor | None  # [rounds, options], under the dense objective

    @property
    def scores(self) -> Tensor:
        """[rounds, options]: z0 - z1, which ranks."""
        return ranking_score(self.logits)


def nsp_loss(logits: Tensor) -> Tensor:
    """The options' mean cross-entropy, with class 0 for the true one and class 1 for the others."""
    log_chances = logits.log_softmax(-1)
    return -(log_chances[:, 0, 0] + log_chances[:, 1:, 1].sum(1)) / logits.shape[1]


def softmax_loss(logits: Tensor) -> Tensor:
    return -ranking_score(logits).log_softmax(1)[:, 0]


def dense_loss(scores: Tensor, relevance: Tensor, normalised: bool) -> Tensor:
    """Σ y·(log y - log softmax(scores)). Normalised, a round with no relevant option has y = 0."""
    relevance = relevance.to(scores.dtype)
    targets = functional.normalize(relevance, p=1, dim=1) if normalised else relevance.softmax(1)
    return functional.kl_div(scores.log_softmax(1), targets, reduction="none").sum(1)
