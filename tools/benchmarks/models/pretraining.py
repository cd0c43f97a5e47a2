"""Whole updates on generated captions and questions, against the peer of the VisDial recipes."""

import copy
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.fake_features import random_regions, write_tsv
from benchmarks.harness import Bench
from benchmarks.models import stock, training
from benchmarks.report import Row
from benchmarks.world import draw_lengths
from vlfast import recipes
from vlfast.pretrain.answers import ANNOTATORS
from vlfast.pretrain.settings import CC, LIMITS, VQA, PretrainRecipe
from vlfast.pretrain.sharding import shard_cc, shard_vqa
from vlfast.pretrain.task import SentenceBatch
from vlfast.vision.flags import RegionFlags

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
    if method == CC:
        urls = [f"https://generated.invalid/{at}" for at in range(count)]
        regions = _regions(bench, folder, method, [zlib.crc32(url.encode()) for url in urls])
        lines = (f"{text}\t{url}\n" for text, url in zip(texts, urls, strict=True))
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
    regions = _regions(bench, folder, method, range(count))
    shard_vqa([both], folder, "train", tokenizer, regions, [both], listed)
    return folder


def _regions(bench: Bench, folder: Path, method: str, image_ids: Sequence[int]) -> RegionFlags:
    rng, config, (least, most) = np.random.default_rng(0), bench.size.model, BOXES[method]
    widths = config.v_feature_size, config.v_target_size if method == CC else None
    counts = rng.integers(least, most + 1, len(image_ids))
    drawn = (random_regions(rng, count, *widths) for count in counts)
    paths = write_tsv(folder / "features.tsv", zip(image_ids, drawn, strict=True))
    return RegionFlags(tuple(paths), "generated")
