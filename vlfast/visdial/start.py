"""Works out the model that a recipe starts from."""

import inspect
from dataclasses import asdict, replace
from pathlib import Path

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.provenance import adapt, require_match
from vlfast.models.training import load_start, with_streams
from vlfast.visdial.settings import InputSettings, VisDialRecipe


def starting_checkpoint(recipe: VisDialRecipe, split: Split) -> Checkpoint:
    """`--init` or BERT, with the recipe's streams and input settings."""
    start = loaded = load_start(
        recipe.init, recipe.model_config, recipe.text_encoder, recipe=recipe
    )
    if recipe.images is not None:
        start = with_streams(start, recipe.images, split, recipe.model_config)
    if recipe.adapt:
        start = adapt(start, split)
    require_match(start, split, "Or pass --adapt, which resets the layers that depend on it.")
    config = replace(start.config, inconsistency_head=recipe.inconsistency is not None)
    start = replace(start, config=config)
    if start.change and (start.config, [*start.weights]) != (loaded.config, [*loaded.weights]):
        raise InputError(
            f"{start.source} holds a changed model, which loads only as a whole. Keep its streams, "
            "heads, vocabulary and features."
        )

    before = InputSettings.of(start.inputs)
    chosen = {name: value for name, value in vars(recipe).items() if value is not None}
    inputs = InputSettings.of(asdict(before) | chosen)
    if recipe.init and inputs.attention != before.attention:
        say(f"Converting {start.source} from {before.attention} to {inputs.attention} attention.")
    return replace(start, inputs=asdict(inputs))


def resumed_checkpoint(recipe: VisDialRecipe, last: Path) -> Checkpoint:
    start = load_checkpoint(last, recipe=recipe)
    if start.experiment:
        start.experiment.note_edits(Path(inspect.getfile(type(recipe))), last)
    return start
