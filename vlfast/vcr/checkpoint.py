"""VCR checkpoints: our folders and released files. Both hold the released state dict."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from vlfast.data.files import read_json
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.engine.device import choose_device
from vlfast.errors import InputError
from vlfast.models.checkpoint import read_tensors
from vlfast.vcr.cnn.config import CANVAS, CnnConfig, image_source
from vlfast.vcr.model import Config, Model, TabVcr
from vlfast.vcr.r2c import R2C
from vlfast.vcr.settings import Subtask

FORMAT_VERSION = 1
UNUSED = "image_BN."  # the released TAB-VCR holds this batch norm, and never calls it
DETECTOR = "detector."  # in a model with a CNN, all that works on objects is below this

# How our names begin, and the released keys.
_COMMON = {
    "cnn.": "",
    "downsample.": "obj_downsample.1.",
    "predictor.": "regularizing_predictor.",
    "query_encoder.lstm.": "query_encoder._module._module.",
}
PREFIXES = {
    "tabvcr": _COMMON
    | {
        "encoder.lstm.": "option_encoder._module._module.",
        "response_norm.": "option_BN.0.",
        "query_norm.": "query_BN.0.",
        "mlp.": "final_mlp.0.",
        "mlp_norm.": "final_BN.0.",
        "output.": "final_mlp_linear.0.",
    },
    "r2c": _COMMON
    | {
        "encoder.lstm.": "span_encoder._module._module.",
        "query_attention.weight": "span_attention._weight_matrix",
        "query_attention.bias": "span_attention._bias",
        "object_attention.weight": "obj_attention._weight_matrix",
        "object_attention.bias": "obj_attention._bias",
        "reasoner.lstm.": "reasoning_encoder._module._module.",
        "mlp.": "final_mlp.1.",
        "output.": "final_mlp.4.",
    },
}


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


@dataclass(frozen=True)
class Checkpoint:
    source: str  # where it came from, for messages
    description: Description
    weights: dict[str, Tensor] = field(default_factory=dict)  # under our names

    @property
    def released(self) -> bool:
        return self.description.task is None

    def model(self, dropout: float = 0.0, object_dropout: float = 0.0) -> Model:
        """Whatever `weights` lacks is initialised afresh."""
        model = new_model(self.description.model, dropout, object_dropout)
        model.load_state_dict(model.state_dict() | self.weights)
        return model


def new_model(config: Config, dropout: float = 0.0, object_dropout: float = 0.0) -> Model:
    return (R2C if config.head == "r2c" else TabVcr)(config, dropout, object_dropout)


def load_model(path: str | Path, device: str | torch.device | None = None) -> Model:
    """Opens a checkpoint folder, a run folder's best, or a released best.th, ready to `score`."""
    return load_checkpoint(Path(path)).model().eval().to(choose_device(device))


def released_key(name: str, config: Config) -> str:
    prefixes = PREFIXES[config.head]
    ours = next(prefix for prefix in prefixes if name.startswith(prefix))
    below = DETECTOR if config.cnn and ours in ("cnn.", "downsample.", "predictor.") else ""
    return below + prefixes[ours] + name.removeprefix(ours)


def released_state(weights: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    state = {released_key(name, config): tensor for name, tensor in weights.items()}
    if config.head == "tabvcr":
        state |= nn.BatchNorm1d(config.object_width).state_dict(prefix=UNUSED)
    return state


def save_checkpoint(description: Description, weights: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    values = {"format_version": FORMAT_VERSION, "method": "vcr", **msgspec.to_builtins(description)}
    (folder / "config.json").write_text(json.dumps(values, indent=2) + "\n")
    save_file(released_state(weights, description.model), folder / "model.safetensors")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # it is written private


def load_checkpoint(path: Path) -> Checkpoint:
    if (path / "best").is_dir():
        path = path / "best"
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}. Name a run's best/ or last/ folder.")
    if path.name == "model.safetensors" and path.with_name("config.json").is_file():
        path = path.parent
    if path.is_dir():
        description = _read_description(path)
        state = read_tensors(path / "model.safetensors")
    else:
        state = {key.removeprefix("module."): value for key, value in read_tensors(path).items()}
        config = _released_config(state, path)
        # Of the released models, only TAB-VCR was trained with new tags.
        new_tags = config.head == "tabvcr" and not config.cnn
        source = image_source(CANVAS) if config.cnn else VISUAL_GENOME
        description = Description(None, new_tags, source, RELEASED_EMBEDDINGS, config)
    return Checkpoint(str(path), description, _import_weights(state, description.model, path))


def _read_description(folder: Path) -> Description:
    path = folder / "config.json"
    values: Any = read_json(path) if path.is_file() else None
    if not isinstance(values, dict) or values.get("method") != "vcr":
        raise InputError(
            f"{folder} is not a TAB-VCR or R2C checkpoint. Name the best/ or last/ folder of a "
            "tabvcr or r2c run, or a released best.th itself."
        )
    if (version := values.get("format_version")) != FORMAT_VERSION:
        raise InputError(f"{folder} has checkpoint format {version}. Upgrade vlfast to read it.")
    return read_json(path, Description, "Copy the checkpoint again.")


def _released_config(state: dict[str, Tensor], path: Path) -> Config:
    r2c = any(key.startswith(("span_", "reasoning_encoder.")) for key in state)
    kind = Config("r2c" if r2c else "tabvcr", cnn=_released_cnn(state, r2c, path))
    names = "downsample.weight", "encoder.lstm.weight_ih_l0", "mlp.weight"
    keys = [released_key(name, kind) for name in names]
    if missing := [key for key in keys if key not in state or state[key].dim() != 2]:
        raise InputError(
            f"{path} is not a TAB-VCR or R2C checkpoint: it lacks the matrices "
            f"{', '.join(missing)}. Name a released best.th, or a run's best/ folder."
        )
    (objects, features), (gates, inputs), (mlp, _) = (state[key].shape for key in keys)
    return Config(
        kind.head,
        shared_encoder=not any(key.startswith("query_encoder.") for key in state),
        feature_width=kind.cnn.feature_width if kind.cnn else features,
        embedding_width=max(inputs - objects, 1),
        object_width=objects,
        hidden=max(gates // 4, 1),
        mlp_width=mlp,
        class_predictor=released_key("predictor.weight", kind) in state,
        cnn=kind.cnn,
    )


def _released_cnn(state: dict[str, Tensor], r2c: bool, path: Path) -> CnnConfig | None:
    own = {key.removeprefix(DETECTOR): state[key] for key in state if key.startswith(DETECTOR)}
    if not own:
        return None
    from vlfast.vcr.cnn.weights import COUNTER, infer_config

    if (cnn := infer_config(own)) is None:
        raise InputError(f"{path} holds a CNN without its first convolution. Copy it again.")
    # Plain R2C's trunk is the only one that trains without counting its batches.
    uncounted = not own.get(f"backbone.1.{COUNTER}", torch.ones(())).any()
    return replace(cnn, trunk_norm="batch" if r2c and uncounted else "tracked")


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
