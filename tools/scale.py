"""Times each feature that needs no GPU as users call it: in a new process, on made-up files."""

import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import tyro
from scaling.jobs import ROOT, Arguments, Job

TINY = 10  # dialogs, images, captions or questions
HEAD = "| Case | Size | Wall s | CPU s | Peak MiB | Wrote MiB | Peer or floor | Wall s | CPU s |"


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak: int  # MiB

    @property
    def times(self) -> str:
        return " | ".join(f"{seconds:.{1 + (seconds < 10)}f}" for seconds in (self.wall, self.cpu))


def main(
    only: tuple[str, ...] = ("*",),
    shares: tuple[float, ...] = (0, 0.1, 1),
    scratch: Path | None = None,
    seconds: float = 3,
) -> None:
    """Prints a table. All cases at their real sizes need 25 GB of disk.

    Args:
        only: The cases to run, by name or by a pattern such as 'shard_*'.
        shares: The sizes to try, as shares of each case's real one. 0 is a tiny input.
        scratch: A folder that keeps the made-up files for later runs.
        seconds: A command is repeated, up to five times, until this much time has passed. Its
            quickest run counts.
    """
    # A child's peak memory starts from its parent's, so another process makes the files.
    maker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with maker, TemporaryDirectory(prefix="vlfast-scale-") as temporary:
        cases = maker.submit(_real_sizes).result()
        chosen = [name for name in cases if any(fnmatch(name, pattern) for pattern in only)]
        if not chosen:
            sys.exit(f"--only matches none of {', '.join(cases)}.")
        print(HEAD, "|---" * HEAD.count(" |") + "|", sep="\n")
        for name in chosen:
            real = cases[name] or 0
            for count in dict.fromkeys(
                max(round(share * real), min(TINY, real)) for share in shares
            ):
                costs: list[tuple[Cost, Cost]] = []
                while not costs or (len(costs) < 5 and sum(c.wall for c, _ in costs) < seconds):
                    job = maker.submit(_prepare, name, scratch or Path(temporary), count).result()
                    costs.append((_measure(job.arguments), _measure(job.peer_arguments)))
                ours, peer = map(min, zip(*costs, strict=True))
                print(_row(name, count, job, ours, peer), flush=True)


def _real_sizes() -> dict[str, int | None]:
    from scaling.cases import CASES

    return {name: real for name, (_, real) in CASES.items()}


def _prepare(name: str, scratch: Path, count: int) -> Job:
    from scaling.cases import CASES, Folder

    folder = Folder(scratch.absolute() / str(count), count or TINY)
    folder.path.mkdir(parents=True, exist_ok=True)
    return CASES[name][0](folder)


def _measure(arguments: Arguments) -> Cost:
    with TemporaryFile("w+") as messages:
        start = time.monotonic()
        command = sys.executable, *arguments
        process = subprocess.Popen(command, cwd=ROOT, stdout=messages, stderr=messages)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall = time.monotonic() - start
        if process.returncode:
            messages.seek(0)
            sys.exit(f"python {' '.join(arguments)} failed:\n{messages.read()}")
    peak = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return Cost(wall, usage.ru_utime + usage.ru_stime, peak)


def _row(name: str, count: int, job: Job, ours: Cost, peer: Cost) -> str:
    wrote = sum(path.stat().st_size for path in job.output.iterdir()) >> 20 if job.output else 0
    size, peak, output = (f"{number:,}" if number else "" for number in (count, ours.peak, wrote))
    cells = f"`{name}`", size, ours.times, peak, output, job.peer, peer.times
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    tyro.cli(main)
