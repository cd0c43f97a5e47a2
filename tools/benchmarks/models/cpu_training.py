"""Training on a CPU, against stock PyTorch, compiled or not, and against a bare matrix product.

The case cpu_cores gives what a second core adds, to training and to scoring.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace

import joblib
import torch

from benchmarks.harness import Bench, Lap, Work
from benchmarks.models import stock, training
from benchmarks.models.scoring import scorer
from benchmarks.report import Row
from benchmarks.sizes import describe, text_model
from vlfast import recipes
from vlfast.console import say
from vlfast.ops import products
from vlfast.visdial.settings import VisDialRecipe

# By case: the recipe, with an update of at most one pass, and the language-only model, if any.
CASES = {
    "cpu_train_minilm": (replace(recipes.visdial_text_fast(), batch_size=5), "minilm"),
    "cpu_train_minilm_joint": (replace(recipes.visdial_text(), batch_size=16), "minilm"),
    "cpu_train_minilm_dense": (
        replace(recipes.visdial_dense(), attention="shared", batch_size=3),
        "minilm",
    ),
    "cpu_train_bert": (replace(recipes.visdial_text_fast(), batch_size=2), "bert"),
    "cpu_train_two_stream": (replace(recipes.visdial_fast(), batch_size=6), None),
}
PRODUCT = 2048, 768, 3072  # rows, inputs and outputs
PEER_TARGET, SHARE_TARGET, CORES_TARGET = 2.0, 0.6, 1.7


def run(bench: Bench, name: str) -> Iterator[Row]:
    if name == "cpu_cores":
        yield from _cores(bench)
        return
    recipe = _recipe(bench, name)
    if recipe is None:
        return
    training.check(bench, replace(recipe, dropout=0.0, batch_size=1), training.StockTrainer)
    compiling = copy.copy(bench)
    compiling.compiles = bench.size.name != "tiny"
    peer = training.StockTrainer(compiling, recipe)
    passes, compiled = peer.batch(0), f"{stock.NAME}, compiled"
    works: dict[str, Work] = {"ours": training.updating(recipe, 1).work}
    if compiling.compiles:
        works[compiled] = functools.partial(peer.step, passes)
    for work in works.values():  # compiles, and touches the optimisers' memory
        work()
    works[stock.NAME] = functools.partial(peer.step, passes, stock.Stock(peer.model, bench.dtype))
    rate = _product_rate(bench)
    seconds = bench.race(works)
    fastest = min(works.keys() - {"ours"}, key=seconds.__getitem__)  # compiling does not always pay

    row = Row(
        name,
        "cpu",
        "rounds/s",
        recipe.batch_size / seconds["ours"],
        fastest,
        recipe.batch_size / seconds[fastest],
        target_ratio=PEER_TARGET,
        useful_tflops=peer.flops / seconds["ours"] / 1e12,
        sizes=describe(peer.model.config) | {"batch": recipe.batch_size},
        note=stock.NOTE,
    )
    yield row
    yield replace(
        row,
        name=f"{name}_share",
        unit="GFLOP/s",
        value=peer.flops / seconds["ours"] / 1e9,
        peer="a matrix product alone",
        peer_value=rate / 1e9,
        target_ratio=SHARE_TARGET,
        note="",
    )


def _recipe(bench: Bench, name: str) -> VisDialRecipe | None:
    recipe, kind = CASES[name]
    config = text_model(bench.size, kind) if kind else bench.size.model
    return training.on_shards(bench, recipe, config)


def _product_rate(bench: Bench) -> float:
    """FLOP/s at the best of several tries, through torch's default and through oneDNN."""
    rows, width, out = (size // 8 if bench.size.name == "tiny" else size for size in PRODUCT)
    x, weight = bench.randn(rows, width), bench.randn(out, width)
    works: list[Work] = [functools.partial(products.product, x, weight)]
    if packed := products.packed_product(weight):
        works.append(functools.partial(packed, x, None, False))
    return 2 * rows * width * out / min(bench.once(work) for work in works * 6)


def _cores(bench: Bench) -> Iterator[Row]:
    if joblib.cpu_count() < 2:
        say("Skipped: this process has one core.")
        return
    config, world = text_model(bench.size, "minilm"), bench.world
    recipe = _recipe(bench, "cpu_train_minilm")
    assert recipe
    model = world.model(config).compute_in(bench.dtype)
    score = scorer(bench, model, world.reader(config, shared=True))
    items = world.rounds(20)
    laps = {
        "train": training.updating(recipe, 1),
        "score": Lap(functools.partial(score, items), len(items)),
    }
    for name, (work, count) in laps.items():
        works = {str(threads): functools.partial(_on_threads, threads, work) for threads in (1, 2)}
        for each in works.values():  # oneDNN compiles again for each number of threads
            each()
        seconds = bench.race(works)
        yield Row(
            f"cpu_cores_{name}",
            "cpu",
            "rounds/s",
            count / seconds["2"],
            "the same on one thread",
            count / seconds["1"],
            target_ratio=CORES_TARGET,
            sizes=describe(config) | {"rounds": count},
        )


def _on_threads(threads: int, work: Work) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        work()
    finally:
        torch.set_num_threads(before)
