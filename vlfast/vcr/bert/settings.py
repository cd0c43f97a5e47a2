"""The settings of BERT's adaptation to VCR. Each is a flag, and its docstring is the help."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from vlfast.engine.schedule import Schedule
from vlfast.engine.settings import require_range
from vlfast.models.settings import EncoderRecipe

if TYPE_CHECKING:
    from torch import Tensor


SHORT_WARMUP = 0.2  # about the published run's share: 10,000 of 53,230 updates


@dataclass(frozen=True, kw_only=True)
class BertRecipe(EncoderRecipe):
    """Adapts BERT to VCR. An item is a query with one response, so a question has eight."""

    token_mask_rate: float = 0.15
    """The share of a pair's pieces that are chosen for the masked-word loss."""
    most_masked: int = 20
    """The most pieces chosen in one pair."""
    warmup: float | str = 0.0
    """Updates of linear warm-up, a percentage of the run or, if below 1, a share of the horizon. A
    run that would end within its warm-up warms up for its first fifth."""

    select: Literal["q_a", "qa_r", "q_ar"] = "q_ar"
    """The validation metric that chooses best/."""
    val_questions: int | None = None
    """Validates on this many questions from the start of the split. None is all of them."""

    method = "vcr_bert"
    hooks = ("loss",)  # sharding, which is all that reads the result, runs no user's code

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "most_masked", "val_questions")
        require_range(self, 0, 1, "token_mask_rate")

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """One loss a pair, from [pairs, 2] and [pairs]. 0 is a correct response."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, labels, reduction="none")

    def at_demo_scale(self) -> Self:
        steps = 600
        return replace(
            self, steps=steps, epochs=None, validate_every=steps, lr=1e-3, warmup=0.1, dropout=0.0
        )

    def schedule_for(self, length: int) -> Schedule:
        schedule = super().schedule_for(length)
        if schedule.warmup >= schedule.horizon:  # the rate would neither peak nor decay
            return replace(schedule, warmup=SHORT_WARMUP * schedule.horizon)
        return schedule
