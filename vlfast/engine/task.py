"""What a method gives the training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine.settings import Training

B = TypeVar("B")


class Group(NamedTuple):
    """How a parameter is optimised."""

    peak_rate: float
    decay: float


@dataclass(frozen=True)
class Pass(Generic[B]):
    """The part of an update's batch that takes one backward pass."""

    batch: B
    counts: dict[str, int]  # per loss, the number of terms in this pass's sum
    # Whether a CUDA graph of one pass serves every other whose tensors have the same shapes.
    capturable: bool = False


class Task(Protocol[B]):
    @property
    def model(self) -> nn.Module:
        """On the device, in float32."""

    @property
    def item_shards(self) -> NDArray[np.integer]:
        """The shard of each training item."""

    @property
    def shard_source(self) -> Split | None:
        """The split whose shards `passes` reads, unless it has all it needs at hand."""

    @property
    def fingerprint(self) -> str:
        """Identifies the data, wherever it lies."""

    def compute_parameters(self) -> list[nn.Parameter]:
        """The parameters that take the compute precision."""

    def group(self, name: str) -> Group: ...

    def sizes(self, items: NDArray[np.integer]) -> NDArray[np.integer]:
        """About how many tokens each item has, judging by the index."""

    def passes(
        self, epoch: int, items: NDArray[np.integer], shares: Sequence[NDArray[np.integer]] = ()
    ) -> list[Pass[B]]:
        """This rank's items of one update, split to fit memory. Called on several threads at once.

        `shares` has every rank's items, if there are several. A model with batch norms makes one
        pass, which is capturable only if it has the same shapes on all ranks.
        """

    def losses(self, batch: B) -> dict[str, Tensor]:
        """Each loss summed, not averaged, under the names in the pass's counts."""

    def validate(self) -> dict[str, float] | None:
        """The validation metrics, or None without a validation split."""

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Writes a snapshot of the parameters and buffers. Called while training goes on."""


def validates(recipe: Training) -> bool:
    """Whether to open the validation split. Only the default one may be absent."""
    assert recipe.data is not None
    if recipe.val_split != Training.val_split or Split.exists(recipe.data, recipe.val_split):
        return True
    say(f"{recipe.data} has no val split: nothing is validated, and best/ follows last/.")
    return False
