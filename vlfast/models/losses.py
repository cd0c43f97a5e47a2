"""What every method reads from the heads' logits."""

from torch import Tensor
from torch.nn import functional

from vlfast.models.packing import NO_LABEL


def ranking_score(logits: Tensor) -> Tensor:
    """z0 - z1 orders options as softmax(z)[0] does, without saturating into ties."""
    return logits[..., 0] - logits[..., 1]


def word_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Summed over the masked rows."""
    return functional.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum")


def divergence(logits: Tensor, targets: Tensor) -> Tensor:
    """Σ y·(log y - log softmax(logits)) over [rows, classes]: the dense and the region loss."""
    return functional.kl_div(logits.log_softmax(1), targets.to(logits.dtype), reduction="sum")
