"""Runs a command on its ranks. `--gpus N` is a shorthand for torchrun on one node."""

import ctypes
import os
import platform
import socket
import sys
from collections.abc import Callable
from typing import Any

from vlfast.console import format_metrics
from vlfast.engine.settings import Runtime

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h
LOOPBACK = "127.0.0.1"


def run_on_ranks(module: str, runtime: Runtime, work: Callable[[], dict[str, float]]) -> None:
    """Does the work of `python -m module` and prints its metrics, once."""
    tune_allocator()
    if _launched():
        _run_rank(runtime, work)
    elif runtime.gpus:
        _torchrun(module, runtime.gpus, runtime.device)
    else:
        print(format_metrics(work()))


def tune_allocator() -> None:
    """Lets passes of many sizes share memory. Call it before torch first uses the GPU."""
    if platform.libc_ver()[0] == "glibc":
        # It would hand each pass's activations back to the system, to be faulted in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        for size in 32 << 20, 128 << 20:  # older versions refuse the second
            mallopt(M_MMAP_THRESHOLD, size)
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def writes() -> bool:
    """Whether this is the first rank, or the only one. It imports no torch."""
    return not _launched() or os.environ["RANK"] == "0"


def loopback_store() -> Any:
    """A rendezvous on a free port. torch's own would serve anyone who can reach the machine.

    While it lives, a store that this process opens on its port shares it.
    """
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _run_rank(runtime: Runtime, work: Callable[[], dict[str, float]]) -> None:
    from vlfast.engine import ranks

    with ranks.joined(runtime.device, runtime.timeout_minutes):
        metrics = work()
        if ranks.first():
            print(format_metrics(metrics))


def _torchrun(module: str, count: int, device: str | None) -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    from vlfast.engine.ranks import require_gpus

    if device != "cpu":
        require_gpus(count)
    # A cluster's own choice of interface is for jobs that span nodes.
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
    store = loopback_store()
    options = (
        f"--master-addr={LOOPBACK}",
        f"--master-port={store.port}",
        f"--nproc-per-node={count}",
    )
    try:
        run(parse_args([*options, "-m", module, *sys.argv[1:]]))
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failure:  # the rank has given its own message
        status = failure.get_first_failure()[1].exitcode
        sys.exit(status if status > 0 else 128 - status)
