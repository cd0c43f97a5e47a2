"""What `shard vcr --images` adds to a conversion."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from vlfast.console import say
from vlfast.data.journal import PerSample
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.vcr.annotations import Question
from vlfast.vcr.cnn.config import CANVAS
from vlfast.vcr.cnn.extraction import Extraction, Scene
from vlfast.vcr.cnn.image_folder import ImageFiles
from vlfast.vcr.cnn.weights import load_resnet
from vlfast.vcr.prepare.detector import NOT_LABELS, Found, detect, labels_of
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.samples import Images
from vlfast.vcr.tags.new_tags import images_that_could_match
from vlfast.vision.detector import Detector

MOST_THREADS = 16  # that decode and resize


class FromImages:
    """Making one checks the files and the models, and the methods do the long work."""

    def __init__(self, given: VcrInputs, questions: Sequence[Question]) -> None:
        assert given.images is not None
        self._given, self._questions = given, questions
        self._device = device = choose_device(given.device)
        self._files = ImageFiles(given.images, given.annotations, questions, given.store_images)
        self._resnet = load_resnet(given.resnet_weights)
        self._detector = None
        if not given.no_new_tags:
            self._detector = Detector(given.detector, device, compute_dtype("auto", device))
        self._found: dict[int, Found] = {}

    def labels(self) -> dict[int, list[str]] | None:
        """Runs the detector, if there is one, and gives each image's labels."""
        if self._detector is None:
            return None
        given, paths = self._given, self._files.paths
        known = [label for label in labels_of(self._detector) if label not in NOT_LABELS]
        needed = images_that_could_match(self._questions, known, given.relaxed_matching)
        say(f"{len(needed):,} of {len(paths):,} images have a word that the detector could ground.")
        chosen = {number: path for number, path in paths.items() if number in needed}
        self._found = detect(self._detector, chosen, given.min_score, given.detections_journal)
        return {number: self._found[number].labels if number in needed else [] for number in paths}

    def images(self, threads: ExitStack) -> Images:
        given, files, device = self._given, self._files, self._device
        workers = min(os.cpu_count() or 1, MOST_THREADS)
        extraction = Extraction(
            self._resnet, list(files.paths), self._load, CANVAS, given.store_images, device, workers
        )
        tags = self._detector and f"{self._detector.extractor.identity}-over{given.min_score:g}"
        inputs = {"detector": tags, "images": PerSample(files.stamps)}
        return extraction.images(threads, {"detector": tags}, inputs)

    def _load(self, number: int) -> Scene:
        scene = self._files.load(number)
        if (found := self._found.get(number)) is None:
            return scene
        boxes = np.array(found.boxes, np.float32).reshape(-1, 4)
        return replace(scene, detections=boxes, labels=found.labels)
