"""The settings of TAB-VCR and R2C. Each recipe field is a flag, and its docstring is the help."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from vlfast.engine.settings import Training, require_range
from vlfast.errors import InputError

if TYPE_CHECKING:
    from vlfast.vcr.task import VcrTask

Subtask = Literal["answer", "rationale"]
Resident = Literal["auto", "always", "never"]

ACCURACIES: dict[Subtask, str] = {"answer": "q_a", "rationale": "qa_r"}
SIZES = "object_width", "hidden", "mlp_width"


@dataclass(frozen=True, kw_only=True)
class VcrRecipe(Training):
    """Trains TAB-VCR or R2C. An item is a question, and a batch is never split."""

    head: Literal["tabvcr", "r2c"]
    subtask: Subtask
    """Which responses the model chooses among."""
    select: Literal["q_a", "qa_r"]
    """The validation metric that chooses best/: the subtask's accuracy."""
    new_tags: bool = True
    """Whether untagged nouns are grounded in the detections that they match."""
    shared_encoder: bool = True
    """Whether queries and responses pass through the same LSTM."""
    downsample: bool = True
    """Whether object features pass through the downsample net, or reach the LSTM raw."""
    adapt: bool = False
    """Lets --init take other features or embeddings, by resetting the layers that depend on them,
    and lets it change the subtask or the use of new tags."""

    object_width: int | None = None
    """The downsample net's output (512). Here and in the next two, None follows --init, or else
    takes the paper's value."""
    hidden: int | None = None
    """An LSTM's width in each direction (256)."""
    mlp_width: int | None = None
    """The last hidden layer (512, and 1024 in R2C)."""
    dropout: float = 0.3
    """Before each LSTM, with one mask a sequence, and in R2C's last layers."""
    object_dropout: float = 0.1
    """Before the downsample net."""

    resident: Resident = "auto"
    """Whether embeddings and features stay in the device's memory, or are read for each batch.
    auto keeps them if they fit. The results are the same."""

    may_change = (*Training.may_change, "resident")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, *SIZES)
        require_range(self, 0, 0.99, "dropout", "object_dropout")
        if self.select != ACCURACIES[self.subtask]:
            raise InputError(f"--subtask {self.subtask} needs --select {ACCURACIES[self.subtask]}.")

    def task(self, resume: Path | None) -> "VcrTask":
        from vlfast.vcr.task import VcrTask

        return VcrTask(self, resume)

    def at_demo_scale(self) -> Self:
        return replace(
            self, epochs=3, batch_size=32, lr=5e-3, object_width=32, hidden=32, mlp_width=64
        )

    def with_demo(self, folder: Path) -> Self:
        from vlfast.vcr.demo import write_demo

        return replace(self, data=write_demo(folder))
