"""The key names of BERT, ViLBERT and VisDial-BERT, and conversion to and from ours."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from vlfast.checkpoint.fit import require_fit
from vlfast.console import say
from vlfast.models.config import EncoderConfig
from vlfast.models.encoder import SEGMENTS
from vlfast.models.model import INITIAL_DEVIATION, Model

TOKEN_TYPES = "bert.embeddings.token_type_embeddings.weight"
EXTENSION = "bert.embeddings.token_type_embeddings_extension.weight"
ANSWER_BIAS = "vil_prediction.main.3.bias"

# Our modules outside the layers, and the released ones.
_MODULES = {
    "encoder.text_embedding.norm": "bert.embeddings.LayerNorm",
    "encoder.region_embedding.features": "bert.v_embeddings.image_embeddings",
    "encoder.region_embedding.boxes": "bert.v_embeddings.image_location_embeddings",
    "encoder.region_embedding.norm": "bert.v_embeddings.LayerNorm",
    "vision_pooler": "bert.v_pooler.dense",
    "word_head": "cls.predictions",
    "word_head.transform.linear": "cls.predictions.transform.dense",
    "word_head.transform.norm": "cls.predictions.transform.LayerNorm",
    "region_head.transform.linear": "cls.imagePredictions.transform.dense",
    "region_head.transform.norm": "cls.imagePredictions.transform.LayerNorm",
    "region_head.decoder": "cls.imagePredictions.decoder",
    "inconsistency_head.transform.linear": "inconsistency_head.transform.dense",
    "inconsistency_head.transform.norm": "inconsistency_head.transform.LayerNorm",
    "inconsistency_head.decoder": "inconsistency_head.decoder",
}
_ONE_STREAM = {"text_pooler": "bert.pooler.dense", "match_head": "cls.seq_relationship"}
_TWO_STREAM = {"text_pooler": "bert.t_pooler.dense", "match_head": "cls.bi_seq_relationship"}
_ANSWER_HEAD = {
    "answer_head.hidden": "vil_prediction.main.0",
    "answer_head.decoder": "vil_prediction.main.3",
}
_NORMED = {"weight": "weight_v", "gain": "weight_g", "bias": "bias"}
_TABLES = {
    "words": ["bert.embeddings.word_embeddings.weight"],
    "positions": ["bert.embeddings.position_embeddings.weight"],
    "segments": [TOKEN_TYPES, EXTENSION],
}

_UNRELEASED_HEADS = "answer_head", "inconsistency_head"
_BODY = "bert.encoder.", "bert.embeddings.", "bert.v_"  # where no key may be left over
_SEP_ROWS = 50

# Stored by the released code, but tied to another weight, never read, or another task's head.
_UNUSED = re.compile(
    r"cls\.predictions\.decoder\.|bert\.embeddings\.(sep_embeddings|position_ids|token_type_ids)"
    r"|.*\.biOutput\.q_dense|inconsistency_head\.|vil_prediction\.|(vil|vision|linguisic)_logit\."
)


def released_keys(name: str, two_stream: bool) -> list[str]:
    """The released keys whose tensors, concatenated, make our parameter `name`."""
    module, _, leaf = name.rpartition(".")
    if leaf in _TABLES:
        return _TABLES[leaf]
    if module in _ANSWER_HEAD:
        return [f"{_ANSWER_HEAD[module]}.{_NORMED[leaf]}"]
    outside = _MODULES | (_TWO_STREAM if two_stream else _ONE_STREAM)
    if module in outside:
        return [f"{outside[module]}.{leaf}"]

    _, stack, index, part = module.split(".", 3)
    if stack == "connections":
        stream, part = part.split(".", 1)
        number, side = ("2", "t_") if stream == "text" else ("1", "v_")
        layer, scope, output = "c_layer", "biattention", "biOutput"
    else:
        number = side = ""
        layer = "layer" if stack == "text_layers" else "v_layer"
        scope, output = "attention.self", "attention.output"
    parts = {
        "qkv": [f"{scope}.{role}{number}" for role in ("query", "key", "value")],
        "attended.linear": [f"{output}.dense{number}"],
        "attended.norm": [f"{output}.LayerNorm{number}"],
        "expand": [f"{side}intermediate.dense"],
        "contract.linear": [f"{side}output.dense"],
        "contract.norm": [f"{side}output.LayerNorm"],
    }
    return [f"bert.encoder.{layer}.{index}.{key}.{leaf}" for key in parts[part]]


def decays(name: str, two_stream: bool) -> bool:
    """BERT's rule, on the released names: so the norms after co-attention decay."""
    key = released_keys(name, two_stream)[0]
    return "bias" not in key and "LayerNorm.weight" not in key


def plain_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Strips the prefixes that wrappers add, and renames old LayerNorm parameters."""

    def plain(key: str) -> str:
        key = re.sub(r"^(module\.|bert_pretrained\.)*", "", key)
        key = re.sub(r"^(?=embeddings\.|encoder\.|pooler\.)", "bert.", key)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))

    return {plain(key): tensor for key, tensor in state.items()}


def is_two_stream(state: Mapping[str, Tensor]) -> bool:
    return any(key.startswith(("bert.v_", "bert.encoder.c_layer.")) for key in state)


def import_weights(
    state: Mapping[str, Tensor], config: EncoderConfig, source: object
) -> dict[str, Tensor]:
    """Converts a state dict with plain keys. A head may be absent, but only as a whole."""
    state = dict(state)
    if EXTENSION not in state:  # BERT and ViLBERT lack it, and no batch of ours selects it
        table = torch.randn(SEGMENTS - 2, config.hidden_size, generator=torch.Generator())
        state[EXTENSION] = table * INITIAL_DEVIATION

    with torch.device("meta"):  # the config may declare any size
        parameters = dict(Model(config).named_parameters())
    keys = {name: released_keys(name, config.two_stream) for name in parameters}
    present = {_part(name) for name in keys if any(key in state for key in keys[name])}
    present |= {"encoder", "text_pooler", "vision_pooler"} if config.two_stream else {"encoder"}
    keys = {name: keys[name] for name in keys if _part(name) in present}

    expected: dict[str, Tensor] = {}
    for name in keys:
        expected |= _released_parts(name, parameters[name], config.two_stream)
    extra = sorted(key for key in state.keys() - expected.keys() if not _UNUSED.match(key))
    stray = {key for key in extra if key.startswith(_BODY)}
    require_fit(
        expected,
        {key: state[key] for key in state if key in expected or key in stray},
        f"{source} does not fit the model. If it is not of the published size, give its JSON "
        "config (--model-config).",
    )
    if extra:
        say(f"{source}: ignoring {', '.join(extra)}.")
    return {
        name: torch.cat([state[key] for key in group]) if len(group) > 1 else state[group[0]]
        for name, group in keys.items()
    }


def export_weights(weights: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    """VisDial-BERT's whole state dict, with zeros for the parameters that it never reads."""
    state: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        if _part(name) not in _UNRELEASED_HEADS:
            state |= _released_parts(name, tensor, config.two_stream)

    state["cls.predictions.decoder.weight"] = weights["encoder.text_embedding.words"]
    state["bert.embeddings.sep_embeddings.weight"] = torch.zeros(_SEP_ROWS, config.hidden_size)
    for key, tensor in list(state.items()):
        if ".biOutput.dense" in key:
            state[key.replace(".dense", ".q_dense")] = torch.zeros_like(tensor)
    return {f"bert_pretrained.{key}": tensor for key, tensor in state.items()}


def export_config(config: EncoderConfig) -> dict[str, Any]:
    """A ViLBERT JSON, or BERT's for one stream. The released code's defaults supply the rest."""
    values = asdict(config)
    names = list(values)
    names = names[: names.index("answers" if config.two_stream else "two_stream")]
    sizes = {name: values[name] for name in names if not isinstance(values[name], bool)}
    return sizes | {"hidden_act": "gelu", "type_vocab_size": 2}


def _released_parts(name: str, tensor: Tensor, two_stream: bool) -> dict[str, Tensor]:
    if len(keys := released_keys(name, two_stream)) == 1:
        return {keys[0]: tensor}
    parts = tensor.split([2, SEGMENTS - 2]) if EXTENSION in keys else tensor.chunk(len(keys))
    return dict(zip(keys, parts, strict=True))


def _part(name: str) -> str:
    return name.partition(".")[0]
