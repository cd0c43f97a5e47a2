"""Answers a question about a picture in plain text, by the steps that sharding takes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vlfast.data.features.boxes import check_boxes
from vlfast.data.features.regions import numbers
from vlfast.data.sources import DEFAULT_DETECTOR, DEFAULT_TEXT_ENCODER
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.errors import InputError
from vlfast.vcr.annotations import Sentence, check_tags
from vlfast.vcr.bert.embedding import Embedder
from vlfast.vcr.checkpoint import Checkpoint, load_checkpoint
from vlfast.vcr.cnn.config import CANVAS, DEFAULT_RESNET
from vlfast.vcr.cnn.extraction import Scene, scene_features
from vlfast.vcr.cnn.weights import load_resnet
from vlfast.vcr.prepare.from_images import confident, tag_source
from vlfast.vcr.prepare.samples import Pieces
from vlfast.vcr.tags.new_tags import find_new_tags
from vlfast.vcr.words import ground
from vlfast.vision.detector import Detector
from vlfast.vision.images import Picture, load_image

TOKEN = re.compile(r"\[\s*(\d+(?:\s*,\s*\d+)*)\s*\]|\w+|[^\w\s]")  # as in VCR, "isn", "'", "t"


class Choice(NamedTuple):
    option: str
    score: float  # the logit


class Answerer:
    """A model that was trained on `shard vcr --images --bert`, with the networks that did that."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        bert: str,
        resnet_weights: str,
        detector: str,
    ) -> None:
        self._trained = replace(checkpoint, weights={}, change=None)
        if checkpoint.config.cnn or not re.match(r"resnet\d+-", checkpoint.feature_source or ""):
            raise InputError(
                f"{checkpoint.source} does not read the frozen ResNet's features that `shard vcr "
                "--images` makes, so it cannot start from a picture. Use vlfast.evaluate."
            )

        def require(argument: str, name: str, found: str, expected: str | None) -> None:
            if found != expected:
                raise InputError(
                    f"{checkpoint.source} was trained on {expected}, but {name} gives {found}. "
                    f"Pass as {argument}= what --{argument.replace('_', '-')} was in sharding."
                )

        resnet = load_resnet(resnet_weights)
        require("resnet_weights", resnet_weights, resnet.source, checkpoint.feature_source)
        self._embedder = Embedder(bert, device)
        require("bert", bert, self._embedder.source, checkpoint.embedding_source)
        self._detector, self._min_score = None, 0.0
        if checkpoint.new_tags:
            self._detector = Detector(detector, device, compute_dtype("auto", device))
            self._min_score = float((checkpoint.detector or "0").rpartition("-over")[2])
            found = tag_source(self._detector, self._min_score)
            require("detector", detector, found, checkpoint.detector)
        self._cnn = resnet.frozen().to(device)
        self.model = checkpoint.model().eval().to(device)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        bert: str | Path = DEFAULT_TEXT_ENCODER,
        resnet_weights: str | Path = DEFAULT_RESNET,
        detector: str | Path = DEFAULT_DETECTOR,
        device: str | torch.device | None = None,
        recipe: str | Path | None = None,
    ) -> "Answerer":
        """The three networks are as sharding's flags named them. Others are refused.

        `recipe` is the FILE.py of an experiment that changed the model. It is run, so trust it.
        """
        networks = map(str, (bert, resnet_weights, detector))
        return cls(load_checkpoint(Path(path), recipe), choose_device(device), *networks)

    def rank(
        self,
        picture: str | Picture,
        boxes: ArrayLike,
        objects: Sequence[str],
        question: str,
        options: Sequence[str],
        answer: str | None = None,
    ) -> list[Choice]:
        """The options with their scores, best first. Ties keep their order.

        `boxes` are [n, 4] corners in pixels, and `objects` are their classes, such as "person".
        In any text, [0] or [0, 2] points to those boxes. A rationale model also takes the `answer`.
        """
        if (answer is None) == (self._trained.task == "rationale"):
            raise InputError(
                "A rationale model needs the answer, and an answer model takes none. This is the "
                f"{self._trained.task} model."
            )
        for name, texts in ("objects", objects), ("options", options):
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
                raise InputError(f"{name} must be a list of strings.")
        if not len(options):
            raise InputError("options must be a list of at least one answer.")
        objects = [name.strip().lower() for name in objects]
        query = [question] if answer is None else [question, answer]
        groups = [[_tokens(text, objects) for text in texts] for texts in (query, *zip(options))]
        scene = self._scene(Path(picture) if isinstance(picture, str) else picture, boxes, objects)

        def tagged(sentence: Sentence) -> tuple[Sentence, dict[int, list[int]]]:
            relaxed, labels = self._trained.relaxed_matching, scene.labels
            return sentence, find_new_tags(sentence, objects, labels, relaxed) if labels else {}

        words, tags, rows, detections = ground(
            [[*map(tagged, group)] for group in groups], objects, self._trained.distinct_names
        )
        given, found = scene_features(self._cnn, scene, CANVAS, self.model.device)
        table = np.concatenate([given[rows], *([] if found is None else [found[detections]])])
        asked, *responses = map(self._pieces, words)
        queries, replies = zip(*self._embedder.embed([(asked, r) for r in responses]), strict=True)
        scores = self.model.score(
            _stored(table),
            [*map(_stored, queries)],
            [torch.tensor(tags[0])] * len(options),
            [*map(_stored, replies)],
            [*map(torch.tensor, tags[1:])],
        )
        if scores.isnan().any():
            raise InputError("The model scored NaN. Its weights are damaged; use another one.")
        return sorted(map(Choice, options, scores.tolist()), key=lambda choice: -choice.score)

    def _scene(self, picture: Picture, boxes: ArrayLike, objects: Sequence[str]) -> Scene:
        image, corners = load_image(picture), numbers("boxes", boxes)
        if corners.shape != (len(objects), 4) and (objects or corners.size):
            raise InputError(
                f"boxes has shape {list(corners.shape)}. Give x1, y1, x2, y2 in pixels for each of "
                f"the {len(objects)} objects."
            )
        corners = corners.reshape(-1, 4)
        check_boxes(corners, image.shape[1], image.shape[0])
        if self._detector is None:
            return Scene(image, corners, ())
        found, labels = confident(self._detector, self._detector.detect(picture), self._min_score)
        return Scene(image, corners, (), np.array(found, np.float32).reshape(-1, 4), labels)

    def _pieces(self, words: list[str]) -> Pieces:
        ids, offsets = self._embedder.tokenizer.encode(words)
        return ids, np.diff(offsets)


def _tokens(text: str, objects: Sequence[str]) -> Sentence:
    found = TOKEN.finditer(text) if isinstance(text, str) else ()
    tokens: Sentence = [[*map(int, one[1].split(","))] if one[1] else one[0] for one in found]
    if not tokens:
        raise InputError(f"Expected some text, got {text!r}.")
    check_tags(tokens, objects)
    return tokens


def _stored(values: np.ndarray) -> Tensor:
    """Rounded as shards hold them."""
    return torch.from_numpy(values).half().float()
