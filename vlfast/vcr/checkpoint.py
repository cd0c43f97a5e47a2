"""VCR checkpoints: our folders and released files.

Both hold the released state dict, unless an experiment changed the model.
"""

from dataclasses import dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from vlfast.checkpoint.change import Code
from vlfast.checkpoint.description import CONFIG, COPY_AGAIN, describe, find_checkpoint
from vlfast.checkpoint.files import read_tensors
from vlfast.checkpoint.fit import require_fit
from vlfast.checkpoint.saved import SavedModel
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.engine.device import choose_device
from vlfast.engine.experiment import convert
from vlfast.engine.settings import Training
from vlfast.errors import InputError
from vlfast.vcr.cnn.config import CANVAS, image_source
from vlfast.vcr.model import Config, Model, TabVcr
from vlfast.vcr.r2c import R2C
from vlfast.vcr.released import UNUSED, released_config, released_key, released_state
from vlfast.vcr.settings import METHOD, Subtask


@dataclass(frozen=True, kw_only=True)
class Checkpoint(SavedModel[Config]):
    task: Subtask | None  # a released file does not say
    new_tags: bool
    embedding_source: str
    # As the flags of `python -m vlfast.shard vcr`:
    distinct_names: bool = False
    relaxed_matching: bool = False
    detector: str | None = None  # of the new tags, unless it is the features' source too

    @property
    def released(self) -> bool:
        return self.task is None

    def details(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in _OWN}

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        changed = self.experiment and self.experiment.changed_by
        super().save(weights if changed else released_state(weights, self.config), folder)

    def model(
        self, dropout: float = 0.0, object_dropout: float = 0.0, recipe: Training | None = None
    ) -> Model:
        model = new_model(self.config, dropout, object_dropout)
        if not self.change:
            model.load_state_dict(model.state_dict() | self.weights)
        self.alter(model, recipe)
        return model


# The class's own fields, as config.json must have them.
_OWN = fields(Checkpoint)[len(fields(SavedModel)) :]
_Details = make_dataclass(
    "_Details", [(one.name, one.type, field(default=one.default)) for one in _OWN]
)


def new_model(config: Config, dropout: float = 0.0, object_dropout: float = 0.0) -> Model:
    return (R2C if config.head == "r2c" else TabVcr)(config, dropout, object_dropout)


def load_model(
    path: str | Path, device: str | torch.device | None = None, recipe: str | Path | None = None
) -> Model:
    """Opens a checkpoint folder, a run folder's best, or a released best.th, ready to `score`.

    `recipe` is the FILE.py of an experiment that changed the model. It is run, so trust it.
    """
    return load_checkpoint(Path(path), recipe).model().eval().to(choose_device(device))


def load_checkpoint(path: Path, recipe: Code = None) -> Checkpoint:
    path = find_checkpoint(path)
    saved = _read_folder(path, recipe) if path.is_dir() else _read_released(path)
    if saved.change:
        return saved
    with torch.device("meta"):
        plain = new_model(saved.config).state_dict()
    keys = {name: released_key(name, saved.config) for name in plain}
    require_fit(
        {key: plain[name] for name, key in keys.items()},
        saved.without([UNUSED]).weights,
        f"{path} does not fit the {saved.config.head} model. Copy it again.",
    )
    return replace(saved, weights={name: saved.weights[key] for name, key in keys.items()})


def _read_folder(folder: Path, recipe: Code) -> Checkpoint:
    if not (about := describe(folder)) or about.method != METHOD:
        raise InputError(
            f"{folder} is not a TAB-VCR or R2C checkpoint. Name the best/ or last/ folder of a "
            "tabvcr or r2c run, or a released best.th itself."
        )
    try:
        config, own = convert(about.model or None, Config), convert(about.details, _Details)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / CONFIG}: {error}. {COPY_AGAIN}") from None
    return Checkpoint.read(folder, about, recipe, config, **vars(own))


def _read_released(path: Path) -> Checkpoint:
    state = {key.removeprefix("module."): value for key, value in read_tensors(path).items()}
    config = released_config(state, path)
    return Checkpoint(
        str(path),
        config,
        state,
        method=METHOD,
        task=None,
        new_tags=config.head == "tabvcr" and not config.cnn,  # of the released models, it alone
        feature_source=image_source(CANVAS) if config.cnn else VISUAL_GENOME,
        embedding_source=RELEASED_EMBEDDINGS,
    )
