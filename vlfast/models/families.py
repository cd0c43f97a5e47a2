"""The families of text encoders. Each computes what BERT does, so loading makes a BERT of it.

Sharding reads this table too, so it imports neither torch nor transformers.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlfast.data.files.documents import read_json
from vlfast.data.remote import hub
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.text.tokenizer_files import REMEDY
from vlfast.errors import InputError
from vlfast.models.config import EncoderConfig, require_bert_layers

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.json"
POSITIONS = "bert.embeddings.position_embeddings.weight"
TOKEN_TYPES = "bert.embeddings.token_type_embeddings.weight"


@dataclass(frozen=True)
class Family:
    """How it differs from BERT."""

    settings: dict[str, str] = field(default_factory=dict)  # its config's names, and BERT's
    keys: dict[str, str] = field(default_factory=dict)  # patterns in its weights' names, in order
    counts_after_padding: bool = False  # its first position follows the padding token's id
    has_segments: bool = True

    def bert_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` are its config's."""
        renamed = {self.settings[key]: values[key] for key in self.settings if key in values}
        return {**values, **renamed, "model_type": "bert"}

    def as_bert(
        self, values: Mapping[str, Any], config: EncoderConfig, state: Mapping[str, "Tensor"]
    ) -> tuple[EncoderConfig, dict[str, "Tensor"]]:
        """The config and weights of a BERT with the same outputs.

        Where the family has no second segment, the two start alike, and training parts them.
        """
        weights = {}
        for key, tensor in state.items():
            for pattern, replacement in self.keys.items():
                key = re.sub(pattern, replacement, key)
            weights[key] = tensor

        first = (values["pad_token_id"] or 0) + 1 if self.counts_after_padding else 0
        config = replace(config, max_position_embeddings=config.max_position_embeddings - first)
        if (positions := weights.get(POSITIONS)) is not None and positions.ndim == 2:
            weights[POSITIONS] = positions[first:]
            if not self.has_segments:
                weights[TOKEN_TYPES] = positions.new_zeros(1, positions.shape[1])
        if (segments := weights.get(TOKEN_TYPES)) is not None and segments.ndim == 2:
            weights[TOKEN_TYPES] = segments[:2] if len(segments) > 1 else segments.repeat(2, 1)
        return config, weights


_ROBERTA = Family(
    keys={
        r"^roberta\.": "bert.",
        r"^lm_head\.dense": "cls.predictions.transform.dense",
        r"^lm_head\.layer_norm": "cls.predictions.transform.LayerNorm",
        r"^lm_head\.": "cls.predictions.",
    },
    counts_after_padding=True,
)
_DISTILBERT = Family(
    settings={
        "dim": "hidden_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "hidden_dim": "intermediate_size",
        "activation": "hidden_act",
    },
    keys={
        r"^(distilbert\.)?transformer\.": "bert.encoder.",
        r"^distilbert\.": "bert.",
        "q_lin": "self.query",
        "k_lin": "self.key",
        "v_lin": "self.value",
        "out_lin": "output.dense",
        "sa_layer_norm": "attention.output.LayerNorm",
        r"ffn\.lin1": "intermediate.dense",
        r"ffn\.lin2": "output.dense",
        "output_layer_norm": "output.LayerNorm",
        "^vocab_transform": "cls.predictions.transform.dense",
        "^vocab_layer_norm": "cls.predictions.transform.LayerNorm",
        r"^vocab_projector\.bias": "cls.predictions.bias",
        "^vocab_projector": "cls.predictions.decoder",
    },
    has_segments=False,
)
FAMILIES = {  # by config.json's model_type
    "bert": Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _DISTILBERT,
}


def family_in(folder: Path, name: str) -> Family:
    """Of the model `name`, which must be one that vlfast can train. Without a config, BERT's."""
    values = read_json(folder / CONFIG, dict) if (folder / CONFIG).is_file() else {}
    if (kind := str(values.get("model_type", "bert"))) not in FAMILIES:
        raise InputError(
            f"{name} is a model of the family {kind}, which vlfast cannot train. Choose a text "
            f"encoder of one of the families {', '.join(FAMILIES)}."
        )
    require_bert_layers(FAMILIES[kind].bert_settings(values), name)
    return FAMILIES[kind]


def sharding_tokenizer(name: str) -> Tokenizer:
    """That of `--text-encoder`, unless the model could not then be trained on the shards."""
    family_in(hub.model_folder(name, [CONFIG], REMEDY), name)
    return Tokenizer.load(name)
