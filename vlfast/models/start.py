"""The encoder that a run starts from: what it keeps of `--init`, and what is new."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.models.checkpoint import Checkpoint, load_checkpoint, load_text_encoder, read_config
from vlfast.models.model import Model
from vlfast.models.provenance import adapt, require_match, with_features
from vlfast.models.region_limit import KEY
from vlfast.models.settings import EncoderRecipe

# What one- and two-stream models have in common. Their poolers and match heads differ.
TEXT_WEIGHTS = ("encoder.text_", "word_head.")
SCORER_WEIGHTS = ("text_pooler.", "match_head.")  # which a closed stream leaves as they are


def load_start(recipe: EncoderRecipe) -> Checkpoint:
    """`--init`, or else BERT."""
    if recipe.init:
        start = load_checkpoint(recipe.init, recipe.model_config, recipe.text_encoder, recipe)
    else:
        say(f"No --init: starting from the text encoder {recipe.text_encoder} alone.")
        start = load_text_encoder(recipe.text_encoder)
    return replace(start, stored=() if start.change else tuple(start.weights))


def start_for(split: Split, recipe: EncoderRecipe, images: bool | None, reset: bool) -> Checkpoint:
    """`load_start`, with or without a second stream if `images` says, and suited to the split.

    Other words or features are refused, unless the layers that depend on them may be `reset`.
    """
    start = loaded = load_start(recipe)
    if images is not None:
        start = _with_streams(start, images, split, recipe)
    if reset:
        start = adapt(start, split)
    remedy = "Or pass --adapt, which resets the layers that depend on it."
    if not recipe.init and start.tokenizer.vocabulary_hash != split.manifest.vocabulary_hash:
        remedy = f"Or train with --text-encoder {split.manifest.tokenizer}."
    require_match(start, split, remedy)
    if start.feature_source != loaded.feature_source or KEY not in start.inputs:
        start = replace(start, inputs=start.inputs | {KEY: None})  # nobody chose one for these
    assumed = "config", "feature_source", "tokenizer"
    if start.change and any(getattr(start, name) != getattr(loaded, name) for name in assumed):
        raise start.change.refusal()
    return start


def with_heads(start: Checkpoint, answers: int = 0, inconsistency: bool = False) -> Checkpoint:
    """With these of the heads that a model may lack. One that it has, of that size, is kept."""
    differ = {
        "answer_head.": answers != start.config.answers,
        "inconsistency_head.": inconsistency != start.config.inconsistency_head,
    }
    heads = tuple(head for head in differ if differ[head])
    return replace(
        start.without(heads),
        config=replace(start.config, answers=answers, inconsistency_head=inconsistency),
        change=start.change and replace(start.change, left_out=start.change.left_out + heads),
    )


def with_inputs(start: Checkpoint, recipe: EncoderRecipe, inputs: dict[str, Any]) -> Checkpoint:
    """With the input settings that the run's checkpoints will record."""
    after = replace(start, inputs=inputs)
    if recipe.init and after.attention != start.attention:
        say(f"Converting {start.source} from {start.attention} to {after.attention} attention.")
    return after


def _with_streams(
    start: Checkpoint, images: bool, split: Split, recipe: EncoderRecipe
) -> Checkpoint:
    """Adds or drops the second stream."""
    if images == start.config.two_stream:
        return start
    closed = recipe.new_stream == "closed" if images else start.config.keeps_scorer
    kept = TEXT_WEIGHTS + SCORER_WEIGHTS if closed else TEXT_WEIGHTS
    weights = {n: w for n, w in start.weights.items() if n.startswith(kept)}
    if closed and not images:  # the norms that `Encoder.close_connections` moved go back
        for at, stop in enumerate(start.config.t_biattention_id):
            moved = f"encoder.connections.{at}.text.contract."
            home = (
                f"encoder.text_layers.{stop - 1}.contract." if stop else "encoder.text_embedding."
            )
            norm = (name for name in start.weights if name.startswith(f"{moved}norm."))
            weights |= {home + name.removeprefix(moved): start.weights[name] for name in norm}
    text = replace(start.config, two_stream=False)
    start = replace(start, config=text, weights=weights, feature_source=None)
    if not images:
        return start
    sizes = read_config(recipe.model_config) if recipe.model_config else None
    both = text.with_vision(sizes if sizes and sizes.two_stream else None, closed)
    return with_features(replace(start, config=both), split)


def starting_model(start: Checkpoint, seed: int, dropout: float) -> Model:
    """Says which weights were carried over from `load_start`'s checkpoint, dropped, and new."""
    torch.manual_seed(seed)
    model = Model(start.config, dropout)
    fresh = model.load(start.weights)
    if start.config.keeps_scorer and "vision_pooler.weight" in fresh:
        model.close_stream()
        say("The new second stream starts closed: it changes no score until training opens it.")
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
