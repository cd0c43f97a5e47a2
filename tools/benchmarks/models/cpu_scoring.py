"""Language-only scoring on a CPU, in both modes and in int8, against the fastest runtime."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.checks import require_close, require_scores
from benchmarks.harness import Bench, Work
from benchmarks.models import runtimes
from benchmarks.models.flops import forward_flops
from benchmarks.models.narrowed import default_layers, narrowed_reader
from benchmarks.models.padding import pad
from benchmarks.models.scoring import scorer, whole
from benchmarks.models.text import bert_scorer, transformers_bert
from benchmarks.report import Row
from benchmarks.sizes import describe, text_model
from vlfast.arrays import Indices
from vlfast.models.model import Model
from vlfast.ops.dispatch import kernels
from vlfast.visdial.rounds import RoundReader

# By the row's suffix: whether attention is shared, the quantised format, and the target.
VARIANTS = {
    "": (False, None, 1.3),
    "_int8": (False, torch.int8, 2.0),
    "_shared": (True, None, 15.0),
    "_shared_int8": (True, torch.int8, 25.0),
}
NARROWED_TARGET = 35.0  # for BERT-base, against transformers
QUANTILES = {"short": 0.1, "long": 0.9}  # of the contexts' lengths; other cases take the median
PEER_BATCH = 25  # sequences
CHECKED_OPTIONS = 100


def run(bench: Bench, name: str) -> Iterator[Row]:
    world, (_, _, kind, *length) = bench.world, name.split("_")
    config = text_model(bench.size, kind)
    readers = {shared: world.reader(config, shared) for shared in (False, True)}
    items = world.rounds_at([QUANTILES[length[0]] if length else 0.5])
    # The cheapest rounds, which also warm everyone up.
    checked = world.rounds_at(np.linspace(0, 0.2, max(CHECKED_OPTIONS // readers[True].options, 1)))

    model = world.model(config)
    bert = transformers_bert(model)
    sample = _batches(readers[False], checked[:1])
    peers = [runtimes.in_transformers(bert, bench.dtype)]
    peers += runtimes.installed(bert, sample[0], bench.scratch / f"bert{config.hidden_size}")
    exact = _pooled(runtimes.in_transformers(bert, torch.float32), sample[-1:])
    for peer in peers:
        tolerance = runtimes.TOLERANCES[peer.precision]
        require_close(str(peer), _pooled(peer, sample[-1:]), exact, tolerance=tolerance)

    batches = _batches(readers[False], items)
    works: dict[str, Work] = {
        str(peer): functools.partial(_pooled, peer, batches) for peer in peers
    }
    references = {mode: bert_scorer(bert, model, readers[mode], checked)() for mode in readers}
    for suffix, (shared, format, _) in VARIANTS.items():
        ours = scorer(bench, world.model(config).compute_in(bench.dtype, format), readers[shared])
        _check(ours, checked, references[shared], format or bench.dtype)
        works[suffix] = functools.partial(ours, items)
    narrow = narrowed_reader(bench, config)
    with kernels("stock"):
        exact = scorer(bench, model, narrow)(checked)
    ours = scorer(bench, world.model(config).compute_in(bench.dtype), narrow)
    _check(ours, checked, exact, bench.dtype)
    works["narrowed"] = functools.partial(ours, items)
    seconds = bench.race(works)

    note = f"{name}: " + "; ".join(f"{peer} took {seconds[str(peer)]:.3g} s" for peer in peers)
    for suffix, (shared, format, target) in VARIANTS.items():
        rivals = (str(peer) for peer in peers if format or peer.precision != "int8")
        fastest = min(rivals, key=seconds.__getitem__)
        yield Row(
            name + suffix,
            "cpu",
            "rounds/s",
            1 / seconds[suffix],
            fastest,
            1 / seconds[fastest],
            target_ratio=target,
            useful_tflops=_flops(model, readers[shared], items) / seconds[suffix] / 1e12,
            sizes=describe(config) | {"peer_rows": sum(batch[0].numel() for batch in batches)},
            note=note,
        )
    yield Row(
        f"{name}_narrowed",
        "cpu",
        "rounds/s",
        1 / seconds["narrowed"],
        str(peers[0]),
        1 / seconds[str(peers[0])],
        target_ratio=NARROWED_TARGET if kind == "bert" else None,
        sizes=describe(config) | {"option_layers": default_layers(config)},
        note=note,
    )


def _check(
    ours: Callable[[Indices], Tensor], items: Indices, exact: Tensor, format: torch.dtype
) -> None:
    """The plain definitions show what error a format earns.

    Rounding the weights shifts all of a round's scores by one chance amount, which moves no rank.
    """

    def centred() -> Tensor:
        scores = ours(items)
        return scores + (exact - scores).mean(1, keepdim=True)

    with kernels("stock"):
        rounded = None if format == torch.float32 else centred()
    require_scores(centred(), exact, rounded)


def _batches(reader: RoundReader, items: Indices) -> list[runtimes.Batch]:
    """Joint sequences, sorted by length, the longest first."""
    inputs = whole(reader, items).chunks[0].inputs
    runs = inputs.text.layout.plan.runs
    order = torch.from_numpy(np.argsort(runs[:, 0] - runs[:, 1], kind="stable"))
    padded = (pad(inputs, chosen) for chosen in order.split(PEER_BATCH))
    return [(part.tokens, part.segments, part.keys.common.long()) for part in padded]


def _pooled(peer: runtimes.Runtime, batches: list[runtimes.Batch]) -> Tensor:
    return torch.cat([peer.pool(batch) for batch in batches])


def _flops(model: Model, reader: RoundReader, items: Indices) -> int:
    return forward_flops(model.config, whole(reader, items).chunks[0].inputs)
