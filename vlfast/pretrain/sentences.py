"""Reads captions or questions from shards, each with its image, and packs them."""

from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.data.reader import Split
from vlfast.engine import ranks
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.examples import Example, Piece, read_images
from vlfast.models.packing import Chunk, Masking, pack
from vlfast.models.provenance import require_match
from vlfast.models.region_limit import RegionLimit, most_rows
from vlfast.ops.dispatch import extension
from vlfast.pretrain.settings import CC, LIMITS, OBJECTIVE, TABLE, Limits


class SentenceReader:
    def __init__(self, split: Split, model: Checkpoint) -> None:
        if not model.config.two_stream:
            raise InputError(
                f"{model.source} is language-only, but {split.folder} needs a two-stream model. "
                "Train one from it with --init."
            )
        if model.attention != "joint":
            raise InputError(
                f"{model.source} has {model.attention} attention, but {split.folder} is read with "
                "joint attention. Train from it with --init."
            )
        require_match(model, split)
        method = split.manifest.method
        self.split, self.table, self.tokenizer = split, split.items[TABLE], model.tokenizer
        limits = Limits(**model.inputs.get(method, asdict(LIMITS[method])))
        self._length = min(limits.max_length, model.config.max_position_embeddings)
        limit = RegionLimit(model, model.inputs.get(method, {}), LIMITS[method].max_regions)
        limit.check(most_rows(split), split.folder)
        self._regions = limit.rows
        self.softmax = model.inputs.get(OBJECTIVE) == "softmax"  # how its answers' logits are read
        # As in ViLBERT, a long caption keeps its SEP and a long question loses it.
        self._words = self._length - (2 if method == CC else 1)

    def __len__(self) -> int:
        return len(self.table["sample"])

    def sizes(self, items: Indices, sentences: Indices | None = None) -> NDArray[np.int64]:
        """The token and region rows of each item, or of its image with one of `sentences`."""
        lengths = self.table["length"][items if sentences is None else sentences]
        regions = self.split.rows("boxes")[self.table["sample"][items]]
        return np.minimum(lengths + 2, self._length) + regions.clip(0, self._regions)

    def groups(self, count: int | None, max_rows: int) -> list[Indices]:
        """The first items, in runs that fit one scoring pass each and that all ranks agree on."""
        items = np.arange(len(self))[:count]
        size = max(min(ranks.gather(max_rows)) // int(self.sizes(items).max()), 1)
        return np.split(items, range(size, len(items), size))

    def pack(
        self,
        items: Indices,
        sentences: Indices | None = None,
        masking: Masking | None = None,
        key: int = 0,
        bucketed: bool = False,
    ) -> Chunk:
        """The items' images, each with its own sentence or with one of `sentences`."""
        table, sentences = self.table, items if sentences is None else sentences
        classes = bool(masking and masking.region_rate)
        images = read_images(self.split, table["sample"][items], self._regions, classes)
        owners, starts, lengths = (table[name][sentences] for name in ("sample", "start", "length"))
        texts = self.split.read_each(owners, "tokens", starts, np.minimum(lengths, self._words))
        pieces = []
        for item, words, image in zip(items.tolist(), texts, images, strict=True):
            tokens = [self.tokenizer.cls, *words.tolist(), self.tokenizer.sep][: self._length]
            example = Example(extension.Round.sentence(tokens, key ^ item), image)
            pieces.append(Piece(example, 0, 1))
        return pack(pieces, False, masking, bucketed)

    def require_numbers(self, scores: Tensor) -> None:
        if scores.isnan().any():
            raise InputError(
                f"The model scored NaN on {self.split.folder}. Its weights are damaged; use "
                "another checkpoint."
            )
