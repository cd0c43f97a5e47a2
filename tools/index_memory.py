"""Measures the memory that opening a large split and drawing its batches takes."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import safetensors.numpy
import tyro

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


def write(folder: Path, samples: int) -> None:
    """An index of real size, over shards of one byte."""
    folder.mkdir()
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


def measure(data: str, window: int | None) -> str:
    tracemalloc.start()  # which sees NumPy's arrays, and not mapped files
    start = time.perf_counter()
    split = Split(data, "train")
    opened = time.perf_counter()
    samples = split.items["captions"]["sample"]
    order = Order(split.sample_shards[samples], BATCH, 0, window)
    order.batch(0)
    ordered = time.perf_counter()
    for step in range(order.steps_per_epoch - STEPS // 2, order.steps_per_epoch + STEPS // 2):
        for sample in samples[order.batch(step)[1]]:
            split.read(sample, "json")
    held, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    return (
        f"window {window}: opened in {opened - start:.2f} s, first batch {ordered - opened:.2f} s "
        f"later, {held:.0f} MB held, {peak:.0f} MB at the peak"
    )


def main(samples: int = 3_000_000) -> None:
    with tempfile.TemporaryDirectory() as data:
        write(Path(data, "train"), samples)
        print(f"index: {Path(data, 'train', INDEX).stat().st_size / 1e6:.0f} MB")
        for window in 16, None:
            print(measure(data, window))


if __name__ == "__main__":
    tyro.cli(main)
