"""A trained model that ranks the answers to questions, from text or from tokens."""

import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlfast.data.rows.columns import Columns
from vlfast.data.rows.row import Row
from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.device import choose_device, compute_dtype, quantised_format
from vlfast.engine.graphs import Graphs
from vlfast.engine.loader import to_device
from vlfast.engine.settings import ScoringPrecision
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.encoder import SEGMENTS
from vlfast.models.examples import Example
from vlfast.models.model import Model
from vlfast.models.region_limit import with_max_regions
from vlfast.models.splitting import row_budget
from vlfast.ops import streams
from vlfast.ops.dispatch import extension, use_kernel
from vlfast.visdial.explanation import Explanation, explain
from vlfast.visdial.given_images import Given, GivenImages, Values, as_picture
from vlfast.visdial.many import Stream
from vlfast.visdial.questions import Question, Ranked, build_rounds, ranking, require_numbers
from vlfast.visdial.rounds import input_settings, round_rules
from vlfast.visdial.scoring import ScoringBatch

_GRAPHS_LOCK = threading.Lock()  # over their inputs and outputs, and no two captures may overlap


class Ranker:
    """A trained model, with the input settings that it was trained with."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        detector: str | Path | None = None,
        graphs: bool = True,
        quantised: torch.dtype | None = None,
    ) -> None:
        self.model = checkpoint.scoring_model().compute_in(dtype, quantised).to(device)
        self.inputs, limit = input_settings(checkpoint)
        self._load_tokenizer = checkpoint.load_tokenizer
        self._max_rows = row_budget(self.model, dtype, training=False)
        self.images = GivenImages(checkpoint, limit, detector, device, dtype)

        # One question is mostly launches. An experiment's own code must see no filler.
        graphed = graphs and not checkpoint.change and self.model.capturable(dtype)
        graphed = graphed and use_kernel("ranker_graphs", torch.empty(0, device=device))
        score = functools.partial(_on_two_streams, self.model)
        self._graphs = Graphs(score, device) if graphed else None

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        config: str | Path | None = None,
        device: str | torch.device | None = None,
        precision: ScoringPrecision = "auto",
        detector: str | Path | None = None,
        recipe: str | Path | None = None,
        text_encoder: str | Path = DEFAULT_TEXT_ENCODER,
        graphs: bool = True,
        max_regions: int | None = None,
    ) -> "Ranker":
        """Opens a checkpoint folder or a released file, whose ViLBERT JSON is `config`.

        `detector` says where the one that extracted its features is now, if that has moved.
        `recipe` is the FILE.py of an experiment that changed the model. It is run, so trust it.
        `text_encoder` is the tokenizer of a released or exported file.
        Switch `graphs` off if other threads use the GPU too, since they can break a capture.
        `max_regions` replaces its limit on an image's rows, the whole-image row included.
        """
        chosen = choose_device(device)
        sizes = Path(config) if config else None
        checkpoint = load_checkpoint(Path(path), sizes, str(text_encoder), recipe)
        checkpoint = with_max_regions(checkpoint, max_regions)
        dtype, quantised = compute_dtype(precision, chosen), quantised_format(precision, chosen)
        return cls(checkpoint, chosen, dtype, detector, graphs, quantised)

    def rank(
        self,
        caption: str,
        history: Sequence[tuple[str, str]],
        question: str,
        options: Sequence[str],
        regions: Given = None,
    ) -> list[Ranked]:
        """The options with their scores, best first. Ties keep their order.

        `history` is the earlier (question, answer) pairs, oldest first. A two-stream model needs
        `regions`: a detector's `Regions`, or the features and boxes that `score_tokens` takes.
        One that was trained on features from --images also takes an image's path, or a PIL image.
        """
        asked = Question.of(caption, history, question, options)
        return ranking(asked.options, self._score(self._example(asked, regions)).numpy())

    def rank_many(
        self, rows: Iterable[Mapping[str, Any] | Row], columns: Mapping[str, str] | None = None
    ) -> Iterator[list[Ranked]]:
        """What `rank` gives for each row, in order. The rows are read as they are needed.

        A row has `question` and `options`, and may have `caption`, `history`, and as `image`
        anything that `rank` takes as `regions`. `columns` gives these fields' other names.
        """
        if isinstance(rows, str | Path | Mapping):
            raise InputError("rows must be a list of dicts, or any other iterable of them.")
        names = Columns(columns or ())
        checked = (
            row if isinstance(row, Row) else Row.from_dict(row, number, "", names, None)
            for number, row in enumerate(rows, 1)
        )
        stream = Stream(self.model, self.inputs, self._tokenizer, self.images, self._max_rows)
        return stream.rank(checked)

    def explain(
        self,
        caption: str,
        history: Sequence[tuple[str, str]],
        question: str,
        option: str,
        regions: Given = None,
    ) -> Explanation:
        """One option's attention over the regions and the words. The rest is as for `rank`."""
        asked = Question.of(caption, history, question, [option])
        example = self._example(asked, regions)
        batch = to_device(self._batch(example, bucketed=False), self.model.device)
        found = explain(self.model, batch, asked, example, self._tokenizer, as_picture(regions))
        require_numbers(found.score)
        return found

    def score_tokens(
        self,
        context_ids: Sequence[int],
        context_segments: Sequence[int],
        option_ids: Sequence[Sequence[int]],
        features: Values | None = None,
        boxes: Values | None = None,
    ) -> Tensor:
        """z0 - z1 for each option, as float32 on the CPU.

        The context is `CLS ... SEP`, each option ends in `SEP`, and neither is cut. `features`
        [n, width] and `boxes` [n, 5] start with the whole-image row.
        """
        config = self.model.config
        context = _indices("context_ids", context_ids, config.vocab_size)
        segments = _indices("context_segments", context_segments, SEGMENTS)
        options = [_indices("each of option_ids", ids, config.vocab_size) for ids in option_ids]
        if len(segments) != len(context) or not options:
            raise InputError("Give one segment for each context id, and at least one option.")
        if (length := len(context) + max(map(len, options))) > config.max_position_embeddings:
            raise InputError(
                f"The context and the longest option have {length} tokens, but the model has "
                f"{config.max_position_embeddings} positions. Drop the oldest rounds."
            )
        one = extension.Round(context, segments, options)
        scores = self._score(Example(one, self.images.read((features, boxes))))
        require_numbers(scores.max().item())
        return scores

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._load_tokenizer()
        _indices("the tokenizer's ids", [tokenizer.size - 1], self.model.config.vocab_size)
        return tokenizer

    def _example(self, asked: Question, regions: Given) -> Example:
        rules = round_rules(self.inputs, self.model.config, self._tokenizer)
        (one,) = build_rounds([asked], [self._tokenizer.encode(asked.texts)], rules)
        return Example(one, self.images.read(regions))

    def _batch(self, example: Example, bucketed: bool) -> ScoringBatch:
        return ScoringBatch.of([example], self.inputs, self._max_rows, bucketed)

    def _score(self, example: Example) -> Tensor:
        graphs = self._graphs
        batch = self._batch(example, bucketed=graphs is not None)
        if graphs is None:
            return to_device(batch, self.model.device).score(self.model)[0].cpu()
        with _GRAPHS_LOCK:
            return graphs(batch)[0].to("cpu", copy=True)


def _on_two_streams(model: Model, batch: ScoringBatch) -> Tensor:
    if model.device.type != "cuda" or not use_kernel("streams", batch.slots):
        return batch.score(model)
    with streams.forked(streams.kept("vision", model.device)):
        return batch.score(model)


def _indices(name: str, values: Sequence[int], count: int) -> list[int]:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise InputError(f"{name} must be a list of at least one int.")
    if array.min() < 0 or array.max() >= count:
        raise InputError(f"{name} must lie between 0 and {count - 1} for this model.")
    return array.tolist()
