"""Whole updates on generated captions and questions, against the peer of the VisDial recipes."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench
from benchmarks.models import stock, training
from benchmarks.report import Row
from benchmarks.world import draw_lengths
from vlfast import recipes
from vlfast.data.features.regions import Regions, half_precision, region_rows
from vlfast.data.features.stored import Members
from vlfast.models.config import EncoderConfig
from vlfast.pretrain.answers import ANNOTATORS
from vlfast.pretrain.settings import CC, LIMITS, VQA, PretrainRecipe
from vlfast.pretrain.sharding import shard_cc, shard_vqa
from vlfast.pretrain.task import SentenceBatch

RECIPES: dict[str, PretrainRecipe] = {
    "train_cc": recipes.cc_pretrain(),
    "train_vqa": recipes.vqa_pretrain(),
}
TARGET = 1.5
BOXES = {CC: (36, 36), VQA: (10, 100)}  # the least and most of an image; between, uniform
LENGTHS = {CC: "caption", VQA: "vcr_question"}  # 12.5 and 7.2 pieces, for the real 10.7 and 7.4
ANSWERS = 3129
EPOCH_STEPS = 2
PEER_STEPS = 4  # its batches are ready, so a short lap costs it nothing
CHECKED_ITEMS = 128  # the float32 reference keeps far more activations than either side


def run(bench: Bench, name: str) -> Iterator[Row]:
    steps, recipe = bench.size.steps[name], RECIPES[name]
    recipe = replace(recipe, batch_size=steps.rounds or recipe.batch_size)
    recipe = replace(recipe, max_regions=LIMITS[recipe.method].max_regions)  # as on the real files
    recipe = replace(
        recipe,
        data=_shard(bench, recipe.method, EPOCH_STEPS * recipe.batch_size),
        init=bench.generated.world.checkpoint(bench.size.model),
        steps=steps.count,
        epochs=None,
        device=str(bench.device),
        precision=bench.options.precision,
        kernels=bench.options.kernels,
    )
    checked = min(recipe.batch_size, CHECKED_ITEMS)
    training.check(bench, replace(recipe, dropout=0.0, batch_size=checked), _Peer)

    bench = copy.copy(bench)
    bench.size = replace(bench.size, seconds=0.0)  # laps are long, so the fewest will do
    row = training.compare(bench, name, recipe, steps.count, min(steps.count, PEER_STEPS), _Peer)
    least, most = BOXES[recipe.method]
    sizes = {"least_boxes": least, "most_boxes": most}
    yield replace(
        row,
        unit="captions/s" if recipe.method == CC else "questions/s",
        target_ratio=TARGET if bench.on_gpu else None,
        sizes=row.sizes | sizes,
        note=f"{stock.NOTE} Only vlfast clips gradients. The data is always generated.",
    )


class _Peer(training.StockTrainer):
    def groups(self, items: Any) -> Any:
        return [items]

    def padded(self, batch: SentenceBatch) -> SentenceBatch:
        return replace(batch, chunk=self.pad(batch.chunk))


def _shard(bench: Bench, method: str, count: int) -> Path:
    """One image for each sentence."""
    rng, tokenizer = np.random.default_rng(0), bench.generated.tokenizer
    folder = bench.scratch / method
    folder.mkdir()
    lengths = draw_lengths(rng, LENGTHS[method], count)
    texts = [" ".join(rng.integers(tokenizer.size // 2, size=n).astype(str)) for n in lengths]
    regions: Any = _Regions(bench.size.model, method)
    if method == CC:
        lines = (f"{text}\thttps://generated.invalid/{at}\n" for at, text in enumerate(texts))
        (folder / "captions").write_text("".join(lines))
        shard_cc(folder / "captions", folder, "train", tokenizer, regions)
        return folder

    answers = [f"answer {label}" for label in range(ANSWERS)]
    records = [
        {
            "question_id": at,
            "image_id": at,
            "question": text,
            "multiple_choice_answer": answers[0],
            "answers": [{"answer": answers[n]} for n in rng.integers(3, size=ANNOTATORS) + at],
        }
        for at, text in enumerate(texts)
    ]
    both, listed = folder / "questions", folder / "answers"
    both.write_text(json.dumps({"questions": records, "annotations": records}))
    listed.write_text(json.dumps(answers))
    shard_vqa([both], folder, "train", tokenizer, regions, [both], listed)
    return folder


@dataclass
class _Regions:
    """Stands in for the flags and for the source that they open: a TSV would take far longer."""

    config: EncoderConfig
    method: str
    image_ids: Sequence[int] = ()
    feature_source: str = "generated"
    inputs: dict[str, Any] = field(default_factory=dict)

    def open(self, image_ids: Sequence[int], skip_missing: bool) -> "_Regions":
        return replace(self, image_ids=image_ids)

    def starting_at(self, start: int) -> Iterator[Members]:
        rng, (least, most) = np.random.default_rng(0), BOXES[self.method]
        rows = 4 * most
        corners = rng.uniform(0, 200, (rows, 2))
        features = rng.random((rows, self.config.v_feature_size))
        classes = rng.dirichlet(np.ones(self.config.v_target_size), rows)
        boxes = np.hstack([corners, corners + 200])
        pool = half_precision(
            region_rows(Regions(features, boxes, 640, 480, classes if self.method == CC else None))
        )
        for count in rng.integers(least, most + 1, len(self.image_ids))[start:]:
            chosen = np.append(0, 1 + rng.choice(rows, count, replace=False))
            yield {name: values[chosen] for name, values in pool.items()}
