"""The stored regions of a list of images, from feature files."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from vlfast.data.files import listing
from vlfast.data.regions import half_precision, region_rows
from vlfast.data.sources import VISUAL_GENOME
from vlfast.data.tsv import BottomUpTsv
from vlfast.errors import InputError

Members = dict[str, NDArray[Any]]


class RegionSource(Protocol):
    """The regions of a list of images, none of which is missing."""

    feature_source: str  # the name that manifests and checkpoints record
    inputs: dict[str, Any]  # what decides the values, for `SplitWriter.resume`

    def starting_at(self, start: int) -> Iterator[Members]:
        """The members of each image from the list's `start`th on, in order."""


class ImageFeatures:
    """Checks at once that every image has features, then yields their members in order."""

    def __init__(
        self, paths: Sequence[Path], image_ids: Sequence[int], feature_source: str | None = None
    ) -> None:
        self.feature_source = feature_source or VISUAL_GENOME
        self.inputs: dict[str, Any] = {"--features": paths, "--feature-source": self.feature_source}
        self._source = source = BottomUpTsv(paths)
        self._image_ids = image_ids
        missing = [image_id for image_id in image_ids if image_id not in source]
        if missing:
            raise InputError(
                f"{len(missing):,} of {len(image_ids):,} images have no features in "
                f"{listing(paths)}, which hold {len(source):,} images. Add the files that hold "
                f"them to --features. The missing ids: {listing(missing)}."
            )
        for image_id in image_ids:
            source.check_repeats(image_id)

    def __iter__(self) -> Iterator[Members]:
        return self.starting_at(0)

    def starting_at(self, start: int) -> Iterator[Members]:
        """Skips the images before `start`, except that the first still sets the widths."""
        image_ids = self._image_ids[start:]
        expected = _widths(self._read(self._image_ids[0])) if start else None
        for image_id, members in zip(image_ids, self._read_ahead(image_ids), strict=True):
            widths = _widths(members)
            expected = expected or widths
            if widths != expected:
                raise InputError(
                    f"{self._source.where(image_id)} has {widths} a region, but "
                    f"{self._source.where(self._image_ids[0])} has {expected}. Use complete "
                    "files from one detector."
                )
            yield members

    def _read_ahead(self, image_ids: Sequence[int]) -> Iterator[Members]:
        threads = min(os.cpu_count() or 1, 8)  # reading, base64 and casts release the GIL
        pending: deque[Future[Members]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for image_id in image_ids:
                pending.append(pool.submit(self._read, image_id))
                if len(pending) > 4 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _read(self, image_id: int) -> Members:
        try:
            return half_precision(region_rows(self._source.read(image_id)))
        except InputError as error:
            raise InputError(f"{self._source.where(image_id)}: {error}") from None


def _widths(members: Members) -> str:
    return " and ".join(
        f"{members[name].shape[1]} {name}" for name in ("features", "classes") if name in members
    )
