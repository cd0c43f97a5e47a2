"""`predict` and `Ranker.rank_many`, which start from text, against scoring the rows' shards."""

import itertools
import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.checks import require, require_close
from benchmarks.commands.costs import measure
from benchmarks.harness import Bench
from benchmarks.models.ranker import question_at
from benchmarks.models.scoring import scorer
from benchmarks.report import Row
from benchmarks.sizes import MINIMAL, describe
from benchmarks.world import ROUNDS
from vlfast.data.files.predictions import PredictionFile
from vlfast.visdial import Ranker
from vlfast.visdial.prediction import predict

SHARE_OF_EVALUATE = 0.8
MOST_ROUNDS = 1500  # in one lap
MEMORY_ROWS = {"tiny": 10, "small": 1000, "full": 10_000}  # and ten times as many
MEMORY_OPTIONS = 10
MEMORY_RATIO = 0.9  # the least that the smaller peak may be of the larger


def run(bench: Bench, name: str) -> Iterator[Row]:
    return _memory(bench, name) if name == "predict_memory" else _rates(bench)


def flat_rows(bench: Bench, count: int) -> list[dict[str, Any]]:
    """The generated dialogs' first rounds, each with its regions as `image`."""
    names, generated = ("caption", "history", "question", "options", "image"), bench.generated
    rounds = (question_at(generated.world, generated.annotations[0], at) for at in range(count))
    return [dict(zip(names, one, strict=True)) for one in rounds]


def _rates(bench: Bench) -> Iterator[Row]:
    """The model is loaded already, and the peer writes no files."""
    world, config = bench.generated.world, bench.size.model
    count = min(bench.size.rounds["score_shared"] * (1 if bench.on_gpu else 5), MOST_ROUNDS)
    checkpoint = world.checkpoint(config, shared=True)
    ranker = Ranker.from_checkpoint(checkpoint, None, bench.device, bench.options.precision)
    rows, items = flat_rows(bench, count), np.arange(count)
    named = (row | {"id": at, "image": at // ROUNDS} for at, row in enumerate(rows))
    path, features = _write(bench.scratch / "rows.jsonl", named), bench.scratch / "predicted.tsv"
    with bench.generated.tsv.open("rb") as every:
        features.write_bytes(b"".join(itertools.islice(every, -(-count // ROUNDS))))
    out, score = (
        bench.scratch / "answers.jsonl",
        scorer(bench, ranker.model, world.reader(config, True)),
    )

    def to_file() -> None:
        PredictionFile(out).write(predict(ranker, path, (), [features], "generated", ()))

    to_file()
    written = (json.loads(line)["ranking"] for line in out.read_text().splitlines())
    checked = min(count, 2 * ROUNDS)
    expected = score(items[:checked]).cpu()
    for what, rankings in (
        ("predict", ([tuple(entry.values()) for entry in one] for one in written)),
        ("rank_many", ranker.rank_many(rows[:checked])),
    ):
        tolerance = 1e-3 if bench.dtype == torch.float32 else 2**-7
        require_close(what, in_order(rows[:checked], rankings), expected, tolerance=tolerance)

    works = {"predict": to_file, "rank_many": lambda: deque(ranker.rank_many(rows), 0)}
    seconds = bench.race({**works, "peer": lambda: score(items)})
    for what, name in ("predict", "predict"), ("rank_many", "predict_rank_many"):
        yield Row(
            name,
            bench.device.type,
            "rounds/s",
            count / seconds[what],
            "evaluate's scoring of shards",
            count / seconds["peer"],
            target_ratio=SHARE_OF_EVALUATE,
            sizes=describe(ranker.model.config) | {"rounds": count},
        )


def in_order(rows: list[dict[str, Any]], rankings: Any) -> torch.Tensor:
    """[rows, options], as each row lists them."""
    pairs = zip(rows, map(dict, rankings), strict=False)
    return torch.tensor([[scores[option] for option in row["options"]] for row, scores in pairs])


def _memory(bench: Bench, name: str) -> Iterator[Row]:
    """The command's peak on the host, with a model so small that growth would show."""
    world, fewer = bench.generated.world, MEMORY_ROWS[bench.size.name]
    checkpoint, peaks = world.checkpoint(MINIMAL, shared=True), []
    for count in fewer, 10 * fewer:
        rows = (
            {
                "image": at // ROUNDS % bench.size.dialogs,
                "question": f"{at}",
                "options": [f"{at} {option}" for option in range(MEMORY_OPTIONS)],  # none repeats
            }
            for at in range(count)
        )
        path, out = _write(bench.scratch / "many.jsonl", rows), bench.scratch / f"{count}.jsonl"
        flags = {"checkpoint": checkpoint, "rows": path, "out": out, "device": "cpu"}
        flags |= {"features": bench.generated.tsv, "feature-source": "generated"}
        cost = measure(["-m", "vlfast.predict", *(f"--{k}={v}" for k, v in flags.items())])
        require(out.read_bytes().count(b"\n") == count, f"{out} lacks some of {count} rows.")
        peaks.append(cost.peak_gb)
    yield Row(
        name,
        "cpu",
        "GiB",
        peaks[1],
        "a tenth of the rows",
        peaks[0],
        target_ratio=MEMORY_RATIO,
        peer_measured=False,
        sizes={"rows": 10 * fewer, "options": MEMORY_OPTIONS},
    )


def _write(path: Path, rows: Iterator[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
