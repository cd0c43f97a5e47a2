"""The settings of both stages. Each recipe field is a flag, and its docstring is the help."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from vlfast.engine.settings import added, require_range
from vlfast.models.settings import EncoderRecipe

if TYPE_CHECKING:
    from torch import Tensor


CC, VQA = "cc", "vqa"  # the methods, as manifests and checkpoints name them
TABLE = "sentences"
OBJECTIVE = "answer_objective"  # in a checkpoint's record; without it, the head is binary
LEAST_CONSENSUS = 9  # on VQA v2's train and val, this leaves the usual 3,129 answers
MASK_RATE = 0.15


@dataclass(frozen=True)
class Limits:
    """How much of a sentence and its image a model reads. Checkpoints record these."""

    max_length: int
    max_regions: int | None  # None is all


LIMITS = {CC: Limits(36, 37), VQA: Limits(16, 100)}  # ViLBERT's


@dataclass(frozen=True, kw_only=True)
class PretrainRecipe(EncoderRecipe):
    adapt: bool = False
    """Lets --init take data with other features, words or answers, by resetting the layers that
    depend on them."""
    max_length: int
    """Tokens in a sentence, CLS and SEP included."""
    max_regions: int | None = None
    """Rows of an image, the whole-image row included; later regions are dropped. None reads them
    all, except that VQA takes 99 of the published features' 100, as ViLBERT does."""
    dropout: float = 0.1
    """The answer head's own is 0.5, unless this is 0."""
    val_items: int | None = None
    """Validates on this many sentences from the start of the split. None is all of them."""

    demo_steps: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 3, math.inf, "max_length")
        require_range(self, 1, math.inf, "max_regions", "val_items")

    def at_demo_scale(self) -> Self:
        steps = self.demo_steps
        return replace(
            self, steps=steps, epochs=None, validate_every=steps, batch_size=32, dropout=0.0
        )


@dataclass(frozen=True, kw_only=True)
class CcRecipe(PretrainRecipe):
    """Trains on Conceptual Captions. An item is an image with its caption, or with another's."""

    token_mask_rate: float = MASK_RATE
    region_mask_rate: float = MASK_RATE
    text_lr_share: float = 0.1
    """The share of --lr that the text stream's embeddings and layers get."""
    select: Literal["alignment", "words", "regions"] = "alignment"
    """The validation accuracy that chooses best/."""

    method = CC
    demo_steps = 250

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 1, "token_mask_rate", "region_mask_rate")
        require_range(self, 0, math.inf, "text_lr_share")

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """Each caption's alignment loss, from [captions, 2] and [captions]. 1 is a mismatch."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, labels, reduction="none")

    def at_demo_scale(self) -> Self:
        return replace(super().at_demo_scale(), lr=5e-4, text_lr_share=1.0)


@dataclass(frozen=True, kw_only=True)
class VqaRecipe(PretrainRecipe):
    """Trains on VQA. An item is a question."""

    head_lr: float = 1e-4
    """The answer head's peak rate."""
    objective: Literal["binary", "softmax"] = added("binary", earlier="binary")
    """binary fits each answer alone, as ViLBERT does. softmax makes the answers compete."""
    new_head: Literal["random", "fitted"] = added("random", earlier="random")
    """How a new answer head starts. random is ViLBERT's way. fitted starts at each answer's share
    of the training votes, and has larger gains, so that it learns sooner."""
    select: Literal["accuracy"] = "accuracy"
    """The validation metric that chooses best/."""

    method = VQA
    demo_steps = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, math.inf, "head_lr")

    def loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """One loss a question, summed over answers. Both arguments are [questions, answers]."""
        from torch.nn import functional

        if self.objective == "softmax":  # a question with no listed answer adds nothing
            return -(functional.normalize(targets, p=1, dim=1) * logits.log_softmax(1)).sum(1)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def at_demo_scale(self) -> Self:
        return replace(super().at_demo_scale(), lr=2e-4, head_lr=3e-3)
