"""`Ranker.rank` on one question at a time, in `shared`, from text to sorted options."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.checks import require_close
from benchmarks.harness import Bench, Lap
from benchmarks.models.scoring import scorer
from benchmarks.report import Row
from benchmarks.sizes import describe
from benchmarks.world import ROUNDS, World
from vlfast.visdial import Ranker

BUDGET_MS = 3


def _prepare(bench: Bench) -> tuple[Ranker, list[tuple[Any, ...]]]:
    world = bench.generated.world
    checkpoint = world.checkpoint(bench.size.model, shared=True)
    ranker = Ranker.from_checkpoint(checkpoint, None, bench.device, bench.options.precision)
    count = min(bench.size.rounds["score_shared"], 5 * ROUNDS)
    return ranker, [question_at(world, bench.generated.annotations[0], at) for at in range(count)]


def workload(bench: Bench, name: str, shorter: int) -> Lap:
    ranker, questions = _prepare(bench)
    questions = questions[::shorter]
    return Lap(lambda: [ranker.rank(*question) for question in questions], len(questions))


def run(bench: Bench, name: str) -> Iterator[Row]:
    world, config = bench.generated.world, bench.size.model
    ranker, questions = _prepare(bench)
    count = len(questions)
    reader = world.reader(config, shared=True)
    expected = scorer(bench, ranker.model, reader)(np.arange(1))[0].cpu()
    ranked = dict(ranker.rank(*questions[0]))
    got = torch.tensor([ranked[option] for option in questions[0][3]])
    tolerance = 1e-3 if bench.dtype == torch.float32 else 2**-7
    require_close("scores", got, expected, tolerance=tolerance)

    first = bench.once(lambda: [ranker.rank(*question) for question in questions]) / count
    coming = itertools.cycle(questions)  # each with other lengths than the last
    seconds = bench.race({"ours": lambda: ranker.rank(*next(coming))})["ours"]
    yield bench.budget_row(
        name,
        "ms",
        1000 * seconds,
        BUDGET_MS,
        sizes=describe(ranker.model.config) | {"options": reader.options},
        note=f"The first {count} questions took {1000 * first:.3g} ms each, with any captures.",
    )


def question_at(world: World, annotations: Any, item: int) -> tuple[Any, ...]:
    """The arguments of `rank` for a round."""
    data, (sample, number) = annotations["data"], divmod(item, ROUNDS)
    dialog = data["dialogs"][sample]
    turns = dialog["dialog"][: number + 1]
    *history, (question, _) = [
        (data["questions"][turn["question"]], data["answers"][turn["answer"]]) for turn in turns
    ]
    options = [data["answers"][index] for index in turns[-1]["answer_options"]]
    regions = world.split.read(sample, "features"), world.split.read(sample, "boxes")
    return dialog["caption"], history, question, options, regions
