"""The command's flags. Each field is one, and its docstring is the help."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from benchmarks.cases import CASES
from vlfast.engine.settings import Precision, require_range
from vlfast.errors import InputError
from vlfast.ops.dispatch import Kernels


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = ()
    """Cases to run. A prefix, such as train or attention, selects a family. The command cases
    run only when they are named."""
    check_gpu: bool = False
    """Checks a card: runs the GPU tests, then every case that uses the GPU."""
    json: Path | None = None
    """Writes the rows here, with the sizes and conditions of each."""
    add: bool = False
    """Keeps the rows that the file of --json has, unless this run measures them again."""
    chart: Path | None = None
    """Writes an SVG chart of the ratios to the peers here."""
    write_pages: bool = False
    """Times nothing, but writes the figures of the README and docs/performance.md from the records
    in tools/benchmarks/results."""
    data: Path | None = None
    """A folder of your shards, in place of generated ones. The reader, tsv and VCR cases
    never use it."""
    split: str = "val"
    """The split of --data that is scored and trained on."""
    text_encoder: str | None = None
    """Where the tokenizer of --data is, if not where its manifest says."""
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    threads: int | None = None
    """Of torch and the peers on the CPU. By default torch chooses."""
    precision: Precision = "auto"
    """Of ours and of the peers. auto is bf16 on a GPU or CPU that has it, and otherwise float32."""
    kernels: Kernels = "auto"
    """On a GPU: auto uses the kernels that have passed their tests on one, fused uses all of them,
    and stock uses none."""
    size: Literal["tiny", "small", "full"] | None = None
    """full is the published model and batches, and the default on a GPU. small is the default on
    a CPU, and times its slowest cases once. tiny only shows that the cases work."""
    memory_gb: float | None = None
    """Caps the GPU memory of our scoring and training, in GiB. The peers stay uncapped."""
    shares: tuple[float, ...] = ()
    """The sizes at which the command cases run, as shares of each one's real size. 0 is ten inputs.
    By default --size decides: tiny is 0, small is 0.01 and full is 1."""
    scratch: Path | None = None
    """A folder that keeps the made-up inputs of the command cases for later runs."""
    commit: str | None = None
    """The commit to record, for a copy of the source without its git history."""
    # How --check-gpu has another process compile the peers, on the shards in this scratch folder.
    compile_in: Annotated[Path | None, tyro.conf.arg(help="For --check-gpu's own use.")] = None

    def __post_init__(self) -> None:
        require_range(self, 1, math.inf, "memory_gb", "threads")
        if not all(0 <= share < math.inf for share in self.shares):
            raise InputError(f"Each of --shares must be at least 0, unlike {self.shares}.")
        if self.add and not self.json:
            raise InputError("--add needs --json, which names the file to add to.")


def parse_options(argv: Sequence[str] | None) -> Options:
    description = (
        "Checks each case's output, then times it beside its peer. The weights are random.\n\n"
        f"The cases: {', '.join(CASES)}."
    )
    return tyro.cli(Options, args=argv, prog="python tools/bench.py", description=description)
