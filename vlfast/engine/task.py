"""What a method gives the training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from vlfast.arrays import Indices
from vlfast.console import say
from vlfast.data.overlap import report_shared_images
from vlfast.data.reader import Split
from vlfast.engine.settings import Training
from vlfast.errors import InputError
from vlfast.ops.frozen import freeze

B = TypeVar("B")


class MixedPrecision(nn.Module):
    """A model in float32, some of whose parameters may compute in bf16."""

    def compute_parameters(self) -> list[nn.Parameter]:
        raise NotImplementedError

    def quantisable_weights(self, format: torch.dtype) -> list[Tensor]:
        """Those of the compute parameters whose products may take eight bits."""
        return []

    def compute_in(self, dtype: torch.dtype, quantised: torch.dtype | None = None) -> Self:
        """For scoring alone: it discards the float32 values that training needs.

        `quantised` is a format of eight bits for the largest products. Their rows keep `dtype`.
        """
        rounded = set(self.quantisable_weights(quantised) if quantised else ())
        if quantised and not rounded:
            raise InputError(
                f"{type(self).__name__} has no products of eight bits: only the BERT models do. "
                "Use --precision auto."
            )
        for parameter in self.compute_parameters():
            parameter.data = parameter.data.to(dtype)
            if parameter.dim() == 2:
                freeze(parameter, quantised if parameter in rounded else None)
        return self


class Group(NamedTuple):
    """How a parameter is optimised."""

    peak_rate: float
    decay: float


@dataclass(frozen=True)
class Pass(Generic[B]):
    """The part of an update's batch that takes one call of `losses`."""

    batch: B
    counts: dict[str, int]  # per loss, the main one first: the number of terms in this pass's sum
    # Whether a CUDA graph of one pass serves every other whose tensors have the same shapes.
    capturable: bool = False
    # Of an item too large for memory, the pieces before `batch`. Only a `Divisible` task has any.
    pieces: Sequence[Any] = ()


class Task(Protocol[B]):
    @property
    def model(self) -> nn.Module:
        """On the device, in float32."""

    @property
    def item_shards(self) -> Indices:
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

    def sizes(self, items: Indices) -> Indices:
        """About how many tokens each item has, judging by the index."""

    def passes(self, epoch: int, items: Indices, shares: Sequence[Indices] = ()) -> list[Pass[B]]:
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


class Divisible(Protocol):
    """A task whose loss can span pieces of an item that go through the model one at a time."""

    def forward(self, piece: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The outputs that the spanning loss reads, and the sums of losses that lie within."""

    def losses(self, batch: Any, earlier: Tensor) -> dict[str, Tensor]:
        """As `Task.losses` for the last piece, given the others' outputs, concatenated."""


class Splits(NamedTuple):
    train: Split
    val: Split | None

    @classmethod
    def open(cls, recipe: Training, method: str) -> "Splits":
        """Only the default validation split may be absent."""
        data = recipe.data
        assert data is not None

        def checked(name: str) -> Split:
            split = Split(data, name)
            if split.manifest.method != method:
                raise InputError(
                    f"{split.folder} holds {split.manifest.method} shards, not {method} ones. Make "
                    f"this recipe's with `python -m vlfast.shard {method}`."
                )
            return split

        train = checked(recipe.train_split)
        if recipe.val_split != Training.val_split or Split.exists(data, recipe.val_split):
            report_shared_images(train, val := checked(recipe.val_split))
            return cls(train, val)
        say(f"{data} has no val split: nothing is validated, and best/ follows last/.")
        return cls(train, None)

    @property
    def fingerprint(self) -> str:
        return "".join(split.manifest.fingerprint for split in self if split)


def summed_loss(recipe: Training, each: object, count: int, item: str) -> Tensor:
    """The sum of what the recipe's `loss` returned for `count` items. An experiment may err."""
    if not isinstance(each, Tensor) or each.shape != (count,):
        found = list(each.shape) if isinstance(each, Tensor) else type(each).__name__
        raise InputError(
            f"{type(recipe).__name__}.loss returned {found} for {count} {item}s. Return a tensor "
            f"of one value a {item}: vlfast takes the mean, over all passes and GPUs."
        )
    return each.sum()
