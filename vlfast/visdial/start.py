"""Works out the model that a recipe starts from."""

from dataclasses import asdict, replace

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.models.checkpoint import Checkpoint, read_config
from vlfast.models.provenance import adapt, require_match, with_features
from vlfast.models.training import load_start
from vlfast.visdial.settings import InputSettings, VisDialRecipe

# What one- and two-stream models have in common. Their poolers and match heads differ.
TEXT_WEIGHTS = ("encoder.text_", "word_head.")


def starting_checkpoint(recipe: VisDialRecipe, split: Split) -> Checkpoint:
    """`--init` or BERT, with the recipe's streams and input settings."""
    start = load_start(recipe.init, recipe.model_config, recipe.text_encoder)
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
