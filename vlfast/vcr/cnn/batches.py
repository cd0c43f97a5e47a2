"""What the variants with a CNN read beside an item's words: its objects' classes and its image."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.errors import InputError
from vlfast.vcr.batches import Batch, ItemReader
from vlfast.vcr.cnn.config import COCO
from vlfast.vcr.cnn.network import Scenes
from vlfast.vcr.cnn.pictures import Picture, stack
from vlfast.vcr.model import Model
from vlfast.vcr.model_inputs import Inputs, starts

NO_CLASS = -100  # of new tags and filler; cross_entropy ignores it
SCORED_TOGETHER = 96  # items, as in training: a trunk with batch statistics depends on it
ROWS_A_PICTURE = 512  # what a picture counts for against --max-rows


@dataclass(frozen=True)
class CnnBatch:
    words: Batch
    classes: Tensor | None  # [rows], for the class embedding and the auxiliary loss
    scenes: Scenes | None  # None if the features are precomputed
    order: Tensor | None  # [rows]: each one's box in `scenes`


class CnnReader:
    def __init__(self, reader: ItemReader) -> None:
        self.reader, self.split, config = reader, reader.split, reader.config
        self.cnn = config.cnn
        self._classes = None
        if config.predicts_classes or (self.cnn and self.cnn.masks):
            self._classes = self._read_classes()
        self._first_classes = starts(self.split.rows("features"))

    def groups(self, items: Indices, max_rows: int | None) -> list[Indices]:
        """The batches in which to score."""
        assert self.cnn
        size = SCORED_TOGETHER
        if max_rows and self.cnn.trunk_norm != "batch":
            size = max(max_rows // ROWS_A_PICTURE, 1)
        return np.split(items, np.arange(size, len(items), size))

    def batch(
        self,
        items: Indices,
        words: Batch | None = None,
        shifts: NDArray[np.floating] | None = None,
    ) -> CnnBatch:
        """On the host, on any thread. Training gives each item's picture its `shifts`."""
        words = words or self.reader.batch(items)
        rows, counts = self.reader.table_rows(items)
        samples = self.reader.table["sample"][items]
        classes = None
        if self._classes is not None:
            found = self._classes[np.repeat(self._first_classes[samples], counts) + rows]
            classes = torch.full((len(words.rows),), NO_CLASS)
            classes[: len(found)] = torch.from_numpy(found)
        if self.cnn is None:
            return CnnBatch(words, classes, None, None)

        places = np.arange(len(items))
        if shifts is None and self.cnn.trunk_norm != "batch":  # items can then share the work
            samples, places = np.unique(samples, return_inverse=True)
        pairs = np.stack([np.repeat(places, counts), rows], 1)
        pairs, order = np.unique(pairs, axis=0, return_inverse=True)
        boxes = np.split(pairs[:, 1], np.flatnonzero(np.diff(pairs[:, 0])) + 1)
        read, chosen = self.split.read, list(zip(samples, boxes, strict=True))
        pictures = [Picture.decode(read(s, "jpeg"), read(s, "boxes")[at]) for s, at in chosen]
        scenes = stack(pictures, self.split.manifest.details["canvas"], shifts)
        if self.cnn.masks:
            masks = np.concatenate([read(sample, "masks")[at] for sample, at in chosen])
            scenes = replace(scenes, masks=torch.from_numpy(masks))
        return CnnBatch(words, classes, scenes, torch.from_numpy(order.ravel()))

    def inputs(self, model: Model, batch: CnnBatch) -> tuple[Inputs, Tensor]:
        """On the device: what the head reads, and the objects' features without their classes."""
        inputs = self.reader.inputs(batch.words)
        compute, precise = model.dtypes
        if model.cnn is None:
            return inputs, inputs.objects.to(precise)
        assert batch.order is not None
        features = model.cnn(batch.scenes, compute).index_select(0, batch.order)
        objects = (
            features if batch.classes is None else model.cnn.with_classes(features, batch.classes)
        )
        return replace(inputs, objects=objects), features

    def _read_classes(self) -> NDArray[np.int8]:
        """The class of every row of every sample's features."""
        split, numbers = self.split, {name: number for number, name in enumerate(COCO, 1)}
        classes: list[int] = []
        for sample, rows in enumerate(split.rows("features").tolist()):
            question = split.read_json(sample)["questions"][0]
            names = [name.replace(" ", "") for name in question["objects"]]
            if unknown := [name for name in names if name not in numbers]:
                raise InputError(
                    f"In {split.folder}, question {question['annot_id']} has the object "
                    f"{unknown[0]!r}, but this variant knows only COCO's 80 classes. Rename it and "
                    "shard again, or train a variant without --class-predictor and --masks."
                )
            classes += [0, *map(numbers.__getitem__, names), *[NO_CLASS] * (rows - 1 - len(names))]
        return np.array(classes, np.int8)
