"""Works out the model that a VCR recipe starts from."""

from dataclasses import replace
from typing import Any

from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.vcr.checkpoint import Checkpoint, load_checkpoint
from vlfast.vcr.cnn.config import CnnConfig, source_prefix
from vlfast.vcr.model import Config
from vlfast.vcr.provenance import adapt, for_split, require_match
from vlfast.vcr.settings import SIZES, VcrRecipe
from vlfast.vcr.splits import require_inputs

R2C_MLP_WIDTH = 1024


def starting_checkpoint(recipe: VcrRecipe, split: Split) -> Checkpoint:
    """`--init` as the recipe describes it, or else a model with no weights."""
    require_inputs(split)
    _require_resnet(recipe, split)
    if recipe.init is None:
        config, task, tags = blank_config(recipe), recipe.subtask, recipe.new_tags
        blank = Checkpoint("", config, {}, task=task, new_tags=tags, embedding_source="")
        start = replace(for_split(blank, split), source=str(split.folder))
        if recipe.cnn:
            from vlfast.vcr.cnn.start import with_resnet

            return with_resnet(start, recipe, split)
        return start

    start = loaded = load_checkpoint(recipe.init, recipe)
    variant = {name: getattr(start.config, name) for name in _asked(recipe)}
    if changes := _cnn_changes(start.config.cnn, recipe) or _changes(variant, recipe):
        raise InputError(
            f"{start.source} is another variant: {changes}. Pass its settings, or drop --init."
        )
    if start.released:
        say(f"{start.source} does not record its task: taking it as the {recipe.subtask} model.")
    elif not recipe.adapt and (
        changes := _changes({"subtask": start.task, "new_tags": start.new_tags}, recipe)
    ):
        raise InputError(
            f"{start.source} was trained on other inputs: {changes}. Pass its settings, or --adapt."
        )
    start = replace(start, task=recipe.subtask, new_tags=recipe.new_tags)
    if recipe.adapt:
        start = adapt(start, split)
        if reset := sorted(loaded.weights.keys() - start.weights.keys()):
            if start.change:
                raise start.change.refusal()
            say(f"Reset for the new inputs: {', '.join(reset)}.")
    require_match(start, split, "Or pass --adapt, which resets the layers that depend on them.")
    return start


def blank_config(recipe: VcrRecipe) -> Config:
    """On inputs of the paper's widths."""
    return replace(paper_sizes(recipe.head), cnn=recipe.cnn, **_asked(recipe))


def paper_sizes(head: str | None) -> Config:
    return Config(mlp_width=R2C_MLP_WIDTH) if head == "r2c" else Config()


def _asked(recipe: VcrRecipe) -> dict[str, Any]:
    names = "head", "shared_encoder", "downsample", "class_predictor", *SIZES
    return {n: value for n in names if (value := getattr(recipe, n)) is not None}


def _require_resnet(recipe: VcrRecipe, split: Split) -> None:
    source = split.manifest.feature_source or ""
    if recipe.resnet and not recipe.cnn and not source.startswith(source_prefix(recipe.resnet)):
        raise InputError(
            f"{split.folder} holds {source} features, but this variant reads a "
            f"ResNet-{recipe.resnet}'s. Shard it with --images and such --resnet-weights, or set "
            "--resnet to the depth that it has, or to None for any features."
        )


def _cnn_changes(cnn: CnnConfig | None, recipe: VcrRecipe) -> str:
    if cnn and recipe.cnn:
        values = {"resnet": cnn.depth, "trunk_norm": cnn.trunk_norm, "masks": cnn.masks}
        return _changes(values, recipe)
    if cnn:
        return "it holds a CNN, which needs --layer4-rate"
    return "it holds no CNN for --layer4-rate to train" if recipe.cnn else ""


def _changes(values: dict[str, Any], recipe: VcrRecipe) -> str:
    return "; ".join(
        f"{name} is {value} there and {getattr(recipe, name)} here"
        for name, value in values.items()
        if value != getattr(recipe, name)
    )
