"""Where tokens and features come from, by the names that manifests and checkpoints record."""

import re
from dataclasses import dataclass

DEFAULT_TEXT_ENCODER = "google-bert/bert-base-uncased"
DEFAULT_DETECTOR = "facebook/detr-resnet-50"
BOXES = 36  # an image, as in the published features
VISUAL_GENOME = "visual-genome"  # the detector behind bottom-up TSVs and released checkpoints
VISUAL_GENOME_WIDTH = 2048
VISUAL_GENOME_CLASSES = 1600  # without the background
RELEASED_EMBEDDINGS = "released-bert-da"  # R2C's H5 files, behind the released VCR checkpoints
DETECTED, POOLED = "extracted", "pooled"  # regions from a detector, and from a backbone's grid


@dataclass(frozen=True)
class Extractor:
    """What decides the features that --images gives. As text it is their feature source."""

    digest: str  # of the network's weights and preprocessing
    boxes: int
    shortest_edge: int
    detector: str  # the hub name or folder that it was loaded from
    kind: str = DETECTED

    @property
    def identity(self) -> str:
        """The same wherever the network lies."""
        return f"{self.kind}-{self.digest}-{self.boxes}boxes-{self.shortest_edge}px"

    def __str__(self) -> str:
        return f"{self.identity} ({self.detector})"

    @classmethod
    def parse(cls, source: str | None) -> "Extractor | None":
        match = re.fullmatch(
            rf"({DETECTED}|{POOLED})-(\w+)-(\d+)boxes-(\d+)px \((.+)\)", source or ""
        )
        return cls(match[2], int(match[3]), int(match[4]), match[5], match[1]) if match else None


def source_identity(source: str | None) -> str | None:
    """What two feature sources must share to mean the same features."""
    extractor = Extractor.parse(source)
    return extractor.identity if extractor else source
