"""Building batches of the published sizes, against what an H100 at its target rate would use.

The first row is CPU time, which shows what four cores could do. The second is what four threads
do on this machine's cores, with the GIL between them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from benchmarks.cases import H100_TARGETS
from benchmarks.checks import require
from benchmarks.harness import Bench
from benchmarks.models.training import recipe_for, unit_of
from benchmarks.report import Row
from benchmarks.sizes import MINIMAL
from vlfast.arrays import Indices
from vlfast.engine.loader import prefetch
from vlfast.engine.updates import Updates
from vlfast.models.packing import Chunk
from vlfast.models.splitting import MOST_ROWS
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.scoring import ScoringBatch
from vlfast.visdial.task import VisDialTask

THREADS, BUSY = 4, 0.95
SCORED_ROUNDS = {"score_joint": 3, "score_shared": 45}  # about what fills a GPU's first pass
NOTE = "The peer's figure is calculated from the H100 target, not measured."


@dataclass(frozen=True)
class Builder:
    reader: RoundReader
    items: Callable[[int], Indices]  # of batch number i
    build: Callable[[int], Chunk]  # builds all of it, and returns its first chunk
    training: bool
    unit: tuple[str, int] = "rounds/s", 1


def run(bench: Bench, name: str) -> Iterator[Row]:
    workload = name.removeprefix("batches_")
    builder = (_scoring if workload in SCORED_ROUNDS else _training)(bench, workload)
    if builder is None:
        return
    numbers = range(bench.size.batches)

    def threaded() -> Iterator[Chunk]:
        return prefetch(builder.build, numbers, torch.device("cpu"), THREADS)

    checked = [_check(builder, i, chunk) for i, chunk in enumerate(threaded())]
    require(any(checked), "no batch starts with a round short enough to compare.")

    alone = {"alone": lambda: deque(map(builder.build, numbers), 0)}
    cpu_seconds = bench.race(alone, time.process_time)["alone"] / len(numbers)
    seconds = bench.race({"threads": lambda: deque(threaded(), 0)})["threads"] / len(numbers)

    (unit, per_round), rate = builder.unit, H100_TARGETS[workload]
    rounds = len(builder.items(0))
    row = Row(
        name,
        "cpu",
        "CPU-ms",
        1000 * cpu_seconds,
        f"an H100 step on each of {THREADS} cores",
        1000 * THREADS * rounds * per_round / rate,
        target_ratio=BUSY,
        peer_measured=False,
        sizes={"batches": len(numbers), "rounds": rounds, "options": builder.reader.options},
        note=f"{NOTE} {bench.world.note}".strip(),
    )
    yield row
    yield replace(
        row,
        name=f"{name}_threads",
        unit=unit,
        value=rounds * per_round / seconds,
        peer="an H100's target rate",
        peer_value=rate,
        sizes=row.sizes | {"threads": THREADS},
    )


def _scoring(bench: Bench, workload: str) -> Builder:
    shared, count = workload == "score_shared", SCORED_ROUNDS[workload]
    reader = bench.world.reader(MINIMAL, shared)

    def items(number: int) -> Indices:
        return (number * count + np.arange(count)) % len(reader.table["sample"])

    def build(number: int) -> Chunk:
        return ScoringBatch.of(reader.read(items(number)), reader.inputs, MOST_ROWS["cuda"]).chunks[
            0
        ]

    return Builder(reader, items, build, training=False)


def _training(bench: Bench, workload: str) -> Builder | None:
    recipe = recipe_for(bench, workload, MINIMAL)  # a batch does not depend on the layers
    if recipe is None:
        return None
    recipe = replace(recipe, max_rows=MOST_ROWS["cuda"])
    task = VisDialTask(recipe)
    updates = Updates(task, recipe)
    return Builder(
        task.reader,
        lambda number: task.items[updates.order.batch(number)[1]],
        lambda number: updates.batch(number + 1).passes[0].batch.chunk,
        training=True,
        unit=unit_of(recipe),
    )


def _check(builder: Builder, number: int, chunk: Chunk) -> bool:
    """Compares the first sequence with the shard's tokens, unless its history had to be cut."""
    reader = builder.reader
    item = {name: int(column[builder.items(number)[0]]) for name, column in reader.table.items()}
    if item["context_length"] + item["longest_option"] >= reader.inputs.context_length:
        return False
    tokens, offsets = (reader.split.read(item["sample"], name) for name in ("tokens", "offsets"))
    option = item["first_option"] + (item["gt_index"] if builder.training else 0)
    expected = [reader.tokenizer.cls]
    for i in [*range(2 * item["round"] + 2), option]:
        expected += [*tokens[offsets[i] : offsets[i + 1]].tolist(), reader.tokenizer.sep]

    text, words = chunk.inputs.text, chunk.masked_words
    unmasked = text.tokens.long()
    unmasked[text.layout.kept[text.layout.masked[:words]]] = chunk.word_labels[:words]
    same = unmasked[: len(expected)].tolist() == expected
    require(same, f"batch {number} does not start with the tokens of image {item['image_id']}.")
    return True
