"""What every method that trains the encoder gives the loop, short of its batches and losses."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from torch import Tensor, nn

from vlfast.engine.device import choose_device, compute_dtype
from vlfast.engine.experiment import capturable
from vlfast.engine.task import Group, Splits
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.model import Model
from vlfast.models.released import decays
from vlfast.models.settings import EncoderRecipe
from vlfast.models.splitting import row_budget
from vlfast.models.start import starting_model

R = TypeVar("R", bound=EncoderRecipe)


class EncoderTask(Generic[R]):
    def __init__(
        self,
        recipe: R,
        splits: Splits,
        start: Checkpoint,
        trains: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """Builds the model. `trains` says, by its name, whether a parameter learns."""
        self.recipe, self.fingerprint = recipe, splits.fingerprint
        device = choose_device(recipe.device)
        model = starting_model(start, recipe.seed, recipe.dropout)
        self._initialise(model, start)
        before = {p.requires_grad_(trains(name)): name for name, p in model.named_parameters()}
        start.alter(model, recipe)
        self._groups = {}
        for name, parameter in model.named_parameters():
            known = before.get(parameter)  # None if an experiment added it
            decaying = decays(known, start.config.two_stream) if known else parameter.dim() > 1
            self._groups[name] = Group(self._rate(known or name), recipe.weight_decay * decaying)
        self.model = model.to(device)
        self._dtype = compute_dtype(recipe.precision, device)
        masked = getattr(recipe, "token_mask_rate", 0.0)
        self.max_rows = recipe.max_rows or row_budget(self.model, self._dtype, True, masked)
        self.description = start.trained_by(recipe)

    def compute_parameters(self) -> list[nn.Parameter]:
        return self.model.compute_parameters()

    def group(self, name: str) -> Group:
        return self._groups[name]

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self.description.save(weights, folder)

    def _initialise(self, model: Model, start: Checkpoint) -> None:
        """A method may give new weights, those that `start` lacks, other first values."""

    def _rate(self, name: str) -> float:
        """A parameter's peak rate."""
        return self.recipe.lr

    def _capturable(self) -> bool:
        return capturable(self.recipe) and self.model.capturable(self._dtype)
