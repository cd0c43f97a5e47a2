"""Each command's time and memory as users meet them: in a new process, on made-up files."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.cases import COMMANDS
from benchmarks.commands.jobs import JOBS, Folder, run_python
from benchmarks.commands.programs import Arguments, call
from benchmarks.harness import Bench
from benchmarks.report import Row

SHARES = {"tiny": 0.0, "small": 0.01, "full": 1.0}  # of the real size, unless --shares says
LEAST = 10  # dialogs, images, captions or questions
MOST_RUNS = 5


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_gb: float


def run(bench: Bench, name: str) -> Iterator[Row]:
    """A short command is repeated, and its quickest run counts."""
    command = name.removeprefix("command_")
    real, shares = COMMANDS[command], bench.options.shares or [SHARES[bench.size.name]]
    inputs = (bench.options.scratch or bench.scratch / "commands").absolute()
    for count in dict.fromkeys(max(round(share * real), min(LEAST, real)) for share in shares):
        folder = Folder(inputs / f"vlfast-bench-{count or LEAST}", count or LEAST)
        folder.path.mkdir(parents=True, exist_ok=True)
        turns: list[tuple[Cost, Cost]] = []
        for _ in range(MOST_RUNS):
            job = JOBS[command](folder)
            turns.append((measure(job.arguments), measure(job.peer_arguments)))
            if sum(ours.wall for ours, _ in turns) > bench.size.seconds:
                break
        ours, peer = map(min, zip(*turns, strict=True))
        wrote = sum(path.stat().st_size for path in job.output.iterdir()) if job.output else 0
        yield Row(
            name,
            "cpu",
            "s",
            ours.wall,
            job.peer,
            peer.wall,
            peak_memory_gb=ours.peak_gb,
            peer_peak_memory_gb=peer.peak_gb,
            cpu_seconds=ours.cpu,
            peer_cpu_seconds=peer.cpu,
            sizes={"inputs": count, "written_bytes": wrote},
        )


def measure(arguments: Arguments) -> Cost:
    """A child's peak memory starts from its parent's, so a small process stands in between."""
    return Cost(*json.loads(run_python(call("cost", *arguments))))
