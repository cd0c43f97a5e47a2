"""Embeds the words of queries and responses: BERT's second-to-last layer, averaged per word."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vlfast.arrays import Indices
from vlfast.console import say_once
from vlfast.engine.device import choose_device, compute_dtype, quantised_format
from vlfast.engine.loader import prefetch
from vlfast.engine.settings import ScoringPrecision
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, load_any
from vlfast.models.inputs import TextInputs
from vlfast.models.model import Model
from vlfast.models.provenance import require_embeddings
from vlfast.models.splitting import MOST_ROWS, row_budget
from vlfast.vcr.bert.pairs import ADAPTED, PairFormat, pack_pairs
from vlfast.vcr.prepare.samples import Pair

Embeddings = NDArray[np.float16]  # [words, width]

WORKERS = 2


@dataclass(frozen=True)
class WordBatch:
    text: TextInputs
    word_rows: Tensor  # the rows that each word averages, word after word
    word_starts: Tensor  # [words] positions in `word_rows`


class Embedder:
    """`checkpoint` is a vlfast checkpoint or run folder, or a transformers name or folder."""

    def __init__(
        self,
        checkpoint: str,
        device: str | torch.device | None = None,
        precision: ScoringPrecision = "auto",
    ) -> None:
        self.device = choose_device(device)
        loaded = load_any(str(checkpoint), "--bert")
        self._format = PairFormat(loaded)
        require_embeddings(loaded)
        if not loaded.inputs.get(ADAPTED):
            say_once(
                f"{checkpoint} does not come from the recipe vcr_bert. Expect lower accuracy from "
                "a stock BERT than from one adapted to VCR."
            )
        self.tokenizer, self.width = loaded.tokenizer, loaded.config.hidden_size
        self.source = embedding_source(loaded)
        self.distinct_names: bool | None = loaded.inputs.get("distinct_names")
        self._name = loaded.source

        model, dtype = Model(loaded.config), compute_dtype(precision, self.device)
        with torch.random.fork_rng(devices=[]):  # absent heads are drawn, and never read
            model.load(loaded.weights)
        model.compute_in(dtype, quantised_format(precision, self.device))
        self._model = model.eval().requires_grad_(False).to(self.device)
        # Short passes, so that building and copying out one overlap the next.
        self.max_rows = min(row_budget(model, dtype, training=False), MOST_ROWS[self.device.type])

    def embed(self, pairs: Sequence[Pair]) -> list[tuple[Embeddings, Embeddings]]:
        """The query's and the response's embeddings, for each pair.

        A word without pieces, because it is empty or was cut, copies the next word of its sentence
        that has some, or else the last. In a sentence with no pieces, words copy its [SEP].
        """
        lengths = np.array([(len(query), len(response)) for (query, _), (response, _) in pairs])
        groups = self._format.groups(lengths.reshape(-1, 2), self.max_rows)

        def build(group: list[int]) -> WordBatch:
            return self.batch([pairs[index] for index in group])

        results = {}
        with closing(prefetch(build, groups, self.device, WORKERS)) as batches:
            for group, batch in zip(groups, batches, strict=True):
                words, end = self._average(batch), 0
                for index in group:
                    (_, query), (_, response) = pairs[index]
                    start, middle, end = end, end + len(query), end + len(query) + len(response)
                    results[index] = words[start:middle], words[middle:end]
        return [results[index] for index in range(len(pairs))]

    def batch(self, pairs: Sequence[Pair]) -> WordBatch:
        """What one forward pass reads."""
        pieces = [sentence[0] for pair in pairs for sentence in pair]
        counts = [sentence[1] for pair in pairs for sentence in pair]
        lengths = np.array([len(ids) for ids in pieces])
        rows, starts = _word_rows(counts, lengths, self._format.kept(lengths.reshape(-1, 2)))
        text = pack_pairs(self._format.examples(pieces)).text
        return WordBatch(text, torch.from_numpy(rows), torch.from_numpy(starts))

    @torch.no_grad()
    def _average(self, batch: WordBatch) -> Embeddings:
        stream = self._model.encoder.text_stream(batch.text, dropout=0.0)
        rows = stream.run_below(len(stream.layers) - 1).float()
        words = functional.embedding_bag(batch.word_rows, rows, batch.word_starts, mode="mean")
        words = words.half()
        if not words.sum(dtype=torch.float32).isfinite():
            raise InputError(
                f"{self._name} gives embeddings that are not finite in float16. Its weights are "
                "damaged; use another checkpoint."
            )
        return words.cpu().numpy()


def embedding_source(checkpoint: Checkpoint) -> str:
    """A name for all that decides the embeddings, whatever the path, file format or heads."""
    config = checkpoint.config
    rest = config.num_attention_heads, config.layer_norm_eps, checkpoint.tokenizer.vocabulary_hash
    digest = hashlib.sha256(json.dumps([*rest, *checkpoint.tokenizer.unusual_rules()]).encode())
    last = f"encoder.text_layers.{config.num_hidden_layers - 1}."
    for name, weight in sorted(checkpoint.weights.items()):
        if name.startswith("encoder.") and not name.startswith(last):
            used = weight[:2] if name.endswith(".segments") else weight
            digest.update(used.float().contiguous().numpy().data)
    return f"bert-{digest.hexdigest()[:16]}"


def _word_rows(
    counts: list[NDArray[np.int32]], lengths: Indices, kept: Indices
) -> tuple[Indices, Indices]:
    """`WordBatch.word_rows` and `word_starts`, from each sentence's pieces per word and in all."""
    kept = kept.ravel()
    words = np.array([len(one) for one in counts])
    count = np.concatenate(counts).astype(np.int64)
    totals = np.concatenate([[0], count.cumsum()])
    if (count < 0).any() or (totals[words.cumsum()] != lengths.cumsum()).any():
        raise InputError("A sentence's piece counts must add up to its number of pieces.")

    # A sentence's rows are its kept pieces and a [SEP], and a query's start with [CLS].
    separator = (kept + np.tile([2, 1], len(kept) // 2)).cumsum() - 1
    low, high, pieces_end = (
        np.repeat(values, words) for values in (separator - kept, separator, lengths.cumsum())
    )
    end = totals[1:] - pieces_end + high
    start, end = np.maximum(end - count, low), np.maximum(end, low)
    end[low == high] += 1  # nothing is left but the [SEP]

    # A word takes the span around the row where it would start, within its sentence.
    filled = np.flatnonzero(end > start)
    anchor = np.maximum(np.minimum(start, high - 1), low)
    taken = filled[np.searchsorted(start[filled], anchor, "right") - 1]
    sizes = (end - start)[taken]
    starts = sizes.cumsum() - sizes
    return np.repeat(start[taken] - starts, sizes) + np.arange(sizes.sum()), starts
