"""The ranking metrics of a split the size of VisDial val."""

import importlib.util
import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.checks import require
from benchmarks.harness import Bench, Lap
from benchmarks.report import Row
from benchmarks.world import ROUNDS, draw_relevance
from vlfast.metrics import visdial_metrics

OPTIONS = 100
SLICE = 50  # dialogs that torchmetrics is timed on; it loops over rounds in Python


def vectorised(
    scores: Tensor, truth: Tensor, relevance: Tensor, rounds: Tensor
) -> dict[str, float]:
    """Ranks by counting higher scores. NDCG sorts, but only the dense rounds."""
    true_scores = scores.gather(2, truth[..., None])
    # As floats, which a CPU compares and sums several times faster than it does booleans.
    ranks = torch.gt(scores, true_scores, out=torch.empty_like(scores)).sum(2) + 1
    dense = scores[torch.arange(len(scores), device=scores.device), rounds - 1]
    relevant = relevance.count_nonzero(1)[:, None]
    most = int(relevant.max())
    places = torch.arange(most, device=scores.device)
    discounts = (places < relevant) / torch.log2(places + 2)
    gains = (relevance.gather(1, dense.topk(most).indices) * discounts).sum(1)
    metrics = {
        "mrr": ranks.reciprocal().mean(),
        **{f"r{k}": (ranks <= k).float().mean() for k in (1, 5, 10)},
        "mean_rank": ranks.mean(),
        "ndcg": (gains / (relevance.topk(most).values * discounts).sum(1)).mean(),
    }
    return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))


def _inputs(bench: Bench) -> list[Tensor]:
    rng, dialogs = np.random.default_rng(0), bench.size.metric_dialogs
    arrays = (
        # No ties, which the peers break differently; and torchmetrics ignores scores below 0.
        (rng.random((dialogs, ROUNDS, OPTIONS)).argsort(2) + 1).astype(np.float32) / OPTIONS,
        rng.integers(OPTIONS, size=(dialogs, ROUNDS)),
        draw_relevance(rng, dialogs, OPTIONS),
        rng.integers(ROUNDS, size=dialogs) + 1,
    )
    return [torch.from_numpy(array).to(bench.device) for array in arrays]


def workload(bench: Bench, name: str, shorter: int) -> Lap:
    inputs = _inputs(bench)
    return Lap(lambda: visdial_metrics(*inputs), bench.size.metric_dialogs)


def run(bench: Bench, name: str) -> Iterator[Row]:
    inputs, dialogs = _inputs(bench), bench.size.metric_dialogs
    got = visdial_metrics(*inputs)
    for metric, expected in vectorised(*inputs).items():
        _require_equal(metric, got[metric], expected)

    works = {"ours": lambda: visdial_metrics(*inputs), "peer": lambda: vectorised(*inputs)}
    alone = {who: bench.race({who: work})[who] for who, work in works.items()}
    in_turn = bench.race(works)
    others, note = {}, "torchmetrics is not installed."
    if importlib.util.find_spec("torchmetrics"):
        count = min(SLICE, dialogs)
        scaled = _torchmetrics_seconds(inputs[0][:count], inputs[1][:count]) * dialogs / count
        others["torchmetrics"] = scaled
        note = f"torchmetrics takes {scaled:.2g} s for MRR alone, scaled from {count} dialogs."
    for label, seconds, method in (
        (name, alone, f"Each is called back to back. {note}"),
        (f"{name}_in_turn", in_turn, "Each call follows the other's, while torch's threads spin."),
    ):
        peers = {"vectorised PyTorch": seconds["peer"], **others}
        best = min(peers, key=peers.__getitem__)
        yield Row(
            label,
            bench.device.type,
            "ms",
            1000 * seconds["ours"],
            best,
            1000 * peers[best],
            target_ratio=5.0,
            sizes={"dialogs": dialogs, "rounds": ROUNDS, "options": OPTIONS},
            note=method,
        )


def _torchmetrics_seconds(scores: Tensor, truth: Tensor) -> float:
    metric = importlib.import_module("torchmetrics.retrieval").RetrievalMRR()
    target = torch.nn.functional.one_hot(truth, OPTIONS).flatten()
    queries = torch.arange(truth.numel(), device=truth.device).repeat_interleave(OPTIONS)
    start = time.perf_counter()
    metric.update(scores.flatten(), target, queries)
    mrr = float(metric.compute())
    seconds = time.perf_counter() - start
    _require_equal("mrr", visdial_metrics(scores, truth)["mrr"], mrr)
    return seconds


def _require_equal(metric: str, got: float, expected: float) -> None:
    require(math.isclose(got, expected, rel_tol=1e-5), f"{metric} is {got}, not {expected}.")
