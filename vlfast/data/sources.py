"""Where tokens and features come from, by the names that manifests and checkpoints record."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vlfast.errors import InputError

if TYPE_CHECKING:
    from vlfast.data.features import RegionSource

DEFAULT_TEXT_ENCODER = "google-bert/bert-base-uncased"
VISUAL_GENOME = "visual-genome"  # the detector behind bottom-up TSVs and released checkpoints
RELEASED_EMBEDDINGS = "released-bert-da"  # R2C's H5 files, behind the released VCR checkpoints


@dataclass(frozen=True)
class RegionFlags:
    """Where the images' regions come from."""

    features: tuple[Path, ...] = ()
    """Bottom-up TSV files, LMDB folders, H5 files, or folders of .npy or .npz files."""
    feature_source: str | None = None
    """A name for the detector that made --features, if not visual-genome."""

    def __post_init__(self) -> None:
        if self.feature_source and not self.features:
            raise InputError("--feature-source describes --features. Give both or neither.")

    def open(self, image_ids: Sequence[int]) -> "RegionSource | None":
        """None if no flag names any regions."""
        if not self.features:
            return None
        from vlfast.data.features import ImageFeatures

        return ImageFeatures(self.features, image_ids, self.feature_source)
