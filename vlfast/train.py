"""Trains a recipe, or resumes it."""

import sys
from dataclasses import replace
from pathlib import Path

from vlfast.arguments import parse_recipe
from vlfast.console import format_metrics, run_command, say
from vlfast.engine.settings import RUNTIME_FIELDS
from vlfast.errors import InputError
from vlfast.ops.dispatch import kernels
from vlfast.recipes import RECIPES, demo_recipe
from vlfast.visdial.settings import VisDialRecipe


def train(name: str, recipe: VisDialRecipe) -> dict[str, float]:
    """Returns the validation metrics of the run's best checkpoint."""
    demo = recipe.data is None
    if recipe.objective == "dense" and not (recipe.init or demo):
        raise InputError(
            "Dense finetuning starts from a trained model. Train visdial_base or visdial_fast "
            "first and pass --init RUN/best, or pass a released checkpoint."
        )
    from vlfast.engine.loop import Trainer
    from vlfast.engine.run_folder import RunFolder
    from vlfast.visdial.task import VisDialTask

    out = recipe.out or Path("runs", f"demo_{name}" if demo else name)
    with RunFolder.open(out, name, recipe) as run, kernels(recipe.kernels):
        if demo:
            recipe = _prepare_demo(recipe, out / "demo", run.resumes)
        task = VisDialTask(recipe, run.last if run.resumes else None)
        metrics = Trainer(task, recipe, run).train()
    say(f"The run is in {out}.")
    return metrics


def _prepare_demo(recipe: VisDialRecipe, folder: Path, resumes: bool) -> VisDialRecipe:
    """Points the recipe at the demo's shards, and trains the stage that it starts from."""
    from vlfast.visdial.demo import write_demo

    say(
        "No --data: this is the demo, a tiny model in a generated world. Its scores say nothing "
        "about accuracy on VisDial."
    )
    data, untrained = write_demo(folder, recipe.seed)
    if recipe.init or resumes or recipe.objective != "dense":
        return replace(recipe, data=data, init=recipe.init or untrained)

    name = "visdial_fast" if recipe.attention == "shared" else "visdial_base"
    say(f"First the stage that dense finetuning starts from: {name}.")
    same = {field: getattr(recipe, field) for field in (*RUNTIME_FIELDS, "seed")}
    out = folder / f"{name}_seed{recipe.seed}"
    train(name, replace(demo_recipe(RECIPES[name]()), data=data, init=untrained, out=out, **same))
    say("Now dense finetuning.")
    return replace(recipe, data=data, init=out / "best")


def main() -> None:
    print(format_metrics(train(*parse_recipe(sys.argv[1:]))))


if __name__ == "__main__":
    run_command(main)
