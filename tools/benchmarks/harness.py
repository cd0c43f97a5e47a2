"""What every case is given: the device, the sizes, the data and the clock."""

import functools
import gc
import importlib.metadata
import io
import os
import platform
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.sizes import SIZES, for_compiling
from benchmarks.world import Generated, World
from vlfast.data.reader import Split
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.errors import InputError
from vlfast.ops import streams

Work = Callable[[], object]
F = TypeVar("F", bound=Callable[..., Any])

PEER_PACKAGES = "transformers", "openvino", "onnxruntime"
MOST_SAMPLES = 50
GRAPHED_CALLS = 10  # of an op in one replay, so that launching it counts for little


class Lap(NamedTuple):
    work: Work
    items: int  # how many it takes


class Bench:
    def __init__(self, options: Options, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        if options.threads:
            os.environ["OMP_NUM_THREADS"] = str(options.threads)  # for the commands' processes
            torch.set_num_threads(options.threads)
        self.device = choose_device(options.device)
        self.dtype = compute_dtype(options.precision, self.device)
        self.on_gpu = self.device.type == "cuda"
        self.compiles = self.on_gpu  # the peers; on a CPU, only cases that are worth the wait do
        self.size = SIZES[options.size or ("full" if self.on_gpu else "small")]
        if options.compile_in:
            self.size = for_compiling(self.size)
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        elif options.memory_gb:
            raise InputError("--memory-gb caps a GPU's memory. Leave it out on a CPU.")
        self.generated = Generated(scratch, self.size)
        self._given = None
        if options.compile_in and Split.exists(options.compile_in / "data", "val"):
            shards = Split(options.compile_in / "data", "val")
            self._given = self.generated.world = World(shards, self.generated.tokenizer, scratch)
        if options.data:
            self._given = World.open(options.data, options.split, options.text_encoder, scratch)
        self.conditions: dict[str, Any] = {
            "commit": options.commit or _commit(),
            "hardware": torch.cuda.get_device_name() if self.on_gpu else _processor(),
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "python": platform.python_version(),
            **{package: _version(package) for package in PEER_PACKAGES},
            "precision": str(self.dtype).removeprefix("torch."),
            "kernels": options.kernels,
            "size": self.size.name,
            "data": str(options.data or "generated"),
            "memory_cap_gb": options.memory_gb,
        }

    @property
    def world(self) -> World:
        return self._given or self.generated.world

    @property
    def has_h100_targets(self) -> bool:
        """Whether the workloads are those that the absolute targets describe."""
        return self.on_gpu and self.size is SIZES["full"] and self.world.has_images

    def reset(self) -> None:
        """Frees what earlier work left, and starts `peak_gb` afresh."""
        torch.manual_seed(0)
        if self.on_gpu:
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_gb(self) -> float | None:
        """Reserved, not allocated: only that counts what CUDA graphs hold."""
        return torch.cuda.max_memory_reserved() / 2**30 if self.on_gpu else None

    @contextmanager
    def capped(self) -> Iterator[None]:
        if not self.options.memory_gb:
            yield
            return
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(self.options.memory_gb * 2**30 / total, 1.0))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def compiled(self, function: F, dynamic: bool = False) -> F:
        """With `fullgraph`, a peer that cannot compile is an error and not a slow peer."""
        if not self.compiles:
            return function
        # A block is compiled again for each stream, kind of mask and alignment of its length.
        torch._dynamo.config.recompile_limit = 64
        return torch.compile(function, dynamic=dynamic, fullgraph=True)  # type: ignore[return-value]

    def graphed(self, works: list[Work]) -> Work:
        """Runs the works in turn: on a GPU, as one CUDA graph each."""
        replays = works
        if self.on_gpu:
            side = streams.exclusive(pool := _Pool(), self.device)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # compiling and lazy set-up cannot be captured
                _run_all(works)
            torch.cuda.current_stream().wait_stream(side)
            replays = [_Graph(work, pool, side) for work in works]
        return functools.partial(_run_all, replays)

    def race(
        self, works: Mapping[str, Work], clock: Callable[[], float] = time.perf_counter
    ) -> dict[str, float]:
        """Each work's median seconds, taking turns.

        The first turn is the warm-up, unless the size allows it to be the only one.
        """
        size = self.size
        with redirect_stderr(io.StringIO()):  # progress bars
            first = {name: self._time(work, clock) for name, work in works.items()}
            if (
                not self.on_gpu
                and size.least_samples == 1
                and sum(first.values()) > 8 * size.seconds
            ):
                return first
            turns: list[dict[str, float]] = []
            end = time.perf_counter() + size.seconds
            while len(turns) < (MOST_SAMPLES if time.perf_counter() < end else size.least_samples):
                turns.append({name: self._time(work, clock) for name, work in works.items()})
        return {name: statistics.median(turn[name] for turn in turns) for name in works}

    def once(self, work: Work) -> float:
        """Seconds for work that users also meet cold."""
        return self._time(work, time.perf_counter)

    def race_ops(self, works: Mapping[str, Work]) -> dict[str, float]:
        """Median milliseconds a call. On a GPU it is the kernels' time, without Python's."""
        calls = GRAPHED_CALLS if self.on_gpu else 1
        laps = {
            name: self.graphed([functools.partial(_run_all, [work] * calls)])
            for name, work in works.items()
        }
        return {name: 1000 * seconds / calls for name, seconds in self.race(laps).items()}

    def op_row(
        self, name: str, works: Mapping[str, Work], sizes: dict[str, int], flops: int = 0
    ) -> Row:
        """Races "ours" with "peer", which is stock ops. A kernel has to beat them."""
        times = self.race_ops(works)
        return Row(
            name,
            self.device.type,
            "ms",
            times["ours"],
            "compiled stock ops" if self.on_gpu else "stock ops",
            times["peer"],
            target_ratio=1.0 if self.on_gpu else None,
            useful_tflops=flops / times["ours"] / 1e9 if flops else None,
            sizes=sizes,
        )

    def budget_row(
        self,
        name: str,
        unit: str,
        time: float,
        budget: float,
        sizes: dict[str, int],
        note: str = "",
    ) -> Row:
        """A time that has no peer, but a budget on an H100."""
        return Row(
            name,
            self.device.type,
            unit,
            time,
            "the budget",
            budget,
            target_ratio=1.0 if self.has_h100_targets else None,
            peer_measured=False,
            sizes=sizes,
            note=note,
        )

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def _time(self, work: Work, clock: Callable[[], float]) -> float:
        self._synchronize()
        start = clock()
        work()
        self._synchronize()
        return clock() - start

    def _synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


class _Pool:
    """Graphs that share memory, and a stream, which is theirs for as long as one of them lives."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()


class _Graph:
    def __init__(self, work: Work, pool: _Pool, stream: torch.cuda.Stream) -> None:
        self._kept = work, pool  # the work holds the tensors that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool.handle, stream):
            work()

    def __call__(self) -> None:
        self._graph.replay()


def _commit() -> str | None:
    """Records and pages do not make it dirty, or each run that adds to a record would be."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(Path(__file__).parents[2]), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    if not (shutil.which("git") and (commit := git("describe", "--always"))):
        return None
    spared = ":!tools/benchmarks/results", ":!docs", ":!*.md"
    return f"{commit}-dirty" if git("diff", "--name-only", "HEAD", "--", *spared) else commit


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")  # only Linux has it
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = named[1].strip() if named else platform.machine()
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"


def _run_all(works: list[Work]) -> None:
    for work in works:
        work()
