"""VisDial as the training loop sees it: a model, batches, losses and metrics."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.checkpoint.saved import resume_or_start
from vlfast.console import say
from vlfast.data.reader import Split
from vlfast.engine.experiment import overrides
from vlfast.engine.task import Pass, Splits, summed_loss
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.examples import Piece, stack_options
from vlfast.models.losses import divergence, word_loss
from vlfast.models.packing import SIZE_STEPS, Chunk, Masking, pack
from vlfast.models.provenance import require_match
from vlfast.models.splitting import split_rounds
from vlfast.models.start import TEXT_WEIGHTS, start_for, with_heads, with_inputs
from vlfast.models.task import EncoderTask
from vlfast.ops.dispatch import use_kernel
from vlfast.visdial import corruption
from vlfast.visdial.anchor import Anchor
from vlfast.visdial.corruption import CorruptedBatch, Corruption
from vlfast.visdial.evaluation import validation
from vlfast.visdial.losses import Rounds, dense_loss, nsp_loss
from vlfast.visdial.results import SMALL_MEMBERS
from vlfast.visdial.rounds import RoundReader, Sampling
from vlfast.visdial.scoring import score_rounds
from vlfast.visdial.settings import METHOD, InputSettings, VisDialRecipe, wide_layers

PIECE_SIZE_STEPS = SIZE_STEPS // 2  # a piece's shape takes up to three graphs, so they are fewer
ADD_DENSE = "Shard it with --dense FILE, or from rows that have relevance"


@dataclass(frozen=True)
class RoundBatch:
    """Whole rounds, each with its true option first."""

    chunk: Chunk  # or, of a round too large for memory, its last options
    relevance: Tensor | None  # [rounds, options], under the dense objective
    # [rounds, options]: each one's place among the logits, or -1 beyond a round's options. None if
    # all rounds of the run have as many.
    places: Tensor | None = None
    anchor: Tensor | None = None  # [rounds, options]: the starting model's scores


class VisDialTask(EncoderTask[VisDialRecipe]):
    def __init__(self, recipe: VisDialRecipe, resume: Path | None = None) -> None:
        split, val = splits = Splits.open(recipe, METHOD)
        start = resume_or_start(recipe, resume, load_checkpoint, lambda: _start(recipe, split))
        require_match(start, split)
        self.inputs = InputSettings.of(start.inputs)
        self.reader = RoundReader.of(split, start)
        self.items = _training_items(recipe, self.reader)
        self.item_shards = split.sample_shards[self.reader.table["sample"][self.items]]
        self.shard_source = split

        self._validation: tuple[RoundReader, Indices] | None = None
        if val:
            require_match(start, val)
            val.hold(*SMALL_MEMBERS)
            reader = RoundReader.of(val, start)
            self._validation = reader, _validation_items(recipe, reader)

        region_rate = recipe.region_mask_rate if start.config.two_stream else 0.0
        if region_rate and not split.manifest.classes:
            say(f"{split.folder} has no class distributions: training omits the region loss.")
            region_rate = 0.0
        self.masking = Masking(
            start.tokenizer,
            recipe.token_mask_rate,
            region_rate,
            predict_words=recipe.word_weight > 0,
        )
        self.sampling = Sampling(
            options=min(recipe.options or self.reader.options, self.reader.options),
            seed=recipe.seed,
            fit_answer=recipe.long_dialogs == "discard" and recipe.objective == "nsp",
            classes=region_rate > 0,
        )

        # What the log calls the recipe's `loss`.
        self.objective: str = "own" if overrides(recipe, "loss") else recipe.objective
        besides = {
            "nsp": recipe.nsp_weight and recipe.objective != "nsp",
            "anchor": recipe.anchor_weight,
            "words": recipe.token_mask_rate and recipe.word_weight,
            "regions": region_rate,
            corruption.LOSS: recipe.inconsistency,
        }
        self._besides = [name for name, trained in besides.items() if trained]
        self.corruption = None
        if recipe.inconsistency:
            self.corruption = Corruption(recipe, self.reader, self.items, self.item_shards)

        super().__init__(recipe, splits, start, lambda n: _in_head(n) or not recipe.heads_only)
        self._anchor = None
        if recipe.anchor_weight and resume:
            self._anchor = Anchor.load(resume, self.items)
        elif recipe.anchor_weight:
            self._anchor = Anchor.of(self.model, self._dtype, self.reader, self.items, recipe)
        self._ragged = bool(self.reader.option_counts[self.items].min() < self.sampling.options)
        # An experiment's loss gets rounds of one length at a time, in passes of too many shapes.
        self._by_length = self._ragged and self.objective == "own"
        self._width = 0 if self._by_length else self.sampling.options  # 0 is the pass's own
        self.graphed = self._capturable() and not self._by_length
        # A split round that ran eagerly would need its memory again beside the graphs' pool.
        if self.graphed and self.sizes(np.arange(len(self.items))).max() > self.max_rows:
            self.graphed = use_kernel("piece_graphs", torch.empty(0, device=self.model.device))

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        super().save(weights, folder)
        if self._anchor:
            self._anchor.save(folder)

    def _rate(self, name: str) -> float:
        recipe, in_bert = self.recipe, name.startswith(TEXT_WEIGHTS)
        return recipe.lr if in_bert or recipe.image_lr is None else recipe.image_lr

    def sizes(self, items: Indices) -> Indices:
        return self.reader.most_rows(self.items[items], self.sampling.options)

    def passes(self, epoch: int, items: Indices, shares: Sequence[Indices] = ()) -> list[Pass[Any]]:
        """Of RoundBatch and CorruptedBatch. Each counts every loss, if only as 0."""
        passes: list[Pass[Any]] = []
        if self.corruption:
            chosen = self.corruption.chosen(epoch)[items]
            copies = 1 if self.inputs.shared else self.sampling.options  # a clean round's sequences
            passes += self.corruption.passes(
                epoch, items[chosen], copies, self.max_rows, self.graphed
            )
            items = items[~chosen]
        lengths = self.reader.option_counts[self.items[items]].clip(0, self.sampling.options)
        groups = lengths * self._by_length
        for group in np.unique(groups):
            passes += self._clean_passes(epoch, self.items[items[groups == group]])
        zeros = dict.fromkeys([self.objective, *self._besides], 0)
        return [replace(part, counts=zeros | part.counts) for part in passes]

    def _clean_passes(self, epoch: int, items: Indices) -> list[Pass[RoundBatch]]:
        examples = self.reader.read(items, self.sampling, epoch)
        passes, end = [], 0
        for chunks in split_rounds(examples, self.inputs.shared, self.max_rows):
            start, end = end, end + len(chunks[0])
            passes.append(self._pass(chunks, items[start:end]))
        return passes

    def _as_drawn(self, values: NDArray[np.float32], rounds: list[Piece]) -> Tensor:
        """[rounds, options] from file order into that of the draw, and 0 beyond a round's."""
        drawn = [piece.example.round.option_ids for piece in rounds]
        order, absent = stack_options(drawn, self._width)
        values = np.take_along_axis(values, order, 1)
        return torch.from_numpy(values if absent is None else values * ~absent)

    def _places(self, rounds: list[Piece]) -> Tensor:
        ends = np.cumsum([0, *(len(piece.example.round.option_ids) for piece in rounds)])
        spans = [np.arange(*span) for span in itertools.pairwise(ends)]
        places, absent = stack_options(spans, self._width)
        return torch.from_numpy(places if absent is None else places - absent)

    def _pass(self, pieces: list[list[Piece]], items: Indices) -> Pass[RoundBatch]:
        recipe, inputs, rounds = self.recipe, self.inputs, len(pieces[0])
        steps = SIZE_STEPS if len(pieces) == 1 else PIECE_SIZE_STEPS
        chunks = [
            pack(part, inputs.shared, self.masking, self.graphed, steps, inputs.option_layers)
            for part in pieces
        ]
        counts = {self.objective: rounds}
        relevance = anchor = None
        if recipe.objective == "dense":
            relevance = self._as_drawn(self.reader.relevance(items), pieces[0])
        if self._anchor:
            anchor = self._as_drawn(self._anchor.of_rounds(items), pieces[0])
            counts["anchor"] = rounds
        if self.objective == "dense" and recipe.dense_target == "normalised":
            assert relevance is not None
            counts["dense"] = int(relevance.any(1).sum())
        if "nsp" in self._besides:
            counts["nsp"] = rounds
        if "words" in self._besides:
            counts["words"] = sum(chunk.masked_words for chunk in chunks)
        if "regions" in self._besides:
            counts["regions"] = sum(chunk.masked_regions for chunk in chunks)
        places = self._places(pieces[0]) if self._ragged else None
        batch = RoundBatch(chunks[-1], relevance, places, anchor)
        return Pass(batch, counts, self.graphed, chunks[:-1])

    def losses(
        self, batch: RoundBatch | CorruptedBatch, earlier: Tensor | None = None
    ) -> dict[str, Tensor]:
        recipe = self.recipe
        if isinstance(batch, CorruptedBatch):
            loss = divergence(self.model.inconsistency(batch.inputs), batch.targets)
            return self._zeros(loss) | {corruption.LOSS: recipe.inconsistency_weight * loss}

        match, sums = self.forward(batch.chunk)
        logits = match if earlier is None else torch.cat([earlier, match])
        if (places := batch.places) is not None:
            logits = logits.index_select(0, places.clamp(min=0).flatten())
        logits = logits.view(-1, self.sampling.options if places is None else places.shape[1], 2)
        absent = None if places is None or self._by_length else places < 0
        rounds = Rounds(logits, batch.relevance, absent)
        sums[self.objective] = summed_loss(recipe, recipe.loss(rounds), len(logits), "round")
        if batch.anchor is not None:
            drift = dense_loss(rounds.scores, batch.anchor, normalised=False, absent=absent)
            sums["anchor"] = recipe.anchor_weight * drift.sum()
        if "nsp" in self._besides:
            sums["nsp"] = recipe.nsp_weight * nsp_loss(logits, absent).sum()
        return sums

    def forward(self, piece: Chunk) -> tuple[Tensor, dict[str, Tensor]]:
        """The match logits, and the word and region losses. The other losses are zero."""
        recipe, out = self.recipe, self.model(piece.inputs)
        sums = self._zeros(out.match)
        if out.words is not None and "words" in sums:
            sums["words"] = recipe.word_weight * word_loss(out.words, piece.word_labels)
        if out.regions is not None and recipe.region_weight:
            assert piece.region_targets is not None
            sums["regions"] = recipe.region_weight * divergence(out.regions, piece.region_targets)
        return out.match, sums

    def _zeros(self, like: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys([self.objective, *self._besides], like.new_zeros(()))

    def validate(self) -> dict[str, float] | None:
        if self._validation is None:
            return None
        reader, items = self._validation
        scores = score_rounds(self.model, reader, items, self.max_rows, self.recipe.workers)
        return validation(scores, reader, items)


def _start(recipe: VisDialRecipe, split: Split) -> Checkpoint:
    start = start_for(split, recipe, recipe.images, recipe.adapt)
    start = with_heads(start, inconsistency=recipe.inconsistency is not None)
    chosen = {name: value for name, value in vars(recipe).items() if value is not None}
    inputs = InputSettings.of(start.inputs | chosen)
    if isinstance(recipe.option_layers, int) and not inputs.shared:
        raise InputError("--option-layers needs --attention shared. Add that, or leave it out.")
    depth = start.config.num_hidden_layers
    layers = wide_layers(inputs.option_layers, depth) if inputs.shared else None
    if recipe.init and inputs.shared and layers != (before := start.inputs.get("option_layers")):
        say(f"Converting {start.source} from {before or depth} to {layers or depth} option layers.")
    return with_inputs(start, recipe, asdict(replace(inputs, option_layers=layers)))


def _in_head(name: str) -> bool:
    return name.partition(".")[0].endswith("_head")


def _training_items(recipe: VisDialRecipe, reader: RoundReader) -> Indices:
    usable = _answered(reader, "train")
    if recipe.objective == "dense":
        usable &= reader.table["dense"] > 0
        if not usable.any():
            raise InputError(f"{reader.split.folder} has no dense annotations. {ADD_DENSE}.")
    return reader.select(usable, recipe.long_dialogs, "answer_length")


def _validation_items(recipe: VisDialRecipe, reader: RoundReader) -> Indices:
    items = reader.select(_answered(reader, "validate"), recipe.long_dialogs)
    dialogs = reader.dialogs[items]
    items = items[np.isin(dialogs, np.unique(dialogs)[: recipe.val_dialogs])]
    dense = items[reader.table["dense"][items] > 0]
    if recipe.select == "ndcg" and not reader.relevance(dense).any():
        raise InputError(
            f"best/ is chosen by NDCG, but the validation dialogs in {reader.split.folder} "
            f"have no dense annotations. {ADD_DENSE}, or pass --select mrr."
        )
    return items


def _answered(reader: RoundReader, purpose: str) -> NDArray[np.bool_]:
    answered = reader.table["gt_index"] >= 0
    if not answered.any():
        raise InputError(f"{reader.split.folder} has no true answers to {purpose} on.")
    return answered
