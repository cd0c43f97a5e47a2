"""From starting `python -m vlfast.train` in a new process to its first logged step."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.checks import require
from benchmarks.harness import Bench
from benchmarks.models.training import recipe_for
from benchmarks.report import Row
from benchmarks.sizes import describe

BUDGET_SECONDS = 30


def run(bench: Bench, name: str) -> Iterator[Row]:
    recipe = recipe_for(bench, "train_base", bench.size.model)
    assert recipe
    out, messages = bench.scratch / "startup", bench.scratch / "startup.txt"
    rounds = bench.size.steps["train_base"].rounds or recipe.batch_size
    same = "data", "train_split", "val_split", "init", "images", "device", "precision", "kernels"
    flags = {field: getattr(recipe, field) for field in same}
    flags |= {"recipe": "visdial_base", "out": out, "batch_size": rounds, "max_steps": 1}
    command = [sys.executable, "-m", "vlfast.train", "--no-validate-start"]
    command += [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]

    def logged() -> str:
        log = out / "log.jsonl"
        return log.read_text() if log.exists() else ""

    def first_step() -> None:
        with messages.open("w") as file:
            process = stack.enter_context(subprocess.Popen(command, stdout=file, stderr=file))
        stack.callback(process.kill)  # saving and validating come next
        while process.poll() is None and "\n" not in logged():
            time.sleep(0.02)

    with ExitStack() as stack:
        seconds = bench.once(first_step)
    require("\n" in logged(), f"training ended before its first step:\n{messages.read_text()}")
    loss = json.loads(logged())["loss"]
    require(0 < loss < math.inf, f"the first loss is {loss}.")
    yield bench.budget_row(
        name,
        "s",
        seconds,
        BUDGET_SECONDS,
        sizes=describe(bench.world.fit(bench.size.model)) | {"rounds": rounds},
    )
