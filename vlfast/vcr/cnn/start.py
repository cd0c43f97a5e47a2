"""The CNN that a recipe starts from."""

from dataclasses import replace

from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.vcr.checkpoint import Checkpoint
from vlfast.vcr.cnn.weights import load_resnet
from vlfast.vcr.provenance import for_split
from vlfast.vcr.settings import VcrRecipe


def with_resnet(start: Checkpoint, recipe: VcrRecipe, split: Split) -> Checkpoint:
    """Adds ImageNet weights: by default, those that made the split's features."""
    cnn = start.config.cnn
    assert cnn is not None
    if (name := recipe.resnet_weights or split.manifest.details["resnet_weights"]) is None:
        raise InputError(
            f"{split.folder} was sharded with a ResNet on disk, whose place it does not record. "
            "Name the one to start from with --resnet-weights."
        )
    resnet = load_resnet(name)
    if (depth := resnet.config.depth) != cnn.depth:
        raise InputError(
            f"{name} is a ResNet-{depth}, but --resnet is {cnn.depth}. Pass --resnet {depth}, or "
            "other --resnet-weights."
        )
    cnn = replace(cnn, stem_width=resnet.config.stem_width)
    weights = {f"cnn.{key}": weight for key, weight in resnet.weights.items()}
    return for_split(replace(start, config=replace(start.config, cnn=cnn), weights=weights), split)
