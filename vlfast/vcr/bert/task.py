"""BERT's adaptation as the training loop sees it: masked words, and is this response correct."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.checkpoint.saved import resume_or_start
from vlfast.engine import ranks
from vlfast.engine.scoring import score_groups
from vlfast.engine.task import Pass, Splits, summed_loss
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.examples import epoch_key
from vlfast.models.inputs import Inputs
from vlfast.models.losses import ranking_score, word_loss
from vlfast.models.packing import Chunk, Masking, pack
from vlfast.models.splitting import split_rounds
from vlfast.models.start import load_start, with_heads, with_inputs
from vlfast.models.task import EncoderTask
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.bert.pairs import ADAPTED, pack_pairs
from vlfast.vcr.bert.reader import PairReader
from vlfast.vcr.bert.settings import BertRecipe
from vlfast.vcr.settings import METHOD


@dataclass(frozen=True)
class PairBatch:
    chunk: Chunk
    classes: Tensor  # [pairs]: 0 for a correct response, as for BERT's true next sentence, else 1


class BertTask(EncoderTask[BertRecipe]):
    def __init__(self, recipe: BertRecipe, resume: Path | None = None) -> None:
        split, val = splits = Splits.open(recipe, METHOD)
        start = resume_or_start(
            recipe, resume, load_checkpoint, lambda: with_heads(load_start(recipe))
        )
        self.reader = PairReader(split, start)
        names = split.manifest.details["distinct_names"]
        start = with_inputs(start, recipe, {ADAPTED: True, "distinct_names": names})
        self.val_reader = PairReader(val, start) if val else None
        self.item_shards = split.sample_shards[self.reader.samples]
        self.shard_source = None  # the reader holds every piece
        self.masking = Masking(start.tokenizer, recipe.token_mask_rate, 0.0, recipe.most_masked)

        super().__init__(recipe, splits, start)
        self.graphed = self._capturable()

    def sizes(self, items: Indices) -> Indices:
        return self.reader.format.kept(self.reader.lengths[items]).sum(1)

    def passes(
        self, epoch: int, items: Indices, shares: Sequence[Indices] = ()
    ) -> list[Pass[PairBatch]]:
        pairs, key = items.tolist(), epoch_key(self.recipe.seed, epoch)
        examples = self.reader.read(pairs)
        for pair, example in zip(pairs, examples, strict=True):
            example.round.key = key ^ pair
        classes = torch.from_numpy(~self.reader.correct[items]).long()

        passes, end = [], 0
        for (pieces,) in split_rounds(examples, False, self.max_rows):  # a pair is never divided
            start, end = end, end + len(pieces)
            chunk = pack(pieces, False, self.masking, self.graphed)
            counts = {"nsp": len(pieces), "words": chunk.masked_words}
            passes.append(Pass(PairBatch(chunk, classes[start:end]), counts, self.graphed))
        return passes

    def losses(self, batch: PairBatch) -> dict[str, Tensor]:
        out = self.model(batch.chunk.inputs)
        each = self.recipe.loss(out.match, batch.classes)
        nsp = summed_loss(self.recipe, each, len(out.match), "pair")
        if out.words is None:
            return {"nsp": nsp, "words": torch.zeros_like(nsp)}
        return {"nsp": nsp, "words": word_loss(out.words, batch.chunk.word_labels)}

    def validate(self) -> dict[str, float] | None:
        if self.val_reader is None:
            return None
        labels = self.val_reader.labels[: self.recipe.val_questions]
        scores = self.score(self.val_reader, labels.size * CHOICES)
        right = scores.reshape(*labels.shape, CHOICES).argmax(2) == labels
        q_a, qa_r = right.mean(0).tolist()
        return {"q_a": q_a, "qa_r": qa_r, "q_ar": float(right.all(1).mean())}

    def score(self, reader: PairReader, count: int) -> NDArray[np.floating]:
        """How much each of the first pairs looks correct to the model."""
        groups = reader.format.groups(reader.lengths[:count], min(ranks.gather(self.max_rows)))

        def build(group: list[int]) -> Inputs:
            return pack_pairs(reader.read(group))

        def score(inputs: Inputs) -> Tensor:
            return ranking_score(self.model(inputs).match)

        device, workers = self.model.device, self.recipe.workers
        grouped = score_groups(groups, build, score, device, workers, "score", "pairs")
        scores = grouped.cpu().numpy()[np.concatenate(groups).argsort()]
        if np.isnan(scores).any():
            raise InputError(
                f"The model scored NaN on {reader.split.folder}. Its weights are damaged; start "
                "from another checkpoint."
            )
        return scores
