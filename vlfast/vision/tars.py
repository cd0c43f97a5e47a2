"""Pictures and their captions in WebDataset tars, as img2dataset writes them.

The tars are read twice from front to back: once to check and list the samples, and once to extract.
Only text and picture members are read, and nothing in a tar chooses how it is decoded.
"""

import itertools
import os
import tarfile
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from webdataset import tariterators

from vlfast.console import progress, say
from vlfast.data.files.documents import listing, named_image_id, opened, walk
from vlfast.engine.loader import ahead
from vlfast.errors import InputError
from vlfast.vision.extraction import Extraction
from vlfast.vision.flags import RegionFlags
from vlfast.vision.images import DECODERS, SUFFIXES, Packed, decodes

CAPTION = "txt"
ENDING = bytes(2 * tarfile.BLOCKSIZE)  # of every whole tar
LAYOUT = (
    f"A sample is a picture, such as KEY.jpg, and its caption KEY.{CAPTION}, as `img2dataset "
    "--output_format webdataset --caption_col NAME` writes them."
)
NO_PICTURE, NO_CAPTION = "with no complete picture", "with no caption in UTF-8"

Sample = dict[str, Any]


class TarFeatures(Extraction):
    """The regions of each different picture that has a caption, in the tars' order."""

    def __init__(self, flags: RegionFlags, paths: Sequence[Path]) -> None:
        tars = _find(paths)
        super().__init__(flags)
        self.captions: list[str] = []
        self.caption_images = array("q")  # the id of each caption's picture
        self.skipped = Counter[str]()
        places: dict[int, tuple[int, int]] = {}
        examples: list[str] = []
        with progress("Checking samples", None, "samples") as advance:
            for tar, path in enumerate(tars):
                for number, found in enumerate(ahead(_examine, _samples(path), DECODERS)):
                    image_id, text, name = found
                    if image_id is None:
                        self.skipped[text] += 1
                        examples += [name] * (len(examples) < 3)
                    else:
                        places.setdefault(image_id, (tar, number))
                        self.captions.append(text)
                        self.caption_images.append(image_id)
                    advance()
        if self.skipped:
            counts = " and ".join(f"{count:,} {why}" for why, count in self.skipped.items())
            say(f"Skipping samples: {counts}, such as {listing(examples)}.")
        if not places:
            raise InputError(f"No sample in {listing(paths, 3)} can be used. {LAYOUT}")
        image_ids = list(places)
        self._hold(image_ids, _Pictures(tars, np.array(list(places.values()))), np.array(image_ids))


@dataclass(frozen=True)
class _Pictures:
    tars: list[Path]
    places: NDArray[np.int64]  # [pictures, 2], ascending: a tar, and a sample in it

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> "_Pictures":
        return _Pictures(self.tars, self.places[part])

    def __iter__(self) -> Iterator[Packed]:
        for tar, places in itertools.groupby(self.places, lambda place: place[0]):
            samples = enumerate(_samples(self.tars[tar]))
            for _, wanted in places:
                if not (picture := next((_picture(s) for n, s in samples if n == wanted), None)):
                    raise InputError(f"{self.tars[tar]} has just changed. Repeat the command.")
                yield picture


def _find(paths: Sequence[Path]) -> list[Path]:
    tars: dict[Path, Path] = {}
    for path in paths:
        for tar in map(Path, walk(path, (".tar",))) if path.is_dir() else [path]:
            with opened(tar) as file:  # a bad one should not wait for its turn
                if tar.suffix.lower() != ".tar":
                    raise InputError(f"{tar} is no .tar file. If it is compressed, unpack it.")
                file.seek(max(file.seek(0, os.SEEK_END) - len(ENDING), 0))
                if file.read() != ENDING:
                    raise _damaged(tar, "it is cut short")
            tars.setdefault(tar.resolve(), tar)
    if not tars:
        raise InputError(f"There are no .tar files in {listing(paths)}. {LAYOUT}")
    return list(tars.values())


def _samples(path: Path) -> Iterator[Sample]:
    """The library gets an open file, since it would run a name that starts with pipe:."""
    with path.open("rb") as file:
        members = tariterators.tar_file_iterator(file, select_files=_is_wanted)
        try:
            yield from tariterators.group_by_keys(one | {"__url__": path} for one in members)
        except (tarfile.TarError, ValueError, MemoryError) as error:
            raise _damaged(
                path, str(next(iter(error.args), "a member is too large")).partition(" @ ")[0][:200]
            ) from None
        if not _only_zeros(file):  # tarfile takes a damaged header for the end
            raise _damaged(path, "a member's header is unreadable")


def _is_wanted(name: str) -> bool:
    hidden = name.rpartition("/")[2].startswith(".")
    return not hidden and name.lower().endswith((f".{CAPTION}", *SUFFIXES))


def _only_zeros(file: IO[bytes]) -> bool:
    return not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b""))


def _damaged(path: Path, problem: str) -> InputError:
    return InputError(
        f"{path} is not a whole WebDataset tar: {problem}. Fetch it again, or move it away."
    )


def _picture(sample: Sample) -> Packed | None:
    for suffix in SUFFIXES:
        if suffix[1:] in sample:
            return Packed(sample[suffix[1:]], f"{sample['__key__']}{suffix} in {sample['__url__']}")
    return None


def _examine(sample: Sample) -> tuple[int | None, str, str]:
    """The picture's id and the caption, or None and what is wrong; and the sample's name."""
    name = f"{sample['__key__']!r} in {sample['__url__']}"
    try:
        caption = sample.get(CAPTION, b"").decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        caption = ""
    if not caption:
        return None, NO_CAPTION, name
    if not ((picture := _picture(sample)) and decodes(picture)):
        return None, NO_PICTURE, name
    return named_image_id(picture.getvalue()), caption, name
