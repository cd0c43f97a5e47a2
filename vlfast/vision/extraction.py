"""The stored regions of a list of images, from a detector on one device or several."""

import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from vlfast.console import progress, say
from vlfast.data.features.regions import half_precision, region_rows
from vlfast.data.features.stored import Members
from vlfast.data.files.documents import listing
from vlfast.data.journal import Job, PerSample, digests
from vlfast.data.sources import Extractor
from vlfast.engine.device import choose_device, compute_dtype
from vlfast.engine.loader import ahead
from vlfast.errors import InputError
from vlfast.vision.detector import Detections, Detector
from vlfast.vision.flags import RegionFlags
from vlfast.vision.images import DECODERS, find_images, load_image
from vlfast.vision.stream import PATIENCE, detect_files

START_METHOD = "spawn"  # a forked process cannot use CUDA


class ExtractedFeatures:
    """Checks at once that every image has a file, then yields their members in order."""

    def __init__(
        self, flags: RegionFlags, image_ids: Sequence[int], skip_missing: bool = False
    ) -> None:
        self._flags = flags
        self._devices = [choose_device(name) for name in flags.devices or [None]]
        files = find_images(flags.images, image_ids, skip_missing)
        # With several devices this copy only identifies the weights.
        self._detector = _detector(flags, "cpu" if len(self._devices) > 1 else self._devices[0])
        if skip_missing:
            files = _readable(files)
            image_ids = [image_id for image_id in image_ids if image_id in files]
        self.image_ids = image_ids
        self._paths = [files[image_id] for image_id in image_ids]
        stamps = np.array([(s.st_size, s.st_mtime_ns) for s in map(Path.stat, self._paths)])
        extractor = self._detector.extractor
        self.feature_source = str(extractor)
        self.inputs: dict[str, Any] = {"detector": extractor.identity, "images": PerSample(stamps)}

    def starting_at(self, start: int) -> Iterator[Members]:
        paths = self._paths[start:]
        say(f"Extracting {len(paths):,} images on {', '.join(map(str, self._devices))}.")
        if len(self._devices) == 1:
            yield from extract(self._detector, paths)
            return
        # A process a device, since one interpreter cannot keep several GPUs busy. The loader
        # takes from each in turn, which restores the order, and ends them when this one ends.
        for members in DataLoader(
            _Shares(self._flags, self._devices, paths),
            batch_size=None,
            num_workers=len(self._devices),
            collate_fn=_unchanged,
            multiprocessing_context=START_METHOD,
            prefetch_factor=PATIENCE,
        ):
            if isinstance(members, InputError):
                raise members
            yield members


class SingleImages:
    """The rows that sharding would store for an image, for a model that was trained on them."""

    def __init__(
        self, expected: Extractor, name: str | Path | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        name = str(name or expected.detector)
        remedy = (
            f"The model was trained on {expected}. Give Ranker.from_checkpoint that detector's "
            "hub name or folder as detector=."
        )
        try:
            self._detector = Detector(name, device, dtype, expected.boxes, expected.shortest_edge)
        except InputError as error:
            raise InputError(f"{error}\n{remedy}") from None
        if self._detector.extractor.identity != expected.identity:
            raise InputError(f"{name} has other weights or preprocessing. {remedy}")
        self._last: tuple[Job, Members] = {}, {}  # every round of a dialog asks for the same image

    def rows(self, path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
        """Features and boxes, with the whole-image row first."""
        stamp, (last_stamp, members) = digests({"image": path}), self._last
        if stamp != last_stamp:
            members = stored_members(self._detector.detect(path), path)
            self._last = stamp, members
        return members["features"], members["boxes"]


def extract(detector: Detector, paths: Sequence[Path]) -> Iterator[Members]:
    for path, found in zip(paths, detect_files(detector, paths), strict=True):
        yield stored_members(found, path)


def stored_members(found: Detections, path: Path) -> Members:
    try:
        members = half_precision(region_rows(found.regions))
    except InputError as error:
        raise InputError(f"The detector failed on {path}. {error}") from None
    return members | {"labels": np.append(0, found.labels).astype(np.int32)}


def _readable(files: dict[int, Path]) -> dict[int, Path]:
    """Without failed downloads. One that was cut short shows only when it is decoded."""

    def decodes(path: Path) -> bool:
        try:
            load_image(path)
        except InputError:
            return False
        return True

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


def _detector(flags: RegionFlags, name: torch.device | str) -> Detector:
    device = torch.device(name)
    dtype = compute_dtype(flags.precision, device)
    return Detector(flags.detector, device, dtype, flags.boxes, flags.shortest_edge)


class _Shares(IterableDataset[Members | InputError]):
    """Of n workers, each takes every nth image."""

    def __init__(self, flags: RegionFlags, devices: list[torch.device], paths: list[Path]) -> None:
        self._flags, self._devices, self._paths = flags, devices, paths

    def __iter__(self) -> Iterator[Members | InputError]:
        worker = get_worker_info()
        assert worker is not None
        threading.Thread(target=_end_with_parent, daemon=True).start()
        device = self._devices[worker.id]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            share = self._paths[worker.id :: worker.num_workers]
            yield from extract(_detector(self._flags, device), share)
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
