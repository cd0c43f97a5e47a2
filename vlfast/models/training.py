"""The model that a run starts from, and which of its parameters decay."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import torch

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine.settings import Training
from vlfast.models.checkpoint import Checkpoint, load_checkpoint, load_text_encoder, read_config
from vlfast.models.model import Model
from vlfast.models.provenance import with_features
from vlfast.models.released import released_keys

# What one- and two-stream models have in common. Their poolers and match heads differ.
TEXT_WEIGHTS = ("encoder.text_", "word_head.")


def load_start(
    init: Path | None,
    config: Path | None,
    text_encoder: str,
    answer_head: bool = False,
    recipe: Training | None = None,
) -> Checkpoint:
    """`--init`, or else BERT. VQA's head is dropped, unless `answer_head` asks for it."""
    if init:
        start = load_checkpoint(init, config, text_encoder, recipe)
    else:
        say(f"No --init: starting from the text encoder {text_encoder} alone.")
        start = load_text_encoder(text_encoder)
    # A changed model is carried over whole, and the next checkpoint describes its own code.
    start = replace(start, stored=() if start.change else tuple(start.weights), experiment=None)
    return start if answer_head else with_new_answers(start, 0)


def with_new_answers(start: Checkpoint, count: int) -> Checkpoint:
    """Drops any answer head, for a new one of `count` answers or for none."""
    weights = {n: w for n, w in start.weights.items() if not n.startswith("answer_head.")}
    return replace(start, config=replace(start.config, answers=count), weights=weights)


def with_streams(start: Checkpoint, images: bool, split: Split, config: Path | None) -> Checkpoint:
    """Adds or drops the second stream. `config` is a ViLBERT JSON with a new one's sizes."""
    if images == start.config.two_stream:
        return start
    weights = {n: w for n, w in start.weights.items() if n.startswith(TEXT_WEIGHTS)}
    text = replace(start.config, two_stream=False)
    start = replace(start, config=text, weights=weights, feature_source=None)
    if not images:
        return start
    sizes = read_config(config) if config else None
    both = text.with_vision(sizes if sizes and sizes.two_stream else None)
    return with_features(replace(start, config=both), split)


def decays(name: str, two_stream: bool) -> bool:
    """BERT's rule, on the released names: so the norms after co-attention decay."""
    key = released_keys(name, two_stream)[0]
    return "bias" not in key and "LayerNorm.weight" not in key


def starting_model(start: Checkpoint, seed: int, dropout: float) -> Model:
    """Says which weights were carried over from `load_start`'s checkpoint, dropped, and new."""
    torch.manual_seed(seed)
    model = Model(start.config, dropout)
    fresh = model.load(start.weights)
    kept = [name for name, _ in model.named_parameters() if name in start.weights]
    dropped = sorted(set(start.stored).difference(kept))
    if start.stored:
        say(
            f"Loaded {len(kept)} tensors from {start.source}.\n"
            f"  Carried over: {_parts(kept, [*fresh, *dropped])}.\n"
            f"  Dropped: {_parts(dropped, kept)}.\n"
            f"  New: {_parts(fresh, kept)}."
        )
    return model


def _parts(names: Iterable[str], others: Collection[str]) -> str:
    """Lists the largest modules around these parameters that hold none of the others."""

    def prefixes(name: str) -> list[str]:
        words = name.split(".")
        return [".".join(words[:count]) for count in range(1, len(words) + 1)]

    mixed = {prefix for name in others for prefix in prefixes(name)}
    parts = (next(part for part in prefixes(name) if part not in mixed) for name in names)
    return ", ".join(dict.fromkeys(parts)) or "nothing"
