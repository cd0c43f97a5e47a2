"""Converting a feature TSV to the arrays that a shard stores. Neither side writes them."""

import base64
import csv
import os
import tracemalloc
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.checks import require
from benchmarks.harness import Bench, Work
from benchmarks.report import Row
from vlfast.data.features.stored import ImageFeatures, Members

CORES = 2
LINES_HELD = 12  # the memory allowed a core, in lines of the file, however many it has


def loop(path: Path) -> Iterator[Members]:
    csv.field_size_limit(2**30)
    with path.open(newline="") as file:
        for _, width, height, count, *encoded in csv.reader(file, delimiter="\t"):
            boxes, features, classes = (
                np.frombuffer(base64.b64decode(text), "<f4").reshape(int(count), -1)
                for text in encoded
            )
            corners = np.vstack([[0, 0, 1, 1], boxes / ([int(width), int(height)] * 2)])
            areas = (corners[:, 2:] - corners[:, :2]).prod(1)
            whole = np.eye(1, classes.shape[1], dtype=np.float32)
            yield {
                "boxes": np.column_stack([corners, areas]).astype(np.float32),
                "features": np.vstack([features.mean(0), features]).astype(np.float16),
                "classes": np.vstack([whole, classes]).astype(np.float16),
            }


@contextmanager
def few_cores(most: int = CORES) -> Iterator[int]:
    """Confines this thread, and the threads and processes that it starts."""
    if not hasattr(os, "sched_setaffinity"):  # only Linux can
        yield os.cpu_count() or 1
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:most])
    try:
        yield min(len(cores), most)
    finally:
        os.sched_setaffinity(0, cores)


def peak_bytes(work: Work) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run(bench: Bench, name: str) -> Iterator[Row]:
    path, ids = bench.generated.tsv, range(bench.size.dialogs)
    for image, got, expected in zip(
        ids, ImageFeatures([path], ids, "generated"), loop(path), strict=True
    ):
        for member, values in expected.items():
            same = np.allclose(got[member], values, rtol=1e-5, atol=0)
            require(same, f"image {image}'s {member} differ.")

    works = {
        "ours": lambda: deque(ImageFeatures([path], ids, "generated"), 0),
        "peer": lambda: deque(loop(path), 0),
    }
    size = path.stat().st_size
    with few_cores() as cores:
        peaks = {who: peak_bytes(work) for who, work in works.items()}
        allowed = cores * LINES_HELD * size // len(ids) + 2**20
        require(peaks["ours"] <= allowed, f"it holds {peaks['ours']:,} bytes, not {allowed:,}.")
        seconds = bench.race(works)
    yield Row(
        name,
        "cpu",
        "images/s",
        len(ids) / seconds["ours"],
        "csv and base64 in one process",
        len(ids) / seconds["peer"],
        target_ratio=2.0,
        peak_memory_gb=peaks["ours"] / 2**30,
        peer_peak_memory_gb=peaks["peer"] / 2**30,
        sizes={"images": len(ids), "file_bytes": size, "cores": cores},
        note=f"On {cores} cores. Memory is what Python and NumPy allocate in the first process.",
    )
