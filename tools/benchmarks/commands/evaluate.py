"""`python -m vlfast.evaluate` in a new process, in `shared`, on a split the size of VisDial val."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.checks import require
from benchmarks.harness import Bench
from benchmarks.report import Row
from benchmarks.sizes import describe
from benchmarks.world import ROUNDS, Generated

BUDGET_SECONDS = 30


def run(bench: Bench, name: str) -> Iterator[Row]:
    size, folder = bench.size, bench.scratch / name
    folder.mkdir()
    world = Generated(folder, replace(size, dialogs=size.evaluated_dialogs)).world
    flags = {
        "checkpoint": world.checkpoint(size.model, shared=True),
        "data": folder / "data",
        "out": folder / "out",
        "device": bench.device,
        "precision": bench.options.precision,
        "kernels": bench.options.kernels,
    }
    command = [sys.executable, "-m", "vlfast.evaluate", *(f"--{k}={v}" for k, v in flags.items())]

    def evaluate() -> None:
        result = subprocess.run(command, capture_output=True, text=True)
        require(result.returncode == 0, f"evaluate failed:\n{result.stderr}")

    seconds = bench.once(evaluate)
    entries = len(json.loads((folder / "out" / "ranks.json").read_text()))
    require(entries == ROUNDS * size.evaluated_dialogs, f"ranks.json has {entries} rounds.")
    yield bench.budget_row(
        name,
        "s",
        seconds,
        BUDGET_SECONDS,
        sizes=describe(world.fit(size.model)) | {"dialogs": size.evaluated_dialogs},
    )
