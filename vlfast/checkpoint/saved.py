"""What the checkpoints of all models have in common, from loading one to saving the next."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec
from safetensors.torch import save_file
from torch import Tensor, nn

from vlfast.checkpoint.card import model_card
from vlfast.checkpoint.change import Change, Code
from vlfast.checkpoint.description import CONFIG, WEIGHTS, Description
from vlfast.checkpoint.files import read_tensors
from vlfast.engine.checkpoints import CARD
from vlfast.engine.experiment import Experiment, method_name
from vlfast.engine.settings import Training

C = TypeVar("C")
S = TypeVar("S", bound="SavedModel[Any]")


@dataclass(frozen=True)
class SavedModel(Generic[C]):
    """A model's weights. Each kind of model adds what else they assume of their inputs."""

    source: str  # where it came from, for messages
    config: C
    weights: dict[str, Tensor]  # under our names; whatever they lack starts afresh
    _: KW_ONLY
    method: str = ""  # that trained it, if that is known
    feature_source: str | None = None
    experiment: Experiment | None = None  # the user's own code that trained it
    change: Change | None = None  # what that code did to the model, with all of its tensors

    @classmethod
    def read(cls, folder: Path, about: Description, code: Code, config: C, **own: Any) -> Self:
        """With the tensors as the folder has them, unchecked. `own` are the subclass's fields."""
        tensors = read_tensors(folder / WEIGHTS)
        return cls(
            str(folder),
            config,
            tensors,
            method=about.method,
            feature_source=about.feature_source,
            experiment=about.experiment,
            change=Change.of(about.experiment, code, folder, tensors),
            **own,
        )

    def details(self) -> dict[str, Any]:
        """What config.json records of the subclass's fields."""
        raise NotImplementedError

    def described(self) -> Description:
        sizes = msgspec.to_builtins(self.config)
        return Description(self.method, self.feature_source, sizes, self.experiment, self.details())

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Writes `weights` in place of its own, with everything else that it says of them."""
        folder.mkdir(parents=True, exist_ok=True)
        (about := self.described()).write(folder)
        card = model_card(about, sum(tensor.numel() for tensor in weights.values()))
        (folder / CARD).write_text(card, encoding="utf-8")
        save_file(weights, folder / WEIGHTS)
        shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # it is written private

    def without(self, prefixes: Sequence[str]) -> Self:
        kept = {n: w for n, w in self.weights.items() if not n.startswith(tuple(prefixes))}
        return replace(self, weights=kept)

    def alter(self, model: nn.Module, recipe: Training | None = None) -> None:
        """Repeats the change that the model was trained with, or else makes the recipe's."""
        if self.change:
            self.change.remake(model)
        elif recipe:
            recipe.change_model(model)

    def trained_by(self, recipe: Training) -> Self:
        """Without weights: what a run that starts here says of those that it saves."""
        experiment, method = Experiment.of(recipe), method_name(recipe)
        return replace(self, weights={}, change=None, experiment=experiment, method=method)


def resume_or_start(
    recipe: Training, resume: Path | None, load: Callable[..., S], start: Callable[[], S]
) -> S:
    """The checkpoint of an earlier try, which `load` opens, or else what `start` makes."""
    if resume is None:
        return start()
    saved = load(resume, recipe=recipe)
    if saved.experiment:
        saved.experiment.note_edits(type(recipe), resume)
    return saved
