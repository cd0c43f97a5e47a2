"""Two-stream scoring, against padded batches sorted by length."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.cases import H100_TARGETS
from benchmarks.checks import require_scores
from benchmarks.harness import Bench, Lap
from benchmarks.models import stock
from benchmarks.models.flops import forward_flops
from benchmarks.models.padding import UNSPLIT, sorted_batches
from benchmarks.report import Row
from benchmarks.sizes import describe
from vlfast.arrays import Indices
from vlfast.engine.loader import to_device
from vlfast.engine.settings import Runtime
from vlfast.models.losses import ranking_score
from vlfast.models.model import Model
from vlfast.models.splitting import row_budget
from vlfast.ops import fp8
from vlfast.ops.dispatch import kernels
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.scoring import ScoringBatch, score_rounds

FP8_TARGETS = {"score_joint": 260, "score_shared": 3800}


def run(bench: Bench, name: str) -> Iterator[Row]:
    size, world = bench.size, bench.world
    reader = world.reader(size.model, shared=name.endswith("shared"))
    items = world.rounds(size.rounds[name])
    checked = world.rounds(10)[: size.checked_rounds]

    with bench.capped():
        model = world.model(size.model).compute_in(bench.dtype).to(bench.device)
        ours = scorer(bench, model, reader)
        scores = ours(checked)
        if bench.on_gpu:  # the peak, before the peer adds to it
            ours(items)
        peak = bench.peak_gb()

    max_rows = row_budget(model, bench.dtype, training=False)
    peer = stock.Stock(model, bench.dtype, functools.partial(bench.compiled, dynamic=True))
    sample = whole(reader, checked)
    exact = _stock_scorer(stock.Stock(model, torch.float32), sample, max_rows)()
    rounded = None if bench.dtype == torch.float32 else _stock_scorer(peer, sample, max_rows)()
    require_scores(scores, exact, rounded)

    batch = whole(reader, items)
    works = {"ours": lambda: ours(items), "peer": _stock_scorer(peer, batch, max_rows)}
    if bench.on_gpu and rounded is not None and torch.cuda.get_device_capability() >= (8, 9):
        small = world.model(size.model).compute_in(bench.dtype, fp8.FORMAT).to(bench.device)
        in_fp8 = scorer(bench, small, reader)
        with kernels("stock"):  # the definition, which simulates the format
            simulated = in_fp8(checked)
        require_scores(in_fp8(checked), exact, simulated)
        works["fp8"] = lambda: in_fp8(items)
    seconds = bench.race(works)
    row = Row(
        name,
        bench.device.type,
        "rounds/s",
        len(items) / seconds["ours"],
        f"{stock.NAME}, sorted by length",
        len(items) / seconds["peer"],
        target_value=H100_TARGETS[name] if bench.has_h100_targets else None,
        peak_memory_gb=peak,
        useful_tflops=forward_flops(model.config, batch.chunks[0].inputs) / seconds["ours"] / 1e12,
        sizes=describe(model.config) | {"rounds": len(items), "options": reader.options},
        note=f"{stock.NOTE} {world.note}".strip(),
    )
    yield row
    if "fp8" in seconds:
        yield replace(
            row,
            name=f"{name}_fp8",
            value=len(items) / seconds["fp8"],
            target_value=FP8_TARGETS[name] if bench.has_h100_targets else None,
            peak_memory_gb=None,
            useful_tflops=None,
        )


def workload(bench: Bench, name: str, shorter: int) -> Lap:
    size, world = bench.size, bench.world
    model = world.model(size.model).compute_in(bench.dtype).to(bench.device)
    score = scorer(bench, model, world.reader(size.model, shared=name.endswith("shared")))
    items = world.rounds(max(size.rounds[name] // shorter, 1))
    return Lap(lambda: score(items), len(items))


def scorer(bench: Bench, model: Model, reader: RoundReader) -> Callable[[Indices], Tensor]:
    """Scores as `vlfast.evaluate` does."""
    max_rows = row_budget(model, bench.dtype, training=False)
    return lambda items: score_rounds(model, reader, items, max_rows, Runtime.workers)


def whole(reader: RoundReader, items: Indices) -> ScoringBatch:
    """The rounds in one chunk."""
    return ScoringBatch.of(reader.read(items), reader.inputs, UNSPLIT)


def _stock_scorer(peer: stock.Stock, batch: ScoringBatch, max_rows: int) -> Callable[[], Tensor]:
    device = peer.model.device
    parts = to_device(sorted_batches(batch.chunks[0].inputs, max_rows), device)
    places = torch.cat([part.options for part in parts]).argsort()[batch.slots.to(device)]

    @torch.no_grad()
    def score() -> Tensor:
        return ranking_score(torch.cat([peer(part).match for part in parts]))[places]

    return score
