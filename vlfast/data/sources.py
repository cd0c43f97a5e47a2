"""Where tokens and features come from, by the names that manifests and checkpoints record."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vlfast.engine.settings import Precision
from vlfast.errors import InputError

if TYPE_CHECKING:
    from vlfast.data.features import RegionSource

DEFAULT_TEXT_ENCODER = "google-bert/bert-base-uncased"
DEFAULT_DETECTOR = "facebook/detr-resnet-50"
BOXES = 36  # an image, as in the published features
VISUAL_GENOME = "visual-genome"  # the detector behind bottom-up TSVs and released checkpoints
RELEASED_EMBEDDINGS = "released-bert-da"  # R2C's H5 files, behind the released VCR checkpoints


@dataclass(frozen=True)
class Extractor:
    """What decides the features that --images gives. As text it is their feature source."""

    digest: str  # of the detector's weights and preprocessing
    boxes: int
    shortest_edge: int
    detector: str  # the hub name or folder that it was loaded from

    @property
    def identity(self) -> str:
        """The same wherever the detector lies."""
        return f"extracted-{self.digest}-{self.boxes}boxes-{self.shortest_edge}px"

    def __str__(self) -> str:
        return f"{self.identity} ({self.detector})"

    @classmethod
    def parse(cls, source: str | None) -> "Extractor | None":
        match = re.fullmatch(r"extracted-(\w+)-(\d+)boxes-(\d+)px \((.+)\)", source or "")
        return cls(match[1], int(match[2]), int(match[3]), match[4]) if match else None


def source_identity(source: str | None) -> str | None:
    """What two feature sources must share to mean the same features."""
    extractor = Extractor.parse(source)
    return extractor.identity if extractor else source


@dataclass(frozen=True)
class RegionFlags:
    """Where the images' regions come from."""

    features: tuple[Path, ...] = ()
    """Bottom-up TSV files, LMDB folders, H5 files, or folders of .npy or .npz files."""
    feature_source: str | None = None
    """A name for the detector that made --features. Bottom-up TSV files and the LMDBs made from
    them imply visual-genome; other formats need a name."""
    images: tuple[Path, ...] = ()
    """Folders of images, named by id, to extract regions from in place of --features."""
    detector: str = DEFAULT_DETECTOR
    """The Hugging Face model, or the folder, that finds the regions in --images."""
    boxes: int = BOXES
    """How many of the detector's surest boxes to keep."""
    shortest_edge: int | None = None
    """Pixels of an image's shorter side as the detector sees it. By default the detector's own."""
    devices: tuple[str, ...] = ()
    """Where the detector runs, such as cuda:0 cuda:1. By default one GPU if there is one."""
    precision: Precision = "auto"
    """The detector's. auto is bf16 on a GPU that has it, and otherwise float32."""

    def __post_init__(self) -> None:
        if self.features and self.images:
            raise InputError("--features and --images each supply the regions. Give one of them.")
        if self.feature_source and not self.features:
            raise InputError("--feature-source describes --features. Give both or neither.")
        for name in "detector", "boxes", "shortest_edge", "devices", "precision":
            if not self.images and getattr(self, name) != getattr(RegionFlags, name):
                raise InputError(f"--{name.replace('_', '-')} applies to --images. Give those too.")
        if self.boxes < 1:
            raise InputError("--boxes must be at least 1.")
        if self.shortest_edge is not None and self.shortest_edge < 32:
            raise InputError("--shortest-edge must be at least 32.")

    def open(self, image_ids: Sequence[int], skip_missing: bool = False) -> "RegionSource | None":
        """None if no flag names any regions. `skip_missing` leaves out images that have none."""
        if self.images:
            from vlfast.vision.extraction import ExtractedFeatures

            return ExtractedFeatures(self, image_ids, skip_missing)
        if self.features:
            from vlfast.data.features import ImageFeatures

            return ImageFeatures(self.features, image_ids, self.feature_source, skip_missing)
        return None
