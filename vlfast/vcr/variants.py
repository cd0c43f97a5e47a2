"""Chooses the task and the demo of a VCR recipe: with a ResNet, or on stored features alone."""

from dataclasses import replace
from pathlib import Path

from vlfast.vcr.settings import VcrRecipe
from vlfast.vcr.task import VcrTask


def make_task(recipe: VcrRecipe, resume: Path | None) -> VcrTask:
    if recipe.cnn or (recipe.class_predictor and recipe.head == "r2c"):
        from vlfast.vcr.cnn.task import CnnTask

        return CnnTask(recipe, resume)
    return VcrTask(recipe, resume)


def with_demo(recipe: VcrRecipe, folder: Path) -> VcrRecipe:
    if not recipe.resnet:
        from vlfast.vcr.demo import write_demo

        return replace(recipe, data=write_demo(folder))
    from vlfast.vcr.cnn import demo

    data, resnet = demo.write_demo(folder, recipe.resnet)
    weights = recipe.resnet_weights or (str(resnet) if recipe.cnn else None)
    return replace(recipe, data=data, resnet_weights=weights)
