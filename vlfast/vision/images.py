"""Image files: finding them by id or by name, and decoding them as a viewer shows them."""

import filecmp
import functools
import io
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlfast.data.files.documents import listing, parse_image_id, walk
from vlfast.errors import InputError
from vlfast.extras import needs_extra

with needs_extra("vision", "Reading images"):
    from PIL import Image, ImageOps

DECODERS = min(os.cpu_count() or 1, 16)  # threads: decoding releases the GIL
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
DAMAGED = OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError
_GIVEN = (
    threading.Lock()
)  # Pillow decodes an opened image at its first use, which threads may share


class Packed(io.BytesIO):
    """An image file's content, out of an archive."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self._name = name

    def __repr__(self) -> str:
        return self._name


Picture = Path | Image.Image  # as users give one
Decodable = Picture | Packed


def load_image(picture: Decodable) -> NDArray[np.uint8]:
    """`upright_rgb`, as [height, width, 3]."""
    return np.asarray(upright_rgb(picture))


def decodes(picture: Decodable) -> bool:
    """A download that was cut short shows only when it is decoded."""
    try:
        load_image(picture)
    except InputError:
        return False
    return True


def upright_rgb(picture: Decodable) -> Image.Image:
    """Turned by its EXIF tag, and white where it is transparent. A given image is not changed."""
    try:
        if isinstance(picture, Image.Image):
            if not picture.width * picture.height:
                raise ValueError("it has no pixels")
            with _GIVEN:
                upright = ImageOps.exif_transpose(picture)
            return _rgb(upright)
        with Image.open(picture) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _rgb(image)
    except DAMAGED as error:
        raise InputError(
            f"Cannot read the image {picture}: {error}. Replace it with a complete JPEG or PNG "
            "file."
        ) from None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels have 32 bits, so their range is unknown")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_images(
    folders: Sequence[Path], image_ids: Sequence[int], skip_missing: bool = False
) -> dict[int, Path]:
    """Each id's file, at any depth in the folders. A file's name ends in its id."""
    found: dict[int, str] = {}
    wanted = set(image_ids)
    for folder in folders:
        for image_id, path in _scan(folder):
            first = found.setdefault(image_id, path)
            if first != path and image_id in wanted and not filecmp.cmp(first, path, False):
                raise InputError(
                    f"Image {image_id} could be {first} or {path}, which differ. Give --images "
                    "only the folders of this split, or move one of the two."
                )
    missing = [image_id for image_id in image_ids if image_id not in found]
    if missing and (not skip_missing or len(missing) == len(image_ids)):
        raise InputError(
            f"{len(missing):,} of {len(image_ids):,} images are not in {listing(folders)}, which "
            f"hold {len(found):,} images with names like 123.jpg or "
            f"COCO_train2014_000000000123.jpg. Add their folders to --images. The missing ids: "
            f"{listing(missing)}."
        )
    return {image_id: Path(found[image_id]) for image_id in image_ids if image_id in found}


def _scan(folder: Path) -> Iterator[tuple[int, str]]:
    for path in walk(_required(folder), SUFFIXES):
        with suppress(InputError):
            yield parse_image_id(path.rpartition(os.sep)[2].rpartition(".")[0]), path


def _required(folder: Path) -> Path:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --images folders of unpacked images.")
    return folder


class Pictures:
    """The files in some folders, by the names that rows give them."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [_required(folder) for folder in folders]

    def find(self, name: str) -> Path:
        """By its path under a folder, or else by its file's name, stem or id at any depth."""
        found = [path for folder in self._folders if (path := _within(folder, name))]
        if not found:
            is_id = name.isascii() and name.isdigit() and len(name) <= 18
            keys: list[str | int] = [name, int(name)] if is_id else [name]
            found = [Path(path) for key in keys for path in self._by_name.get(key, ())]
        if not found:
            raise InputError(
                f"The image {name[:200]!r} is not in {listing(self._folders)}. Give its path under "
                "one of them, or add its folder to --images."
            )
        for other in found[1:]:
            if other != found[0] and not filecmp.cmp(found[0], other, False):
                raise InputError(
                    f"The image {name} could be {found[0]} or {other}, which differ. Give --images "
                    "one folder above both, and the rows their paths under it."
                )
        return found[0]

    @functools.cached_property
    def _by_name(self) -> dict[str | int, list[str]]:
        found: dict[str | int, list[str]] = {}
        for path in (path for folder in self._folders for path in walk(folder, SUFFIXES)):
            name = path.rpartition(os.sep)[2]
            keys: list[str | int] = [name, stem := name.rpartition(".")[0]]
            with suppress(InputError):
                keys.append(parse_image_id(stem))
            for key in keys:
                found.setdefault(key, []).append(path)
        return found


def _within(folder: Path, name: str) -> Path | None:
    """A file of rows may come from anyone, so it leads nowhere outside the folder."""
    root = Path(os.path.abspath(folder))  # noqa: PTH100  (links in the folder are the user's own)
    path = Path(os.path.normpath(root / name.replace("\\", "/")))
    with suppress(OSError, ValueError):
        return folder / path.relative_to(root) if path.is_file() else None
    return None
