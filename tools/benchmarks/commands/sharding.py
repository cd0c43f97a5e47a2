"""`python -m vlfast.shard` on two cores against one. Each time is that of a whole process."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.checks import require
from benchmarks.commands import jobs
from benchmarks.commands.programs import Job
from benchmarks.commands.tsv import few_cores
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.data.manifest import MANIFEST

# The command, what it counts, and how many.
CONVERSIONS: dict[str, tuple[Callable[[jobs.Folder], Job], str, int]] = {
    "shard_text": (jobs.shard_text, "dialogs", 30_000),
    "shard_tsv": (partial(jobs.shard_features, "tsv", 36, 36), "dialogs", 4000),
    "shard_cc": (jobs.shard_cc, "captions", 60_000),
    "shard_vqa": (jobs.shard_vqa, "questions", 160_000),
    "shard_vcr": (partial(jobs.shard_vcr, False), "questions", 25_000),
}
TINY = 10


def run(bench: Bench, name: str) -> Iterator[Row]:
    command, unit, count = CONVERSIONS[name]
    count, laps = (TINY, 1) if bench.size.name == "tiny" else (count, 2)
    folder = jobs.Folder(bench.scratch / name, count)
    folder.path.mkdir()
    manifests = set()

    def seconds(most_cores: int) -> tuple[float, int]:
        job = command(folder)  # which writes the inputs once, and deletes the last shards
        assert job.output
        os.sync()  # or writing out the inputs would count
        with few_cores(most_cores) as cores:
            taken = bench.once(partial(jobs.run_python, job.arguments))
        manifests.add((job.output / MANIFEST).read_bytes())
        return taken, cores

    turns = [(seconds(1), seconds(2)) for _ in range(laps)]
    (one, _), (two, cores) = map(min, zip(*turns, strict=True))
    shutil.rmtree(folder.path)
    require(len(manifests) == 1, "the shards depend on the number of cores.")
    yield Row(
        name,
        "cpu",
        f"{unit}/s",
        count / two,
        "vlfast on one core",
        count / one,
        target_ratio=1.7 if cores == 2 else None,
        sizes={unit: count, "cores": cores},
    )
