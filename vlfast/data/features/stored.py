"""The stored regions of a list of images, from feature files."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.features import lmdb, npy
from vlfast.data.features.base import Reader, examine
from vlfast.data.features.h5 import H5
from vlfast.data.features.regions import (
    NO_BOXES,
    NO_SIZES,
    Regions,
    half_precision,
    numbers,
    region_rows,
)
from vlfast.data.features.tsv import BottomUpTsv
from vlfast.data.files.documents import NAMED_IMAGES, any_image_id, listing
from vlfast.data.sources import VISUAL_GENOME, VISUAL_GENOME_WIDTH
from vlfast.data.workers import in_order
from vlfast.errors import InputError

Members = dict[str, NDArray[Any]]
IMAGES_AT_ONCE = 16  # that a worker process reads
PLACING = {
    NO_BOXES: "has no boxes, so every region gets the whole image's",
    NO_SIZES: "has no image sizes, so each image is taken to end where its boxes do",
}
FORMATS = (
    "--features takes bottom-up TSV files, H5 files, LMDB folders, and folders of those or of one "
    ".npy or .npz file an image. Unpack an archive first."
)
READERS: dict[str, type[Reader[Any]]] = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), H5),
    **dict.fromkeys((".mdb", ".lmdb"), lmdb.Lmdb),
    **dict.fromkeys(npy.SUFFIXES, npy.NumpyFiles),
}
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z")
HOLDS_MANY = re.compile(r"[^.].*\.(tsv(\.\d+)?|h5|hdf5?|lmdb)", re.IGNORECASE)


class RegionSource(Protocol):
    """The regions of a list of images, none of which is missing."""

    image_ids: Sequence[int]  # those asked for, less any that were skipped
    feature_source: str  # the name that manifests and checkpoints record
    inputs: dict[str, Any]  # what decides the values, for `SplitWriter.resume`

    def starting_at(self, start: int) -> Iterator[Members]:
        """The members of each image from the list's `start`th on, in order."""


class _Entry(NamedTuple):
    image_id: int
    reader: Reader[Any]
    place: Any

    def __str__(self) -> str:
        return f"{self.reader.where(self.place)} (image {self.image_id})"

    @contextmanager
    def named(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            raise InputError(f"{self}: {error}") from None

    def read(self) -> Regions:
        with self.named():
            return self.reader.read(self.place)

    def is_bottom_up(self) -> bool:
        with self.named():
            return examine(self.reader.record(self.place))


class ImageFeatures:
    """Checks at once that every image has features, then yields their members in order."""

    def __init__(
        self,
        paths: Sequence[Path],
        image_ids: Sequence[int],
        feature_source: str | None = None,
        skip_missing: bool = False,
    ) -> None:
        self._entries = _find(paths, image_ids, skip_missing)
        self.image_ids: Sequence[int] = [entry.image_id for entry in self._entries]
        by_reader: dict[Reader[Any], list[_Entry]] = {}
        for entry in self._entries:
            by_reader.setdefault(entry.reader, []).append(entry)
        unknown = [r.path for r, used in by_reader.items() if not used[0].is_bottom_up()]
        self.feature_source = feature_source or VISUAL_GENOME
        self._placing_given = self.feature_source.endswith(tuple(PLACING))
        first = self._entries[0]
        lacks = "" if self._placing_given else first.read().lacks
        self.feature_source += lacks
        self._layout = self._convert(first)[1]
        for entries in by_reader.values():  # a file of another kind should not wait for its turn
            self._read(entries[0])
        if unknown and not feature_source:  # after the faults that no name would mend
            raise InputError(
                f"Nothing in {listing(unknown, 3)} tells which detector made the features: only "
                f"TSV or LMDB records with bottom-up's own fields and {VISUAL_GENOME_WIDTH:,} "
                "values a region do. Name it with --feature-source, the same for every split. Use "
                f"{VISUAL_GENOME} only for those of Anderson et al.'s bottom-up-attention "
                "ResNet-101, which the released checkpoints need."
            )
        if lacks:
            say(f"{first.reader.path} {PLACING[lacks]}. The source is {self.feature_source}.")
        self.inputs: dict[str, Any] = {
            "--features": [r.stamp([e.place for e in used]) for r, used in by_reader.items()],
            "--feature-source": self.feature_source,
        }

    def __iter__(self) -> Iterator[Members]:
        return self.starting_at(0)

    def starting_at(self, start: int) -> Iterator[Members]:
        return in_order(self.read, range(start, len(self._entries)), IMAGES_AT_ONCE)

    def read(self, number: int) -> Members:
        """Of that image in the list, in any process."""
        return self._read(self._entries[number])

    def _read(self, entry: _Entry) -> Members:
        members, layout = self._convert(entry)
        if layout != self._layout:
            raise InputError(
                f"{entry} has {layout}, but {self._entries[0]} has {self._layout}. Use complete "
                "files from one detector."
            )
        return members

    def _convert(self, entry: _Entry) -> tuple[Members, str]:
        """The members, and in words what all images must have in common."""
        regions = entry.read()
        with entry.named():
            members = half_precision(region_rows(regions, self.feature_source))
        names = [name for name in ("features", "classes") if name in members]
        layout = " and ".join(f"{members[name].shape[1]} {name}" for name in names) + " a region"
        if regions.lacks and not self._placing_given:
            layout += f" ({regions.lacks[1:].replace('-', ' ')})"
        return members, layout


def _find(paths: Sequence[Path], image_ids: Sequence[int], skip_missing: bool) -> list[_Entry]:
    """Overlapping files may repeat an image, as long as they agree on it."""
    wanted, held = set(image_ids), 0
    by_name = max(wanted, default=0) >= NAMED_IMAGES
    found: dict[int, _Entry] = {}
    repeats: dict[int, list[_Entry]] = {}
    for reader in _open_readers(paths):
        if by_name:  # otherwise a name without a number shows that the file is of another kind
            reader.image_id = any_image_id
        for image_id, place in reader.scan():
            held += 1
            if image_id in wanted:
                entry = _Entry(image_id, reader, place)
                if found.setdefault(image_id, entry) is not entry:
                    repeats.setdefault(image_id, [found[image_id]]).append(entry)
    if not held:
        raise InputError(f"There are no features in {listing(paths)}. {FORMATS}")
    missing = [image_id for image_id in dict.fromkeys(image_ids) if image_id not in found]
    if not found or (missing and not skip_missing):
        raise InputError(
            f"{len(missing):,} of {len(wanted):,} images have no features in "
            f"{listing(paths)}, which hold {held:,} images. Add the files that hold "
            f"them to --features. The missing ids: {listing(missing)}."
        )
    found |= {image_id: _whole_copy(copies) for image_id, copies in repeats.items()}
    return [found[image_id] for image_id in image_ids if image_id in found]


def _whole_copy(copies: list[_Entry]) -> _Entry:
    """Published files have lines that a killed writer cut short, beside whole ones."""
    readable, errors = [], []
    for entry in copies:
        try:
            with entry.named():
                readable.append((entry, _values(entry.reader.read(entry.place))))
        except InputError as error:
            errors.append(error)
    if not readable:
        raise errors[0]
    whole, values = max(readable, key=lambda copy: len(copy[1]))
    for entry, own in readable:
        if not values.startswith(own):  # a cut may leave whole rows, of a smaller width
            raise InputError(
                f"There are different features in {whole} and in {entry}. Remove one of them."
            )
    complete = [entry for entry, own in readable if len(own) == len(values)]
    if cut := [entry for entry in copies if entry not in complete]:
        say(f"Skipping {listing(cut)}, cut short or damaged. A whole copy is in {whole}.")
    return whole


def _values(regions: Regions) -> bytes:
    """In the order of a TSV's line."""
    fields = regions.width, regions.height, regions.boxes, regions.features, regions.classes
    return b"".join(numbers("values", field).tobytes() for field in fields if field is not None)


def _open_readers(paths: Sequence[Path]) -> list[Reader[Any]]:
    """A file that two paths lead to is read once."""
    return list({r.path.resolve(): r for path in paths for r in _readers(path)}.values())


def _readers(path: Path) -> Iterator[Reader[Any]]:
    """The readers that a user's path calls for."""
    if path.is_file():
        if path.suffix.lower() in ARCHIVES:
            raise InputError(f"{path} is an archive. {FORMATS}")
        yield READERS.get(path.suffix.lower(), BottomUpTsv)(path)
    elif (path / lmdb.DATA).is_file():
        yield lmdb.Lmdb(path / lmdb.DATA)
    else:
        if path.is_dir():
            yield npy.NumpyFiles(path)
            inside = path.iterdir()
        else:  # NAME.tsv stands for its parts, NAME.tsv.0 and on
            inside = path.parent.glob(f"{glob.escape(path.name)}.[0-9]*")
        parts = sorted(part for part in inside if HOLDS_MANY.fullmatch(part.name))
        if not (parts or path.is_dir()):
            raise InputError(f"{path} is not a file or a folder. {FORMATS}")
        for part in parts:
            yield from _readers(part)
