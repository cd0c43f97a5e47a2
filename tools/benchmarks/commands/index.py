"""The time and memory that opening a large split and drawing its batches take."""

import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.checks import require
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.data.checksums import Checksums
from vlfast.data.files.documents import file_sha256
from vlfast.data.index import CHECKSUMS
from vlfast.data.manifest import FORMAT_VERSION, INDEX, MANIFEST, Manifest, Shard, shard_name
from vlfast.data.order import Order
from vlfast.data.reader import Split

SHARD_SAMPLES = 1500  # about as many images with features as fill a shard
MEMBERS = "json", "tokens", "offsets", "features", "boxes", "classes"
COLUMNS = 10  # of the item table, which has one item a sample
BATCH, STEPS = 256, 200
SAMPLES, TINY_SAMPLES = 3_000_000, 60_000
WINDOWS = {"window": 16, "whole": None}  # the shards that are shuffled together


def write(folder: Path, samples: int) -> None:
    """An index of real size, over shards of one byte."""
    folder.mkdir(parents=True)
    spans = np.tile(np.array([0, 1]), (samples, 1))
    numbers = np.arange(samples, dtype=np.int32)
    index = {f"spans/{member}": spans for member in MEMBERS}
    index |= {f"items/captions/{name}": numbers for name in ("sample", *range(1, COLUMNS))}
    counts = np.bincount(numbers // SHARD_SAMPLES).tolist()
    checksums = Checksums()
    checksums.update(b"0")
    index[CHECKSUMS] = checksums.pages.repeat(len(counts))
    safetensors.numpy.save_file(index, folder / INDEX)
    for number in range(len(counts)):
        (folder / shard_name(number)).write_text("0")
    shards = tuple(Shard(count, 1, "") for count in counts)
    items, checksum = {"captions": samples}, file_sha256(folder / INDEX)
    manifest = Manifest(FORMAT_VERSION, "", samples, items, "", "", None, {}, {}, checksum, shards)
    (folder / MANIFEST).write_bytes(manifest.to_json())


def measure(data: Path, window: int | None) -> tuple[float, float, int, int]:
    """Seconds to open and then to draw the first batch, and the bytes held and at the peak."""
    tracemalloc.start()  # which sees NumPy's arrays, and not mapped files
    try:
        start = time.perf_counter()
        split = Split(data, "train")
        opened = time.perf_counter()
        samples = split.items["captions"]["sample"]
        order = Order(split.sample_shards[samples], BATCH, 0, window)
        _, first = order.batch(0)
        ordered = time.perf_counter()
        for step in range(order.steps_per_epoch - STEPS // 2, order.steps_per_epoch + STEPS // 2):
            for sample in samples[order.batch(step)[1]]:
                split.read(sample, "json")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    require(len(set(first)) == BATCH, "the first batch repeats an item.")
    return opened - start, ordered - opened, held, peak


def run(bench: Bench, name: str) -> Iterator[Row]:
    samples = TINY_SAMPLES if bench.size.name == "tiny" else SAMPLES
    data = bench.scratch / name
    write(data / "train", samples)
    index = data / "train" / INDEX
    floor = bench.once(lambda: file_sha256(index))
    for label, window in WINDOWS.items():
        opening, drawing, held, peak = measure(data, window)
        yield Row(
            f"{name}_{label}",
            "cpu",
            "s",
            opening + drawing,
            "SHA-256 of the index",
            floor,
            peak_memory_gb=peak / 2**30,
            sizes={"samples": samples, "index_bytes": index.stat().st_size, "held_bytes": held},
            note=f"Opening {samples:,} samples took {opening:.2f} s, and the first batch the rest. "
            f"After {STEPS} batches across an epoch's end, {held / 1e6:.0f} MB were held.",
        )
