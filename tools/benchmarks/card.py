"""What `--check-gpu` does before anything is timed, and how a busy card is noticed."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import torch

from benchmarks.options import Options
from vlfast.console import say
from vlfast.errors import InputError

ROOT = Path(__file__).parents[2]
TESTS = [str(ROOT / "tests"), "-k", "cuda or sanitizer"]
BUSY_PERCENT = 10
GIB_A_JOB = 10  # of the card, while tests and compilers share it
# The cases whose peers are compiled. Those of one group reuse each other's blocks.
COMPILED = (
    ("train_base", "train_cc", "train_vqa"),
    ("train_fast", "train_dense_shared"),
    ("score_joint", "score_shared"),
    ("train_dense_joint",),
    ("attention_co_joint", "attention_regions", "linear_gelu"),
    ("attention_co_shared", "add_norm"),
    ("attention_shared_text", "attention_joint_text"),
)


def query(device: torch.device, fields: str) -> list[str]:
    """nvidia-smi's lines about this card."""
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    command = ["nvidia-smi", card, f"--query-{fields}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def require_idle(device: torch.device) -> None:
    """Before this process has used the card. In a container, only the load shows other jobs."""
    (load,) = query(device, "gpu=utilization.gpu")
    if load.isdigit() and int(load) > BUSY_PERCENT:
        raise InputError(f"{device} is {load}% busy, so times would be wrong. Wait until it idles.")
    require_alone(device)


def require_alone(device: torch.device) -> None:
    """A container hides which process is which, so they are counted."""
    torch.empty(1, device=device)  # so that this one counts
    if (count := len(query(device, "compute-apps=pid"))) > 1:
        raise InputError(
            f"{count} processes use {device}, so times would be wrong. Wait for the others to end."
        )


def prepare(options: Options, device: torch.device, names: Sequence[str], scratch: Path) -> str:
    """Runs the GPU tests and returns their summary. Meanwhile the peers fill torch's cache of
    compiled code, which would take most of the time if each waited for its turn.
    """
    flags = [f"--{name}={getattr(options, name)}" for name in ("precision", "kernels", "size")]
    compile_peers = [sys.executable, str(ROOT / "tools" / "bench.py"), f"--device={device}", *flags]
    compile_peers += [f"--compile-in={scratch}", "--only"]
    groups = [kept for group in COMPILED if (kept := [name for name in group if name in names])]
    jobs = max(joblib.cpu_count() // 2, 1)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        jobs = max(min(jobs, memory // (GIB_A_JOB << 30)), 1)

    def run(command: list[str]) -> subprocess.CompletedProcess[str]:
        threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)

    say("Running the GPU tests and compiling the peers. Nothing is timed yet.")
    with ThreadPoolExecutor(1 + jobs) as pool:
        tests = pool.submit(run, [sys.executable, "-m", "pytest", "-q", f"-n={jobs}", *TESTS])
        for group in groups:  # one that fails will compile again in its turn, and say why
            pool.submit(run, compile_peers + group)
    result = tests.result()
    if result.returncode:
        raise InputError(f"Nothing is timed, as tests failed:\n{result.stdout}{result.stderr}")
    return result.stdout.splitlines()[-1]
