"""The key names of the released TAB-VCR and R2C, and what their tensors say of a model."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from vlfast.errors import InputError
from vlfast.vcr.cnn.config import CnnConfig
from vlfast.vcr.model import Config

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


def released_config(state: dict[str, Tensor], path: Path) -> Config:
    """The variant and sizes that a released file's tensors show."""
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
    if own.get(f"backbone.1.{COUNTER}", torch.ones(())).any():
        return replace(cnn, trunk_norm="tracked")
    # Of the trunks that count no batches, plain R2C's takes their statistics all the same.
    return replace(cnn, trunk_norm="batch" if r2c else "fixed")
