"""Conceptual Captions: masked words, masked regions, and whether the caption is the image's."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.console import say
from vlfast.engine.scoring import score_groups
from vlfast.engine.task import Pass, summed_loss
from vlfast.errors import InputError
from vlfast.models.examples import epoch_key
from vlfast.models.losses import divergence, word_loss
from vlfast.models.model import Model
from vlfast.models.packing import Masking
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.settings import MASK_RATE, CcRecipe
from vlfast.pretrain.task import SentenceBatch, SentenceTask

VALIDATION_KEY = epoch_key(0, 0)  # every validation of every run draws the same masks and captions


class CcTask(SentenceTask[CcRecipe]):
    def __init__(self, recipe: CcRecipe, resume: Path | None = None) -> None:
        super().__init__(recipe, resume)
        self.masking = _masking(self.reader, recipe.token_mask_rate, recipe.region_mask_rate)
        if recipe.region_mask_rate and not self.masking.region_rate:
            folder = self.reader.split.folder
            say(f"{folder} has no class distributions: training omits the region loss.")
        val = self.val_reader
        if recipe.select == "regions" and val and not val.split.manifest.classes:
            raise InputError(
                f"{val.split.folder} has no class distributions. Pass --select alignment or words."
            )

    def passes(
        self, epoch: int, items: Indices, shares: Sequence[Indices] = ()
    ) -> list[Pass[SentenceBatch]]:
        reader, key = self.reader, epoch_key(self.recipe.seed, epoch)
        captions = draw_captions(reader, items, key)
        passes = []
        for at in self._parts(reader.sizes(items, captions)):
            batch = _batch(reader, items[at], captions[at], self.masking, key, self.graphed)
            counts = {"alignment": len(at)}
            if self.masking.token_rate:
                counts["words"] = batch.chunk.masked_words
            if self.masking.region_rate:
                counts["regions"] = batch.chunk.masked_regions
            passes.append(Pass(batch, counts, self.graphed))
        return passes

    def losses(self, batch: SentenceBatch) -> dict[str, Tensor]:
        chunk = batch.chunk
        out = self.model(chunk.inputs)
        each = self.recipe.loss(out.match, batch.labels)
        sums = {"alignment": summed_loss(self.recipe, each, len(out.match), "caption")}
        nothing = out.match.new_zeros(())
        if self.masking.token_rate:
            sums["words"] = (
                nothing if out.words is None else word_loss(out.words, chunk.word_labels)
            )
        if self.masking.region_rate:
            sums["regions"] = nothing
            if out.regions is not None and chunk.region_targets is not None:
                sums["regions"] = divergence(out.regions, chunk.region_targets)
        return sums

    def validate(self) -> dict[str, float] | None:
        if self.val_reader is None:
            return None
        recipe = self.recipe
        return measure(self.model, self.val_reader, self.max_rows, recipe.workers, recipe.val_items)

    def _rate(self, name: str) -> float:
        share = self.recipe.text_lr_share if name.startswith("encoder.text_") else 1.0
        return self.recipe.lr * share


def draw_captions(reader: SentenceReader, items: Indices, key: int) -> Indices:
    """Each item or, half the time, a caption of another image in its shard.

    A shard is a random part of the set, and staying within it lets remote shards stream.
    """
    digests = (hashlib.blake2b(b"%d" % (key ^ item), digest_size=4) for item in items.tolist())
    draws = np.frombuffer(b"".join(digest.digest() for digest in digests), "<u4").astype(np.int64)
    samples, shards = reader.table["sample"], reader.split.sample_shards

    def bounds(ascending: Indices, values: Indices) -> tuple[Indices, Indices]:
        values = values.astype(ascending.dtype)  # or NumPy would convert all of `ascending`
        return ascending.searchsorted(values), ascending.searchsorted(values, "right")

    own = samples[items]
    first, end = (bounds(samples, edge)[0] for edge in bounds(shards, shards[own]))
    own_first, own_end = bounds(samples, own)
    others = (end - first) - (own_end - own_first)
    other = first + draws // 2 % np.maximum(others, 1)
    other += (other >= own_first) * (own_end - own_first)
    return np.where((draws % 2 == 1) & (others > 0), other, items)


def measure(
    model: Model, reader: SentenceReader, max_rows: int, workers: int, count: int | None = None
) -> dict[str, float]:
    """How often each head's first choice is right. For a region, that is the detector's."""
    masking = _masking(reader, MASK_RATE, MASK_RATE)

    def build(items: Indices) -> SentenceBatch:
        captions = draw_captions(reader, items, VALIDATION_KEY)
        return _batch(reader, items, captions, masking, VALIDATION_KEY)

    def score(batch: SentenceBatch) -> Tensor:
        """[1, heads, 2]: how many were right, of how many."""
        out, targets = model(batch.chunk.inputs), batch.chunk.region_targets
        truths = (
            batch.labels,
            batch.chunk.word_labels,
            None if targets is None else targets.argmax(1),
        )
        tally = out.match.new_zeros((1, 3, 2), dtype=torch.float64)
        for head, (logits, truth) in enumerate(
            zip((out.match, out.words, out.regions), truths, strict=True)
        ):
            if logits is not None:
                best = logits.max(1)
                tally[0, head, 0] = torch.where(
                    best.values.isnan(), torch.nan, best.indices == truth
                ).sum()
                tally[0, head, 1] = len(logits)
        return tally

    groups, source = reader.groups(count, max_rows), (reader.split, reader.table["sample"])
    tally = score_groups(groups, build, score, model.device, workers, "score", "captions", source)
    reader.require_numbers(tally)
    names = ("alignment", "words", "regions")[: 2 + bool(masking.region_rate)]
    sums = zip(names, tally.sum(0).tolist(), strict=False)
    return {name: right / max(total, 1) for name, (right, total) in sums}


def _masking(reader: SentenceReader, token_rate: float, region_rate: float) -> Masking:
    region_rate = region_rate if reader.split.manifest.classes else 0.0
    return Masking(reader.tokenizer, token_rate, region_rate, as_vilbert=True)


def _batch(
    reader: SentenceReader,
    items: Indices,
    captions: Indices,
    masking: Masking,
    key: int,
    bucketed: bool = False,
) -> SentenceBatch:
    chunk = reader.pack(items, captions, masking, key, bucketed)
    return SentenceBatch(chunk, torch.from_numpy(captions != items).long())
