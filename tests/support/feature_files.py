"""Regions by image name, saved in each layout that another project writes.

Every writer returns the paths to give as --features.
"""

import csv
import pickle
from collections import OrderedDict
from functools import partial

import h5py
import lmdb
import numpy as np

from support.data_files import tsv_line
from vlfast.data.files.documents import parse_image_id

COLUMNS = ["image_id", "image_w", "image_h", "num_boxes", "boxes", "features", "cls_prob"]


def tsv_parts(folder, images):
    lines = [tsv_line(name, regions) for name, regions in images.items()]
    for part in range(2):
        (folder / f"train.tsv.{part}").write_text("".join(lines[part::2]), newline="\r\n")
    return [folder / "train.tsv"]


def write_lmdb(path, records, protocol=3):
    with lmdb.open(str(path), map_size=1 << 34) as env, env.begin(write=True) as transaction:
        for name, record in records:
            transaction.put(name.encode(), pickle.dumps(record, protocol))
        keys = list(transaction.cursor().iternext(values=False))
        transaction.put(b"keys", pickle.dumps(keys, protocol))
    return [path]


def vilbert_lmdb(folder, images, kind=dict, protocol=3):
    csv.field_size_limit(1 << 30)
    lines = (tsv_line(name, regions) for name, regions in images.items())
    rows = csv.DictReader(lines, COLUMNS, delimiter="\t")
    return write_lmdb(folder / "f.lmdb", ((row["image_id"], kind(row)) for row in rows), protocol)


def multi_task_lmdb(folder, images, protocol=4):
    def record(name, regions):
        sizes = {"image_h": regions.height, "image_w": np.int64(regions.width)}
        arrays = {"boxes": regions.boxes, "features": regions.features}
        return name, {"image_id": name, "num_boxes": len(regions.boxes)} | sizes | arrays

    return write_lmdb(folder / "f.lmdb", map(record, images, images.values()), protocol)


def info(regions):
    return {
        "bbox": regions.boxes,
        "num_boxes": len(regions.boxes) - 1,  # of those above a threshold
        "objects": regions.classes.argmax(1),
        "image_width": regions.width,
        "image_height": regions.height,
        "cls_prob": regions.classes,
    }


def mmf_lmdb(folder, images):
    records = ((f"val2014/{n}", info(r) | {"features": r.features}) for n, r in images.items())
    return write_lmdb(folder / "f.lmdb", records)


def mmf_npy(folder, images, with_info=True):
    (inner := folder / "val2014").mkdir()
    for name, regions in images.items():
        np.save(inner / f"{name}.npy", regions.features)
        if with_info:
            np.save(inner / f"{name}_info.npy", info(regions))
    return [folder]


def multi_task_npy(folder, images):
    for name, regions in images.items():
        np.save(folder / name, info(regions) | {"image_id": name, "features": regions.features})
    return [folder]


def bottom_up_npz(folder, images, transposed=False):
    for name, regions in images.items():
        sizes = {"image_h": regions.height, "image_w": regions.width}
        np.savez_compressed(
            folder / name,
            x=regions.features.T if transposed else regions.features,
            bbox=regions.boxes,
            num_bbox=len(regions.boxes),
            info={"image_id": name} | sizes,
            **sizes,
        )
    return [folder]


def starter_h5(folder, images, ids="image_id", id_type="i8", holds=()):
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


ALL, PLACED = {"boxes", "sizes", "classes"}, {"boxes", "sizes"}
# A layout's writer, what it holds beside features, and whether it implies Visual Genome.
LAYOUTS = {
    "tsv-parts": (tsv_parts, ALL, True),
    "vilbert-lmdb": (vilbert_lmdb, ALL, True),
    "vilbert-lmdb-python3.6": (partial(vilbert_lmdb, kind=OrderedDict, protocol=2), ALL, True),
    "multi-task-lmdb": (multi_task_lmdb, PLACED, False),
    "mmf-lmdb": (mmf_lmdb, ALL, False),
    "mmf-npy": (mmf_npy, ALL, False),
    "bare-npy": (partial(mmf_npy, with_info=False), set(), False),
    "multi-task-npy": (multi_task_npy, ALL, False),
    "bottom-up-npz": (bottom_up_npz, PLACED, False),
    "openvqa-npz": (partial(bottom_up_npz, transposed=True), PLACED, False),
    "starter-h5": (starter_h5, set(), False),
    "extractor-h5": (
        partial(starter_h5, ids="image_ids", id_type="f4", holds={"boxes"}),
        {"boxes"},
        False,
    ),
    "vilbert-h5": (partial(starter_h5, ids="image_ids", id_type="S64", holds=ALL), ALL, False),
}
