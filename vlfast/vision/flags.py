"""The sharding commands' flags for regions, which come from feature files or from images."""

import math
from dataclasses import dataclass
from pathlib import Path

from vlfast.data.sources import BOXES, DEFAULT_DETECTOR
from vlfast.engine.settings import Precision
from vlfast.errors import InputError, flag


@dataclass(frozen=True)
class RegionFlags:
    """Where the images' regions come from."""

    features: tuple[Path, ...] = ()
    """Bottom-up TSV files, LMDB folders, H5 files, or folders of .npy or .npz files."""
    feature_source: str | None = None
    """A name for the detector that made --features. Bottom-up's own TSV files, 2,048 wide, and
    the LMDBs made from them imply visual-genome; other files need a name."""
    images: tuple[Path, ...] = ()
    """Folders of images to extract regions from, in place of --features."""
    detector: str = DEFAULT_DETECTOR
    """The Hugging Face model, or the folder, that finds the regions in --images."""
    backbone: str | None = None
    """A DINOv2, ViT, CLIP or SigLIP model or folder, in place of --detector. Its patches are
    averaged over a grid of regions that covers each image."""
    boxes: int = BOXES
    """How many of the detector's surest boxes to keep, or the cells of a backbone's square grid."""
    shortest_edge: int | None = None
    """Pixels of an image's shorter side as the network sees it. By default the network's own."""
    devices: tuple[str, ...] = ()
    """Where the network runs, such as cuda:0 cuda:1. By default one GPU if there is one."""
    precision: Precision = "auto"
    """The network's. auto is bf16 on a GPU or CPU that has it, and otherwise float32."""

    @property
    def extracts(self) -> bool:
        return bool(self.images)

    def __post_init__(self) -> None:
        if self.features and self.images:
            raise InputError("--features and --images each supply the regions. Give one of them.")
        if self.feature_source and not self.features:
            raise InputError("--feature-source describes --features. Give both or neither.")
        for name in "detector", "backbone", "boxes", "shortest_edge", "devices", "precision":
            if not self.extracts and getattr(self, name) != getattr(RegionFlags, name):
                raise InputError(f"{flag(name)} applies to --images. Give those too.")
        if self.boxes < 1:
            raise InputError("--boxes must be at least 1.")
        if self.backbone and self.detector != DEFAULT_DETECTOR:
            raise InputError("--detector and --backbone each find the regions. Give one of them.")
        if self.backbone and math.isqrt(self.boxes) ** 2 != self.boxes:
            raise InputError(
                f"With --backbone, --boxes counts the cells of a square grid, so it cannot be "
                f"{self.boxes}. Give a square number, such as 16, 36 or 64."
            )
        if self.shortest_edge is not None and self.shortest_edge < 32:
            raise InputError("--shortest-edge must be at least 32.")


@dataclass(frozen=True)
class CaptionFlags(RegionFlags):
    """Where the images' regions come from."""

    webdataset: tuple[Path, ...] = ()
    """img2dataset's tars, or folders of them, in place of --captions and --images."""

    @property
    def extracts(self) -> bool:
        return bool(self.images or self.webdataset)

    def __post_init__(self) -> None:
        if self.webdataset and (self.features or self.images):
            raise InputError("--webdataset holds the pictures. Drop --features and --images.")
        super().__post_init__()
