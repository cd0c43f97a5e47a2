"""The narrowed model, against the same weights with options at full width in every layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.cases import NARROWED
from benchmarks.checks import flat, require_close, require_scores
from benchmarks.harness import Bench, Work
from benchmarks.models.scoring import scorer
from benchmarks.models.training import lap_of, sized
from benchmarks.report import Row
from benchmarks.sizes import describe
from vlfast.engine.updates import Updates
from vlfast.methods import make_task
from vlfast.models.config import EncoderConfig
from vlfast.ops.dispatch import kernels
from vlfast.recipes import visdial_fast
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.settings import InputSettings, wide_layers

GAIN = 1.9
SHORTER = 2  # than the laps of the cases at full width, since each turn takes two


def run(bench: Bench, name: str) -> Iterator[Row]:
    like, target = NARROWED[name]
    config = replace(bench.size.model, two_stream="text" not in name)
    layers = default_layers(config)
    prepare = _scoring if like.startswith("score") else _training
    if not (prepared := prepare(bench, like, config)):
        return
    works, rounds = prepared
    seconds = bench.race(works)
    yield Row(
        name,
        bench.device.type,
        "rounds/s",
        rounds / seconds["ours"],
        "vlfast at full width",
        rounds / seconds["peer"],
        target_ratio=GAIN if bench.has_h100_targets and "dense" not in name else None,
        target_value=target if bench.has_h100_targets else None,
        sizes=describe(bench.world.fit(config)) | {"option_layers": layers, "rounds": rounds},
        note=bench.world.note,
    )


def default_layers(config: EncoderConfig) -> int:
    """The fast recipes' own, or fewer in a model so shallow that they would not narrow it."""
    depth = config.num_hidden_layers
    return wide_layers(visdial_fast().option_layers, depth) or depth - 1


def narrowed_reader(bench: Bench, config: EncoderConfig) -> RoundReader:
    reader = bench.world.reader(config, shared=True)
    reader.inputs = replace(reader.inputs, option_layers=default_layers(config))
    return reader


def _scoring(bench: Bench, like: str, config: EncoderConfig) -> tuple[dict[str, Work], int]:
    size, world = bench.size, bench.world
    model, reader = world.model(config).to(bench.device), narrowed_reader(bench, config)
    checked = world.rounds(10)[: size.checked_rounds]
    with kernels("stock"):
        exact = scorer(bench, model, reader)(checked)
        ours = scorer(bench, model.compute_in(bench.dtype), reader)
        rounded = ours(checked)
    require_scores(ours(checked), exact, rounded)

    items = world.rounds(max(size.rounds[like] // SHORTER, 1))
    peer = scorer(bench, model, world.reader(config, shared=True))
    return {"ours": lambda: ours(items), "peer": lambda: peer(items)}, len(items)


def _training(bench: Bench, like: str, config: EncoderConfig) -> tuple[dict[str, Work], int] | None:
    """One model takes both kinds of batch, since loading a second would take most of the time."""
    if not (recipe := sized(bench, like, config)):
        return None
    task: Any = make_task(replace(recipe, option_layers=default_layers(config)))
    updates, narrow = Updates(task, recipe), task.inputs
    wide = replace(narrow, option_layers=None)

    @torch.no_grad()
    def losses() -> torch.Tensor:
        (batch,) = updates.batches(0, 1)
        task.model.eval()
        return flat(loss for part in batch.passes for loss in task.losses(part.batch).values())

    with kernels("stock"):
        plain = losses()
    require_close("losses", losses(), plain, tolerance=2**-6)

    lap = lap_of(updates, max(bench.size.steps[like].count // SHORTER, 1))

    def work(inputs: InputSettings) -> None:
        task.inputs = inputs
        lap.work()

    return {"ours": lambda: work(narrow), "peer": lambda: work(wide)}, lap.items
