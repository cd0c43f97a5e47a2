"""Trains a recipe, or resumes it."""

import functools
import sys
from dataclasses import replace
from pathlib import Path

from vlfast.arguments import parse_recipe, with_window
from vlfast.console import run_command, say
from vlfast.engine.launch import run_on_ranks
from vlfast.engine.settings import RUNTIME_FIELDS, Training
from vlfast.errors import InputError
from vlfast.ops.dispatch import kernels
from vlfast.recipes import RECIPES


def train(name: str, recipe: Training) -> dict[str, float]:
    """Returns the validation metrics of the run's best checkpoint."""
    demo = recipe.data is None
    stage = None if recipe.init else recipe.earlier_stage()
    if stage and not demo:
        raise InputError(
            f"{name} starts from a trained model. Train one first, for example with --recipe "
            f"{stage}, and pass --init RUN/best; or pass a released checkpoint."
        )
    _require_validation(recipe)
    from vlfast.engine import ranks
    from vlfast.engine.loop import Trainer
    from vlfast.engine.run_folder import RunFolder

    function = name.rpartition(":")[2]  # of FILE.py:NAME
    out = recipe.out or Path("runs", f"demo_{function}" if demo else function)
    recipe = with_window(recipe, out)
    with RunFolder.open(out, name, recipe) as run, kernels(recipe.kernels):
        if demo:
            say(
                "No --data: this is the demo, a tiny model in a generated world. Its scores say "
                "nothing about accuracy on real data."
            )
            recipe = ranks.on_first(functools.partial(recipe.with_demo, out / "demo"))
        if stage and not run.resumes:
            say(f"First the stage that {name} starts from: {stage}.")
            recipe = replace(recipe, init=_train_demo_stage(stage, recipe, out / "demo"))
            say(f"Now {name}.")
        metrics = Trainer(recipe.task(run.last if run.resumes else None), recipe, run).train()
    say(f"The run is in {out}.")
    return metrics


def _require_validation(recipe: Training) -> None:
    from vlfast.data.reader import Split

    data, needed = recipe.data, recipe.schedule == "plateau" or recipe.patience is not None
    if not (needed and data and Split.exists(data, recipe.train_split)):
        return
    if not Split.exists(data, recipe.val_split):
        raise InputError(
            f"{data} has no split {recipe.val_split!r}, but the plateau schedule and --patience "
            "follow the validation scores. Shard one, name one with --val-split, or pass "
            "--schedule linear --patience None."
        )


def _train_demo_stage(name: str, later: Training, folder: Path) -> Path:
    same = {field: getattr(later, field) for field in (*RUNTIME_FIELDS, "seed", "data", "init")}
    out = folder / f"{name}_seed{later.seed}"
    train(name, replace(RECIPES[name]().at_demo_scale(), out=out, **same))
    return out / "best"


def main() -> None:
    name, recipe = parse_recipe(sys.argv[1:])
    run_on_ranks("vlfast.train", recipe, lambda: train(name, recipe))


if __name__ == "__main__":
    run_command(main)
