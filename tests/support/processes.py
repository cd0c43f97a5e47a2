"""Real processes in the environment that torchrun gives its workers, all on loopback."""

import importlib
import multiprocessing
import os
import sys
import time
from contextlib import contextmanager

import torch

from vlfast.console import run_command
from vlfast.engine import ranks
from vlfast.engine.launch import loopback_store

PATIENCE = 120  # seconds before a process counts as hung

# Forks from a server that has imported torch once, and has started none of its threads.
CONTEXT = multiprocessing.get_context("forkserver")
MODULES = "engine.loop", "visdial.task", "vcr.task", "vcr.bert.task", "train", "evaluate"
CONTEXT.set_forkserver_preload(
    ["pytest", "rich.progress", "torch._dynamo", *(f"vlfast.{name}" for name in MODULES)]
)


@contextmanager
def started(count, folder, work, *arguments):
    """Ranks that call `work`, or with a count of None one plain process."""
    store = loopback_store()
    processes = []
    for rank in range(count or 1):
        names = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        if count:
            names |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count}
            names |= {"LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": "test"}
            names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
            names |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
        output = folder / f"rank{rank}.txt"
        processes.append(CONTEXT.Process(target=_main, args=(names, output, work, arguments)))
        processes[-1].start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def ended(processes, folder):
    """Their exit statuses, with None for one that hangs, and their outputs."""
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    outputs = [(folder / f"rank{rank}.txt").read_text() for rank in range(len(processes))]
    return [process.exitcode for process in processes], outputs


def run(count, folder, work, *arguments):
    with started(count, folder, work, *arguments) as processes:
        return ended(processes, folder)


def succeed(count, folder, work, *arguments):
    statuses, outputs = run(count, folder, work, *arguments)
    assert statuses == [0] * (count or 1), "\n".join(outputs)
    return outputs


def results(count, folder, work, *arguments, device="cpu"):
    """What `work` returns on each of the joined ranks."""
    succeed(count, folder, _keep_result, device, folder, work, arguments)
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(count)]


def command(name, flags, prepare=None):
    """`python -m vlfast.NAME`, in this process."""
    if prepare:
        prepare()
    sys.argv = [name, *map(str, flags)]
    run_command(importlib.import_module(f"vlfast.{name}").main)


def _keep_result(device, folder, work, arguments):
    with ranks.joined(device):
        torch.save(work(*arguments), folder / f"rank{ranks.rank()}.pt")


def _main(names, output, work, arguments):
    os.environ.update({name: str(value) for name, value in names.items()})
    torch.set_num_threads(1)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    work(*arguments)
