"""Each fast path switched off in turn, so that one that costs time shows, and what a cap costs."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import PATHS, workload
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.ops.dispatch import kernels

CAP_GIB, CAPPED_SHARE = 12, 0.6
SHORTER = 3  # than the laps of the case itself


def run(bench: Bench, name: str) -> Iterator[Row]:
    case = name.partition("_")[2]

    def rate(bench: Bench) -> float:
        bench.reset()
        with bench.capped():
            lap = workload(case)(bench, case, SHORTER)
            return lap.items / bench.race({"ours": lap.work})["ours"]

    def row(label: str, value: float, peer: str, peer_value: float, target: float) -> Row:
        ratio = target if bench.on_gpu else None
        sizes = {"lap_divisor": SHORTER}
        return Row(label, bench.device.type, "items/s", value, peer, peer_value, ratio, sizes=sizes)

    default = rate(bench)
    if name.startswith("capped"):
        capped = copy.copy(bench)
        capped.options = replace(bench.options, memory_gb=CAP_GIB if bench.on_gpu else None)
        result = row(name, rate(capped), "the same, uncapped", default, CAPPED_SHARE)
        yield replace(result, peak_memory_gb=bench.peak_gb())
        return
    for path in PATHS[case]:
        with kernels(bench.options.kernels, without=[path]):
            yield row(f"{name}_{path}", default, f"the same without {path}", rate(bench), 1.0)
