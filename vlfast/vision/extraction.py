"""The stored regions of a list of images, from a detector or a backbone on some devices."""

import itertools
import multiprocessing
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from vlfast.console import progress, say
from vlfast.data.features.regions import half_precision, region_rows
from vlfast.data.features.stored import Members
from vlfast.data.files.documents import listing
from vlfast.data.journal import PerSample, digests
from vlfast.data.sources import POOLED, Extractor
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.engine.loader import ahead
from vlfast.errors import InputError
from vlfast.vision.backbone import Backbone
from vlfast.vision.detector import Detector
from vlfast.vision.finder import Detections, Finder
from vlfast.vision.flags import RegionFlags
from vlfast.vision.images import DECODERS, Decodable, Picture, decodes, find_images, load_image
from vlfast.vision.stream import PATIENCE, detect_files

START_METHOD = "spawn"  # a forked process cannot use CUDA


class PictureList(Protocol):
    """As much of a list as the pictures in an archive can be. It must pickle."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> "PictureList": ...

    def __iter__(self) -> Iterator[Decodable]: ...


class Extraction:
    """Yields the members of the pictures that a subclass finds, in order."""

    def __init__(self, flags: RegionFlags) -> None:
        self._flags = flags
        self._devices = [choose_device(name) for name in flags.devices or [None]]
        # With several devices this copy only identifies the weights.
        self._finder = _finder(flags, "cpu" if len(self._devices) > 1 else self._devices[0])

    def _hold(self, image_ids: Sequence[int], pictures: PictureList, stamps: NDArray[Any]) -> None:
        """A picture's row of `stamps` changes whenever it does."""
        self.image_ids, self._pictures = image_ids, pictures
        extractor = self._finder.extractor
        self.feature_source = str(extractor)
        self.inputs: dict[str, Any] = {"detector": extractor.identity, "images": PerSample(stamps)}

    def starting_at(self, start: int) -> Iterator[Members]:
        pictures = self._pictures[start:]
        say(f"Extracting {len(pictures):,} images on {', '.join(map(str, self._devices))}.")
        if len(self._devices) == 1:
            yield from extract(self._finder, pictures)
            return
        # A process a device, since one interpreter cannot keep several GPUs busy. The loader
        # takes from each in turn, which restores the order, and ends them when this one ends.
        for members in DataLoader(
            _Shares(self._flags, self._devices, pictures),
            batch_size=None,
            num_workers=len(self._devices),
            collate_fn=_unchanged,
            multiprocessing_context=START_METHOD,
            prefetch_factor=PATIENCE,
        ):
            if isinstance(members, InputError):
                raise members
            yield members


class ExtractedFeatures(Extraction):
    """Checks at once that every image has a file."""

    def __init__(
        self,
        flags: RegionFlags,
        image_ids: Sequence[int],
        skip_missing: bool = False,
        files: Mapping[int, Path] | None = None,
    ) -> None:
        files = files or find_images(flags.images, image_ids, skip_missing)
        super().__init__(flags)
        if skip_missing:
            files = _readable(files)
            image_ids = [image_id for image_id in image_ids if image_id in files]
        paths = [files[image_id] for image_id in image_ids]
        stamps = np.array([(s.st_size, s.st_mtime_ns) for s in map(Path.stat, paths)])
        self._hold(image_ids, paths, stamps)


class SingleImages:
    """The rows that sharding would store for an image, for a model that was trained on them."""

    def __init__(
        self, expected: Extractor, name: str | Path | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        name = str(name or expected.detector)
        kind, role = (Backbone, "backbone") if expected.kind == POOLED else (Detector, "detector")
        remedy = (
            f"The model was trained on {expected}. Give Ranker.from_checkpoint that {role}'s "
            "hub name or folder as detector=."
        )
        try:
            self.finder: Finder = kind(name, device, dtype, expected.boxes, expected.shortest_edge)
        except InputError as error:
            raise InputError(f"{error}\n{remedy}") from None
        if self.finder.extractor.identity != expected.identity:
            raise InputError(f"{name} has other weights or preprocessing. {remedy}")
        self._last: tuple[Any, Members] = None, {}  # every round of a dialog has the same image

    def rows(self, picture: Picture) -> tuple[NDArray[Any], NDArray[Any]]:
        """Features and boxes, with the whole-image row first."""
        stamp, (last_stamp, members) = _stamp(picture), self._last
        if stamp != last_stamp:
            members = stored_members(self.finder.detect(picture), picture)
            self._last = stamp, members
        return members["features"], members["boxes"]


def extract(finder: Finder, pictures: Iterable[Decodable]) -> Iterator[Members]:
    named, read = itertools.tee(pictures)
    for picture, found in zip(named, detect_files(finder, read), strict=True):
        yield stored_members(found, picture)


def stored_members(found: Detections, picture: Decodable) -> Members:
    pooled = found.regions.classes is None
    try:
        members = half_precision(region_rows(found.regions))
    except InputError as error:
        role = "backbone" if pooled else "detector"
        raise InputError(f"The {role} failed on {picture}. {error}") from None
    if pooled:
        return members
    return members | {"labels": np.append(0, found.labels).astype(np.int32)}


def _stamp(picture: Picture) -> Any:
    """What changes with a picture's content."""
    if isinstance(picture, Path):
        return digests({"image": picture})
    pixels = load_image(picture)
    return pixels.shape, pixels.tobytes()


def _readable(files: Mapping[int, Path]) -> dict[int, Path]:
    """Without failed downloads."""
    good, bad = {}, []
    with progress("Checking images", len(files), "images") as advance:
        verdicts = ahead(decodes, files.values(), DECODERS)
        for (image_id, path), readable in zip(files.items(), verdicts, strict=True):
            if readable:
                good[image_id] = path
            else:
                bad.append(path)
            advance()
    if not good:
        raise InputError(f"No file is a complete image: {listing(bad)}. Fetch them again.")
    if bad:
        say(f"Skipping {len(bad):,} files that are not complete images: {listing(bad)}.")
    return good


def _finder(flags: RegionFlags, name: torch.device | str) -> Finder:
    device = torch.device(name)
    settings = device, compute_dtype(flags.precision, device), flags.boxes, flags.shortest_edge
    if flags.backbone:
        return Backbone(flags.backbone, *settings)
    return Detector(flags.detector, *settings)


class _Shares(IterableDataset[Members | InputError]):
    """Of n workers, each takes every nth image."""

    def __init__(
        self, flags: RegionFlags, devices: list[torch.device], pictures: PictureList
    ) -> None:
        self._flags, self._devices, self._pictures = flags, devices, pictures

    def __iter__(self) -> Iterator[Members | InputError]:
        worker = get_worker_info()
        assert worker is not None
        threading.Thread(target=_end_with_parent, daemon=True).start()
        device = self._devices[worker.id]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            share = self._pictures[worker.id :: worker.num_workers]
            yield from extract(_finder(self._flags, device), share)
        except InputError as error:
            yield error  # raised, it would reach the user with a traceback in its message


def _end_with_parent() -> None:
    """After `kill -9` a worker would hold its GPU for ever, waiting to hand over its results."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _unchanged(members: Any) -> Any:
    return members
