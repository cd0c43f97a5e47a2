"""VisDial's losses, each summed. `logits` is [rounds, options, 2], with the true option first."""

from torch import Tensor
from torch.nn import functional

from vlfast.models.losses import ranking_score


def nsp_loss(logits: Tensor) -> Tensor:
    """Cross-entropy with class 0 for the true option and class 1 for the others."""
    log_chances = logits.log_softmax(-1)
    return -log_chances[:, 0, 0].sum() - log_chances[:, 1:, 1].sum()


def softmax_loss(logits: Tensor) -> Tensor:
    return -ranking_score(logits).log_softmax(1)[:, 0].sum()


def dense_targets(relevance: Tensor, normalised: bool) -> Tensor:
    if normalised:  # a round with no relevant option gets zeros, and so no loss
        return functional.normalize(relevance, p=1, dim=1)
    return relevance.softmax(1)


def divergence(logits: Tensor, targets: Tensor) -> Tensor:
    """Σ y·(log y - log softmax(logits)) over [rows, classes]: the dense and the region loss."""
    return functional.kl_div(logits.log_softmax(1), targets.to(logits.dtype), reduction="sum")
