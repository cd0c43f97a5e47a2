"""What `shard vcr --images` adds to a conversion: features, and the detections for new tags."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from vlfast.console import progress, say
from vlfast.data.journal import PerSample, digests
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.vcr.annotations import Question
from vlfast.vcr.cnn.config import CANVAS
from vlfast.vcr.cnn.extraction import Extraction, Scene
from vlfast.vcr.cnn.image_folder import ImageFiles
from vlfast.vcr.cnn.weights import load_resnet
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.samples import Images
from vlfast.vcr.tags.new_tags import images_that_could_match
from vlfast.vision.detector import Detector
from vlfast.vision.finder import Detections
from vlfast.vision.stream import detect_files

MOST_THREADS = 16  # that decode and resize
NOT_LABELS = ("no object", "n/a")  # COCO's numbering has gaps


class Found(msgspec.Struct, gc=False):
    origin: str  # a digest of the image's file, the detector and the threshold
    boxes: list[list[float]]
    labels: list[str]


def labels_of(detector: Detector) -> list[str]:
    return [name.strip().lower() for name in detector.class_names]


def confident(
    detector: Detector, found: Detections, min_score: float
) -> tuple[list[list[float]], list[str]]:
    """The boxes and labels that new tags may point to."""
    names = labels_of(detector)
    labels = [names[label] for label in found.labels]
    kept = [
        place
        for place, label in enumerate(labels)
        if found.scores[place] >= min_score and label not in NOT_LABELS
    ]
    return np.asarray(found.regions.boxes)[kept].tolist(), [labels[place] for place in kept]


def tag_source(detector: Detector, min_score: float) -> str:
    """What manifests and checkpoints record of the detections."""
    return f"{detector.extractor.identity}-over{min_score:g}"


def detect(
    detector: Detector, paths: Mapping[int, Path], min_score: float, journal: Path
) -> dict[int, Found]:
    """Each image's detections, the surest first.

    Tagging needs all of them before the first shard is written, so each is added to the journal as
    it is made, and a repeated conversion takes them from there.
    """
    settings = detector.extractor.identity, min_score
    origins = {number: digests({"": (path, settings)})[""] for number, path in paths.items()}
    known = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # torn by a kill
            found = msgspec.json.decode(line, type=Found)
            known[found.origin] = found
    left = [number for number, origin in origins.items() if origin not in known]
    with (
        journal.open("ab", buffering=0) as file,
        progress("Detecting", len(paths), "images", len(paths) - len(left)) as advance,
    ):
        for number, new in zip(left, detect_files(detector, [paths[n] for n in left]), strict=True):
            found = Found(origins[number], *confident(detector, new, min_score))
            known[found.origin] = found
            file.write(b"\n" + msgspec.json.encode(found))
            advance()
    return {number: known[origin] for number, origin in origins.items()}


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
        tags = self._detector and tag_source(self._detector, given.min_score)
        inputs = {"detector": tags, "images": PerSample(files.stamps)}
        return extraction.images(threads, {"detector": tags}, inputs)

    def _load(self, number: int) -> Scene:
        scene = self._files.load(number)
        if (found := self._found.get(number)) is None:
            return scene
        boxes = np.array(found.boxes, np.float32).reshape(-1, 4)
        return replace(scene, detections=boxes, labels=found.labels)
