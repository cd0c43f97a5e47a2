"""Made-up region features, saved in each layout that another project writes.

The benchmarks and the tests share this. A layout's writer takes a folder and the regions by image
name, and returns the paths to give as --features.
"""

import itertools
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pybase64
from numpy.typing import ArrayLike, DTypeLike, NDArray

from vlfast.data.features.regions import Regions
from vlfast.data.files.documents import parse_image_id

COLUMNS = ["image_id", "image_w", "image_h", "num_boxes", "boxes", "features", "cls_prob"]


@dataclass(frozen=True)
class Detected(Regions):
    """Regions that have their boxes."""

    features: NDArray[Any]
    boxes: NDArray[Any] = None  # type: ignore[assignment]  # always given
    classes: Any = None


Images = Mapping[str, Detected]


def random_regions(
    seed: int | np.random.Generator, count: int = 3, width: int = 8, classes: int | None = None
) -> Detected:
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 200, (count, 2))
    boxes = np.hstack([corners, corners + 200]).astype(np.float32)
    features, chances = rng.random((count, width), np.float32), None
    if classes:
        chances = rng.random((count, classes), np.float32)
        chances /= chances.sum(1, keepdims=True)
    return Detected(features, boxes, 640, 480, chances)


def encode(values: ArrayLike, dtype: DTypeLike = "<f4") -> str:
    return pybase64.b64encode_as_string(np.asarray(values, dtype).tobytes())


def tsv_line(image_id: object, regions: Detected, lxmert: bool = False) -> str:
    count = len(regions.boxes)
    if lxmert:
        labels = [encode(range(count), "<i8"), encode(np.ones(count))] * 2
        fields = [image_id, regions.height, regions.width, *labels]
    else:
        fields = [image_id, regions.width, regions.height]
    arrays = [regions.boxes, regions.features, regions.classes]
    fields += [count, *(encode(values) for values in arrays if values is not None)]
    return "\t".join(map(str, fields)) + "\n"


def write_tsv(
    path: Path, images: Iterable[tuple[object, Detected]], newline: str = "\n"
) -> list[Path]:
    with path.open("w", encoding="utf-8", newline=newline) as file:
        file.writelines(tsv_line(name, regions) for name, regions in images)
    return [path]


def bottom_up_tsv(folder: Path, images: Images) -> list[Path]:
    return write_tsv(folder / "f.tsv", images.items())


def tsv_parts(folder: Path, images: Images) -> list[Path]:
    for part in range(2):
        write_tsv(folder / f"train.tsv.{part}", list(images.items())[part::2], "\r\n")
    return [folder / "train.tsv"]


def write_lmdb(path: Path, records: Iterable[tuple[str, object]], protocol: int = 3) -> list[Path]:
    import lmdb

    with lmdb.open(str(path), map_size=1 << 34) as env, env.begin(write=True) as transaction:
        for name, record in records:
            transaction.put(name.encode(), pickle.dumps(record, protocol))
        keys = list(transaction.cursor().iternext(values=False))
        transaction.put(b"keys", pickle.dumps(keys, protocol))
    return [path]


def vilbert_lmdb(
    folder: Path, images: Images, kind: Callable[[Any], object] = dict, protocol: int = 3
) -> list[Path]:
    def record(name: str, regions: Detected) -> tuple[str, object]:
        fields = tsv_line(name, regions).removesuffix("\n").split("\t")
        return str(name), kind(itertools.zip_longest(COLUMNS, fields))

    return write_lmdb(folder / "f.lmdb", map(record, images, images.values()), protocol)


def multi_task_lmdb(folder: Path, images: Images, protocol: int = 4) -> list[Path]:
    def record(name: str, regions: Detected) -> tuple[str, object]:
        sizes = {"image_h": regions.height, "image_w": np.int64(regions.width or 0)}
        arrays = {"boxes": regions.boxes, "features": regions.features}
        return name, {"image_id": name, "num_boxes": len(regions.boxes), **sizes, **arrays}

    return write_lmdb(folder / "f.lmdb", map(record, images, images.values()), protocol)


def info(regions: Detected) -> Any:
    return {
        "bbox": regions.boxes,
        "num_boxes": len(regions.boxes) - 1,  # of those above a threshold
        "objects": regions.classes.argmax(1),
        "image_width": regions.width,
        "image_height": regions.height,
        "cls_prob": regions.classes,
    }


def mmf_lmdb(folder: Path, images: Images) -> list[Path]:
    records = ((f"val2014/{n}", info(r) | {"features": r.features}) for n, r in images.items())
    return write_lmdb(folder / "f.lmdb", records)


def mmf_npy(folder: Path, images: Images, with_info: bool = True) -> list[Path]:
    (inner := folder / "val2014").mkdir()
    for name, regions in images.items():
        np.save(inner / f"{name}.npy", regions.features)
        if with_info:
            np.save(inner / f"{name}_info.npy", info(regions))
    return [folder]


def multi_task_npy(folder: Path, images: Images) -> list[Path]:
    for name, regions in images.items():
        np.save(folder / name, info(regions) | {"image_id": name, "features": regions.features})
    return [folder]


def bottom_up_npz(folder: Path, images: Images, transposed: bool = False) -> list[Path]:
    for name, regions in images.items():
        sizes: Any = {"image_h": regions.height, "image_w": regions.width}
        np.savez_compressed(
            folder / name,
            x=regions.features.T if transposed else regions.features,
            bbox=regions.boxes,
            num_bbox=len(regions.boxes),
            info={"image_id": name} | sizes,
            **sizes,
        )
    return [folder]


def starter_h5(
    folder: Path,
    images: Images,
    ids: str = "image_id",
    id_type: str = "i8",
    holds: Collection[str] = (),
) -> list[Path]:
    import h5py

    rows = max(len(regions.features) for regions in images.values())
    with h5py.File(folder / "f.h5", "w") as file:
        file.attrs["split"] = "val"
        names = list(images) if id_type == "S64" else [parse_image_id(name) for name in images]
        file[ids] = np.array(names, id_type)
        for row, regions in enumerate(images.values()):
            arrays = {"features": regions.features}
            if "boxes" in holds:
                labels, scores = regions.classes.argmax(1), regions.classes.max(1)
                arrays |= {"boxes": regions.boxes, "classes": labels, "scores": scores}
            if "sizes" in holds:
                arrays["cls_prob"] = regions.classes
                numbers = regions.width, regions.height, len(regions.boxes)
                for name, number in zip(COLUMNS[1:], numbers, strict=False):
                    file.require_dataset(name, (len(images),), "f4")[row] = number
            for name, values in arrays.items():
                shape = len(images), rows, *values.shape[1:]
                file.require_dataset(name, shape, "f4")[row, : len(values)] = values
    return [folder / "f.h5"]


def write_h5(path: Path, arrays: Iterable[tuple[str, ArrayLike]]) -> None:
    """Adds whole arrays by name, which is all that VCR's files are."""
    import h5py

    with h5py.File(path, "a") as file:
        for name, values in arrays:
            file[name] = values


def constant_h5(path: Path, image_ids: Sequence[int], width: int) -> None:
    """The layout of `starter_h5` for millions of images, which row by row would take too long."""
    features = np.ones((len(image_ids), 4, width), np.float32)
    write_h5(path, [("image_id", np.array(image_ids)), ("features", features)])
