"""VCR checkpoints: our folders and released files.

Both hold the released state dict, unless an experiment changed the model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vlfast.checkpoint.change import Change, Code
from vlfast.checkpoint.files import (
    CONFIG,
    WEIGHTS,
    describe,
    find_checkpoint,
    read_tensors,
    write_folder,
)
from vlfast.data.files.documents import read_json
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.engine.device import choose_device
from vlfast.engine.experiment import Experiment
from vlfast.errors import InputError
from vlfast.vcr.cnn.config import CANVAS, image_source
from vlfast.vcr.model import Config, Model, TabVcr
from vlfast.vcr.r2c import R2C
from vlfast.vcr.released import UNUSED, released_config, released_key, released_state
from vlfast.vcr.settings import METHOD, Subtask


@dataclass(frozen=True)
class Description:
    """What a model's weights assume of their inputs."""

    task: Subtask | None  # a released file does not say
    new_tags: bool
    feature_source: str | None
    embedding_source: str
    model: Config
    # As the flags of `python -m vlfast.shard vcr`:
    distinct_names: bool = False
    relaxed_matching: bool = False
    detector: str | None = None  # of the new tags, unless it is the features' source too
    experiment: Experiment | None = None  # the user's own code that trained it


@dataclass(frozen=True)
class Checkpoint:
    source: str  # where it came from, for messages
    description: Description
    weights: dict[str, Tensor] = field(default_factory=dict)  # under our names
    change: Change | None = None

    @property
    def released(self) -> bool:
        return self.description.task is None

    def model(self, dropout: float = 0.0, object_dropout: float = 0.0) -> Model:
        """Whatever `weights` lacks is initialised afresh."""
        model = new_model(self.description.model, dropout, object_dropout)
        if self.change:
            self.change.remake(model)
        else:
            model.load_state_dict(model.state_dict() | self.weights)
        return model


def new_model(config: Config, dropout: float = 0.0, object_dropout: float = 0.0) -> Model:
    return (R2C if config.head == "r2c" else TabVcr)(config, dropout, object_dropout)


def load_model(
    path: str | Path, device: str | torch.device | None = None, recipe: str | Path | None = None
) -> Model:
    """Opens a checkpoint folder, a run folder's best, or a released best.th, ready to `score`.

    `recipe` is the FILE.py of an experiment that changed the model. It is run, so trust it.
    """
    return load_checkpoint(Path(path), recipe).model().eval().to(choose_device(device))


def save_checkpoint(description: Description, weights: dict[str, Tensor], folder: Path) -> None:
    changed = description.experiment and description.experiment.changed_by
    state = weights if changed else released_state(weights, description.model)
    write_folder(folder, {"method": METHOD, **msgspec.to_builtins(description)}, state)


def load_checkpoint(path: Path, recipe: Code = None) -> Checkpoint:
    if (path := find_checkpoint(path)).is_dir():
        description = _read_description(path)
        state = read_tensors(path / WEIGHTS)
        if change := Change.of(description.experiment, recipe, path, state):
            return Checkpoint(str(path), description, state, change)
    else:
        state = {key.removeprefix("module."): value for key, value in read_tensors(path).items()}
        config = released_config(state, path)
        # Of the released models, only TAB-VCR was trained with new tags.
        new_tags = config.head == "tabvcr" and not config.cnn
        source = image_source(CANVAS) if config.cnn else VISUAL_GENOME
        description = Description(None, new_tags, source, RELEASED_EMBEDDINGS, config)
    return Checkpoint(str(path), description, _import_weights(state, description.model, path))


def _read_description(folder: Path) -> Description:
    if (describe(folder) or {}).get("method") != METHOD:
        raise InputError(
            f"{folder} is not a TAB-VCR or R2C checkpoint. Name the best/ or last/ folder of a "
            "tabvcr or r2c run, or a released best.th itself."
        )
    return read_json(folder / CONFIG, Description, "Copy the checkpoint again.")


def _import_weights(state: dict[str, Tensor], config: Config, path: Path) -> dict[str, Tensor]:
    with torch.device("meta"):
        expected = new_model(config).state_dict()
    names = {released_key(name, config): name for name in expected}
    shapes = {key: expected[name].shape for key, name in names.items()}
    problems: dict[str, Iterable[str]] = {
        "Missing": names.keys() - state.keys(),
        "Unexpected": [key for key in state if key not in names and not key.startswith(UNUSED)],
        "Misshapen": [
            f"{key} is {list(state[key].shape)}, not {list(shape)}"
            for key, shape in shapes.items()
            if key in state and state[key].shape != shape
        ],
    }
    if found := [f"{kind}: {', '.join(sorted(keys))}." for kind, keys in problems.items() if keys]:
        raise InputError(
            f"{path} does not fit the {config.head} model. {' '.join(found)} Copy it again."
        )
    return {name: state[key] for key, name in names.items()}
