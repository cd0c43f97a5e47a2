"""A model that an experiment altered, which is rebuilt with that experiment's code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from vlfast.checkpoint.fit import require_fit
from vlfast.engine.experiment import Experiment
from vlfast.engine.settings import Training
from vlfast.errors import InputError

Code = str | Path | Training | None  # an experiment's recipe, or its file, which is then run


@dataclass(frozen=True)
class Change:
    source: str
    apply: Callable[[nn.Module], None]
    tensors: dict[str, Tensor]  # all of the altered model's
    left_out: tuple[str, ...] = ()  # the prefixes of heads that have since been dropped or added

    @classmethod
    def of(
        cls, experiment: Experiment | None, code: Code, folder: Path, tensors: dict[str, Tensor]
    ) -> "Change | None":
        """None unless the experiment that trained the checkpoint in `folder` changed its model."""
        if not (experiment and experiment.changed_by):
            return None
        return cls(str(folder), experiment.recipe(code, folder).change_model, tensors)

    def remake(self, model: nn.Module) -> None:
        """Alters a plain model, and fills it."""
        self.apply(model)
        places, tensors = (
            {name: tensor for name, tensor in named if not name.startswith(self.left_out)}
            for named in ([*model.named_parameters(), *model.named_buffers()], self.tensors.items())
        )
        message = f"{self.source} does not fit the model that the recipe builds."
        require_fit(places, tensors, f"{message} Use the code and settings that trained it.")
        with torch.no_grad():
            for name, place in places.items():
                place.copy_(tensors[name])

    def refusal(self) -> InputError:
        """For a start that would keep only a part of it."""
        return InputError(
            f"{self.source} holds a changed model, which loads only as a whole. Keep its streams, "
            "and the words and features that it was trained on."
        )
