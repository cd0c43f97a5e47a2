"""Where a workload's time goes on a GPU."""

import io
import re
from collections import defaultdict
from contextlib import redirect_stderr

from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import workload
from benchmarks.harness import Bench

SHORTER = 5  # than the laps of the case itself
KINDS = {  # the first that matches a kernel's name
    "products with GELU": "feed_forward|[Gg]elu.*(gemm|nvjet)|(gemm|nvjet).*[Gg]elu",
    "products": "nvjet|gemm|cutlass|cublas|splitK",
    "attention": "attention",
    "LayerNorm": "add_norm|layer_norm",
    "GELU and bias gradients": "[Gg]elu|bias_kernel|sum_kernel",
    "optimiser": "adam",
    "copies": "Memcpy|Memset",
    "other": "",
}


def kernel_times(bench: Bench, name: str) -> dict[str, float]:
    """Each kernel's milliseconds in a lap, and the lap's own under "wall"."""
    bench.reset()
    lap = workload(name)(bench, name, SHORTER).work
    with redirect_stderr(io.StringIO()):
        lap()
        wall = bench.once(lap)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            bench.once(lap)
    times = defaultdict(float, wall=1000 * wall)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            times[event.name] += event.device_time / 1000
    return times


def shares(times: dict[str, float]) -> dict[str, float]:
    """Each kind of kernel's share of the wall time. Two streams can make them add up to over 1."""
    kinds = dict.fromkeys(KINDS, 0.0)
    for kernel in times.keys() - {"wall"}:
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel))
        kinds[kind] += times[kernel] / times["wall"]
    return {kind: round(share, 3) for kind, share in kinds.items() if share}
