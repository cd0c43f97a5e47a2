"""Works out the model that a recipe starts from."""

from dataclasses import asdict, replace

import torch

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.models.checkpoint import Checkpoint, load_checkpoint, load_text_encoder, read_config
from vlfast.models.model import Model
from vlfast.models.provenance import adapt, require_match, with_features
from vlfast.visdial.settings import InputSettings, VisDialRecipe

# What one- and two-stream models have in common. Their poolers and match heads differ.
TEXT_WEIGHTS = ("encoder.text_", "word_head.")


def starting_checkpoint(recipe: VisDialRecipe, split: Split) -> Checkpoint:
    """`--init` or BERT, with the recipe's streams and input settings."""
    if recipe.init:
        start = load_checkpoint(recipe.init, recipe.model_config, recipe.text_encoder)
    else:
        say(f"No --init: starting from the text encoder {recipe.text_encoder} alone.")
        start = load_text_encoder(recipe.text_encoder)

    if recipe.images is not None and recipe.images != start.config.two_stream:
        weights = {n: w for n, w in start.weights.items() if n.startswith(TEXT_WEIGHTS)}
        config = replace(start.config, two_stream=False)
        start = replace(start, config=config, weights=weights, feature_source=None)
        if recipe.images:
            sizes = read_config(recipe.model_config) if recipe.model_config else None
            config = config.with_vision(sizes if sizes and sizes.two_stream else None)
            start = with_features(replace(start, config=config), split)
    if recipe.adapt:
        start = adapt(start, split)
    require_match(start, split, "Or pass --adapt, which resets the layers that depend on it.")

    before = InputSettings.of(start.inputs)
    chosen = {name: value for name, value in asdict(recipe).items() if value is not None}
    inputs = InputSettings.of(asdict(before) | chosen)
    if recipe.init and inputs.attention != before.attention:
        say(f"Converting {start.source} from {before.attention} to {inputs.attention} attention.")
    return replace(start, inputs=asdict(inputs))


def starting_model(start: Checkpoint, recipe: VisDialRecipe) -> Model:
    torch.manual_seed(recipe.seed)
    model = Model(start.config, recipe.dropout)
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
