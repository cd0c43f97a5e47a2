"""The detections that new tags point to.

Tagging needs all of them before the first shard is written, so each is added to a file as it is
made, and a repeated conversion takes them from there.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from vlfast.console import progress
from vlfast.data.journal import digests
from vlfast.vision.detector import Detector
from vlfast.vision.stream import detect_files

NOT_LABELS = ("no object", "n/a")  # COCO's numbering has gaps


class Found(msgspec.Struct, gc=False):
    origin: str  # a digest of the image's file, the detector and the threshold
    boxes: list[list[float]]
    labels: list[str]


def labels_of(detector: Detector) -> list[str]:
    return [name.strip().lower() for name in detector.class_names]


def detect(
    detector: Detector, paths: Mapping[int, Path], min_score: float, journal: Path
) -> dict[int, Found]:
    """Each image's detections, the surest first."""
    settings, names = (detector.extractor.identity, min_score), labels_of(detector)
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
            labels = [names[label] for label in new.labels]
            kept = [
                place
                for place, label in enumerate(labels)
                if new.scores[place] >= min_score and label not in NOT_LABELS
            ]
            boxes = np.asarray(new.regions.boxes)[kept].tolist()
            known[origins[number]] = found = Found(
                origins[number], boxes, [labels[k] for k in kept]
            )
            file.write(b"\n" + msgspec.json.encode(found))
            advance()
    return {number: known[origin] for number, origin in origins.items()}
