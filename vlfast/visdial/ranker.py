"""Ranks answers to single questions, from text or from tokens."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from vlfast.data.features.boxes import check_boxes
from vlfast.data.features.regions import Regions, region_rows
from vlfast.data.sources import DEFAULT_TEXT_ENCODER, Extractor
from vlfast.engine.device import choose_device, compute_dtype, quantised_format
from vlfast.engine.graphs import Graphs
from vlfast.engine.loader import to_device
from vlfast.engine.settings import ScoringPrecision
from vlfast.errors import InputError
from vlfast.metrics import option_ranks
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.encoder import SEGMENTS
from vlfast.models.examples import Example, Image
from vlfast.models.model import Model
from vlfast.models.region_limit import with_max_regions
from vlfast.models.splitting import row_budget
from vlfast.ops import streams
from vlfast.ops.dispatch import extension, use_kernel
from vlfast.visdial.rounds import input_settings, round_rules
from vlfast.visdial.scoring import ScoringBatch

if TYPE_CHECKING:
    from vlfast.vision.extraction import SingleImages

Values = Tensor | ArrayLike

_GRAPHS_LOCK = threading.Lock()  # over their inputs and outputs, and no two captures may overlap


class Ranked(NamedTuple):
    option: str
    score: float  # z0 - z1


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
        self.inputs, self._region_limit = input_settings(checkpoint)
        self._load_tokenizer = checkpoint.load_tokenizer
        self._max_rows = row_budget(self.model, dtype, training=False)
        self._feature_source = checkpoint.feature_source
        self._detector, self._dtype = detector, dtype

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
        regions: str | Path | Regions | tuple[Values, Values] | None = None,
    ) -> list[Ranked]:
        """The options with their scores, best first. Ties keep their order.

        `history` is the earlier (question, answer) pairs, oldest first. A two-stream model needs
        `regions`: a detector's `Regions`, or the features and boxes that `score_tokens` takes.
        One that was trained on features from --images also takes the path of an image.
        """
        if isinstance(options, str) or not len(options):
            raise InputError("options must be a list of at least one answer.")
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in history):
            raise InputError("history must be a list of (question, answer) pairs.")
        options = list(options)
        dialog = [caption, *(text for pair in history for text in pair), question]
        tokenizer = self._load_tokenizer()
        tokens, offsets = tokenizer.encode(dialog + options)
        _indices("the tokenizer's ids", [tokenizer.size - 1], self.model.config.vocab_size)
        request = tokens, offsets, len(history), len(dialog), len(options), -1, 0
        rules = round_rules(self.inputs, self.model.config, tokenizer)
        (one,) = extension.build_rounds([request], **rules)

        if isinstance(regions, str | Path):
            regions = self._images.rows(Path(regions)) if self.model.config.two_stream else None
        elif isinstance(regions, Regions):
            rows = region_rows(regions, self._feature_source)
            regions = rows.features, rows.boxes
        if not (regions is None or (isinstance(regions, tuple | list) and len(regions) == 2)):
            raise InputError(
                "regions must be an image's path, a vlfast.visdial.Regions, or (features, boxes)."
            )
        scores = self._score(one, *(regions or (None, None)))
        values, order = scores.tolist(), option_ranks(scores).argsort().tolist()
        return [Ranked(options[i], values[i]) for i in order]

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
        return self._score(extension.Round(context, segments, options), features, boxes)

    @functools.cached_property
    def _images(self) -> "SingleImages":
        extractor = Extractor.parse(self._feature_source)
        if extractor is None:
            raise InputError(
                f"This model was trained on {self._feature_source} features, which vlfast cannot "
                "make from an image. Give that detector's Regions, or train on shards made with "
                "--images."
            )
        from vlfast.vision.extraction import SingleImages

        return SingleImages(extractor, self._detector, self.model.device, self._dtype)

    def _score(self, one: Any, features: Values | None, boxes: Values | None) -> Tensor:
        image = self._image(features, boxes) if self.model.config.two_stream else None
        graphs, examples = self._graphs, [Example(one, image)]
        batch = ScoringBatch.of(examples, self.inputs.shared, self._max_rows, graphs is not None)
        if graphs is None:
            scores = to_device(batch, self.model.device).score(self.model)[0].cpu()
        else:
            with _GRAPHS_LOCK:
                scores = graphs(batch)[0].to("cpu", copy=True)
        if scores.isnan().any():
            raise InputError(
                "The model scored NaN. Its weights are damaged; use another checkpoint."
            )
        return scores

    def _image(self, features: Values | None, boxes: Values | None) -> Image:
        if features is None or boxes is None:
            raise InputError("This is a two-stream model: give the image's regions.")
        image, width = (_floats(features), _floats(boxes)), self.model.config.v_feature_size
        count = image[0].size // width
        if not count or [array.shape for array in image] != [(count, width), (count, 5)]:
            raise InputError(
                f"Expected features [n, {width}] and boxes [n, 5], with the whole-image row first, "
                f"but got {list(image[0].shape)} and {list(image[1].shape)}. For boxes in pixels, "
                "give rank() a vlfast.visdial.Regions."
            )
        if not all(np.isfinite(array).all() for array in image):
            raise InputError("The features or boxes hold NaN or infinity. Extract them again.")
        try:
            check_boxes(image[1][:, :4], 1, 1)
        except InputError as error:
            raise InputError(
                f"boxes [n, 5] must be corners and area, as fractions of the image's. {error} For "
                "boxes in pixels, give rank() a vlfast.visdial.Regions."
            ) from None
        self._region_limit.check(count, "what Ranker was given")
        return Image(*(array[: self.inputs.max_regions] for array in image))


def _on_two_streams(model: Model, batch: ScoringBatch) -> Tensor:
    if model.device.type != "cuda" or not use_kernel("streams", batch.slots):
        return batch.score(model)
    with streams.forked(streams.kept("vision", model.device)):
        return batch.score(model)


def _floats(values: Values) -> NDArray[np.float32]:
    if isinstance(values, Tensor):
        return values.float().numpy(force=True)
    return np.asarray(values, np.float32)


def _indices(name: str, values: Sequence[int], count: int) -> list[int]:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise InputError(f"{name} must be a list of at least one int.")
    if array.min() < 0 or array.max() >= count:
        raise InputError(f"{name} must lie between 0 and {count - 1} for this model.")
    return array.tolist()
