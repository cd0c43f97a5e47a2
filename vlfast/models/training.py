"""The model that a run starts from, and which of its parameters decay."""

from pathlib import Path

import torch

from vlfast.console import say
from vlfast.models.checkpoint import Checkpoint, load_checkpoint, load_text_encoder
from vlfast.models.model import Model
from vlfast.models.released import released_keys


def load_start(init: Path | None, config: Path | None, text_encoder: str) -> Checkpoint:
    """`--init`, or else BERT."""
    if init:
        return load_checkpoint(init, config, text_encoder)
    say(f"No --init: starting from the text encoder {text_encoder} alone.")
    return load_text_encoder(text_encoder)


def decays(name: str, two_stream: bool) -> bool:
    """BERT's rule, on the released names: so the norms after co-attention decay."""
    key = released_keys(name, two_stream)[0]
    return "bias" not in key and "LayerNorm.weight" not in key


def starting_model(start: Checkpoint, seed: int, dropout: float) -> Model:
    torch.manual_seed(seed)
    model = Model(start.config, dropout)
    fresh = model.load(start.weights)
    parts = dict.fromkeys(_part(name, start) for name in fresh)
    if parts and start.weights:
        say(f"Loaded {len(start.weights)} tensors from {start.source}. New: {', '.join(parts)}.")
    return model


def _part(name: str, start: Checkpoint) -> str:
    """The largest module around parameter `name` in which nothing was loaded."""
    words = name.split(".")
    for count in range(1, len(words)):
        prefix = ".".join(words[:count])
        if not any(loaded.startswith(f"{prefix}.") for loaded in start.weights):
            return prefix
    return name
