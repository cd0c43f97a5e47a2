"""Reading and decoding 150 KB samples in shuffled order, on one thread, from the page cache.

The shards are always the case's own, since webdataset's `decode` would unpickle a stranger's.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import webdataset

from benchmarks.checks import require
from benchmarks.harness import Bench
from benchmarks.report import Row
from benchmarks.world import REGIONS
from vlfast.data.manifest import shard_name
from vlfast.data.reader import Split
from vlfast.data.writer import write_split

ARRAYS = "features", "boxes"
BUFFER = 100  # samples that webdataset shuffles among


def run(bench: Bench, name: str) -> Iterator[Row]:
    rng, count = np.random.default_rng(0), bench.size.reader_samples
    features = rng.random((REGIONS + count, 2048), np.float32).astype(np.float16)
    with write_split(bench.scratch, name) as writer:
        for sample in range(count):
            boxes = rng.random((REGIONS + 1, 5), np.float32)
            rows = features[sample : sample + len(boxes)]
            writer.add(f"{sample:012d}", {"image_id": sample}, {"features": rows, "boxes": boxes})
        writer.finish(name, {}, bench.generated.tokenizer, None, {})
    split = Split(bench.scratch, name)
    shards = [str(split.folder / shard_name(n)) for n in range(len(split.manifest.shards))]
    order = rng.permutation(count).tolist()

    def read(sample: int) -> dict[str, Any]:
        arrays = {f"{member}.npy": split.read(sample, member) for member in ARRAYS}
        return {"json": split.read_json(sample), **arrays}

    def peer() -> Iterable[dict[str, Any]]:
        return webdataset.WebDataset(shards, shardshuffle=False).shuffle(BUFFER).decode()

    seen = []
    for expected in peer():
        seen.append(int(expected["__key__"]))
        for key, value in read(seen[-1]).items():
            require(np.array_equal(value, expected[key]), f"sample {seen[-1]}'s {key} differs.")
    require(sorted(seen) == sorted(order), f"webdataset read {len(seen)} of {count} samples.")

    seconds = bench.race(
        {"ours": lambda: deque(map(read, order), 0), "peer": lambda: deque(peer(), 0)}
    )
    yield Row(
        name,
        "cpu",
        "samples/s",
        count / seconds["ours"],
        "webdataset with decoding",
        count / seconds["peer"],
        target_ratio=8.0,
        sizes={"samples": count, "sample_bytes": split.read(0, "features").nbytes},
    )
