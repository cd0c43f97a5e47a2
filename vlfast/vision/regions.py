"""Opens the regions that a sharding command's flags name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vlfast.data.features.stored import ImageFeatures, RegionSource
from vlfast.vision.flags import RegionFlags


def open_regions(
    flags: RegionFlags,
    image_ids: Sequence[int],
    skip_missing: bool = False,
    files: Mapping[int, Path] | None = None,
) -> RegionSource | None:
    """None if no flag names any regions. `skip_missing` leaves out images that have none.

    `files` are the pictures by id, where their names do not tell.
    """
    if flags.images:
        from vlfast.vision.extraction import ExtractedFeatures

        return ExtractedFeatures(flags, image_ids, skip_missing, files)
    if flags.features:
        return ImageFeatures(flags.features, image_ids, flags.feature_source, skip_missing)
    return None
