"""Trains a recipe, or resumes it."""

import functools
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlfast.arguments import DRY_RUN, parse_recipe, run_path, settled
from vlfast.console import run_command, say
from vlfast.engine.launch import run_on_ranks
from vlfast.engine.run_config import EarlierTry
from vlfast.engine.settings import RUNTIME_FIELDS, Training
from vlfast.errors import InputError
from vlfast.methods import make_task, with_demo
from vlfast.ops.dispatch import kernels
from vlfast.recipes import RECIPES


def train(name: str, recipe: Training) -> dict[str, float]:
    """Returns the validation metrics of the run's best checkpoint."""
    from vlfast.engine.loop import Trainer
    from vlfast.engine.run_folder import DEMO, RunFolder

    demo, out = recipe.data is None, run_path(name, recipe)
    recipe, changes, stage = _checked(name, recipe)
    with RunFolder.open(out, name, recipe) as run:
        if run.start and changes:
            kept = ", ".join(f"{key} = {value}" for key, value in changes.items())
            say(f"The run keeps its own settings: {kept}.")
        recipe = _with_cpu_defaults(recipe)
        with kernels(recipe.kernels):
            if demo:
                recipe = _demo(name, recipe, out / DEMO, stage, resumes=run.start is not None)
            task = make_task(recipe, run.start.folder if run.start else None)
            metrics = Trainer(task, recipe, run).train()
    say(f"The run is in {out}.")
    return metrics


def rehearse(name: str, recipe: Training) -> dict[str, float]:
    """A dry run: returns the time and memory that `train` would take, and writes no run."""
    from vlfast.engine import ranks
    from vlfast.engine.outline import dry_run
    from vlfast.engine.updates import Updates

    recipe, _, stage = _checked(name, recipe)
    earlier = EarlierTry.read(run_path(name, recipe))
    start, recipe = earlier.last if earlier.resumes else None, _with_cpu_defaults(recipe)
    with kernels(recipe.kernels), ExitStack() as stack:
        if recipe.data is None:
            folder = ranks.on_first(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
            recipe = _demo(name, recipe, Path(folder), stage, resumes=start is not None)
        task = make_task(recipe, start.folder if start else None)
        return dry_run(Updates(task, recipe), start.step if start else 0)


def _checked(name: str, recipe: Training) -> tuple[Training, dict[str, Any], str | None]:
    """The recipe with any saved run's settings, those settings, and the stage that it lacks."""
    from vlfast.engine import ranks

    changes = ranks.on_first(functools.partial(settled, name, recipe))
    recipe = replace(recipe, **changes)
    stage = None if recipe.init else recipe.earlier_stage()
    if stage and recipe.data is not None:
        raise InputError(
            f"{name} starts from a trained model. Train one first, for example with --recipe "
            f"{stage}, and pass --init RUN/best; or pass a released checkpoint."
        )
    _require_validation(recipe)
    return recipe, changes, stage


def _with_cpu_defaults(recipe: Training) -> Training:
    from vlfast.engine.device import choose_device

    if recipe.fast_cpu or choose_device(recipe.device).type != "cpu":
        return recipe
    return replace(
        recipe,
        precision="float32" if recipe.precision == "auto" else recipe.precision,
        kernels="stock" if recipe.kernels == "auto" else recipe.kernels,
    )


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


def _demo(name: str, recipe: Training, folder: Path, stage: str | None, resumes: bool) -> Training:
    """Points the recipe at the demo's data, and trains any earlier stage that it needs."""
    from vlfast.engine import ranks

    say(
        "No --data: this is the demo, a tiny model in a generated world. Its scores say nothing "
        "about accuracy on real data."
    )
    if not (recipe.init or stage):  # the demo's random weights are no model to gain on
        recipe = replace(recipe, validate_start=False)
    recipe = ranks.on_first(functools.partial(with_demo, recipe, folder))
    if resumes or not stage:
        return recipe
    say(f"First the stage that {name} starts from: {stage}.")
    same = {field: getattr(recipe, field) for field in (*RUNTIME_FIELDS, "seed", "data", "init")}
    out = folder / f"{stage}_seed{recipe.seed}"
    train(stage, replace(RECIPES[stage]().at_demo_scale(), out=out, validate_start=False, **same))
    say(f"Now {name}.")
    return replace(recipe, init=out / "best")


def main() -> None:
    name, recipe = parse_recipe([word for word in sys.argv[1:] if word != DRY_RUN])
    work = rehearse if DRY_RUN in sys.argv else train
    run_on_ranks("vlfast.train", recipe, lambda: work(name, recipe))


if __name__ == "__main__":
    run_command(main)
