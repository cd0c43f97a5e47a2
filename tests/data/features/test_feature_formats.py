import os
import pickle
import re
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from benchmarks.fake_features import (
    info,
    mmf_npy,
    random_regions,
    starter_h5,
    tsv_parts,
    write_lmdb,
)
from support.feature_files import LAYOUTS
from support.feature_layouts import COUNTS, IDS, IMAGES, NAMED, read, write

from vlfast.data.features.regions import half_precision, region_rows
from vlfast.data.features.stored import ImageFeatures
from vlfast.data.journal import digests
from vlfast.errors import InputError


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_values(tmp_path, layout):
    _, holds, _ = LAYOUTS[layout]
    paths = write(layout, tmp_path / "données [旧]")
    source = ImageFeatures(paths, IDS, "mine")
    suffix = "" if "sizes" in holds else "+no-sizes" if "boxes" in holds else "+no-boxes"
    assert source.feature_source == f"mine{suffix}"
    for image_id, members in zip(IDS[1:], source.starting_at(1), strict=True):
        regions = IMAGES[image_id]
        if suffix == "+no-sizes":
            width, height = regions.boxes[:, 2:].max(0)
            regions = replace(regions, width=width, height=height)
        expected = half_precision(region_rows(regions))
        if suffix == "+no-boxes":
            expected["boxes"][:] = 0, 0, 1, 1, 1
        if "classes" not in holds:
            del expected["classes"]
        np.testing.assert_equal(members, expected)

    with pytest.raises(InputError, match="Name it with --feature-source"):
        ImageFeatures(paths, IDS)
    with pytest.raises(InputError, match=r"2 of 7 images .* hold 5 images.* ids: 5, 6\."):
        ImageFeatures(paths, [5, *IDS, 6], "mine")


def test_missing_images_may_be_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("vlfast.data.features.lmdb.KEYS_AT_ONCE", 2)
    paths = write("vilbert-lmdb", tmp_path)
    source = ImageFeatures(paths, [5, *COUNTS, 6], "mine", skip_missing=True)
    assert source.image_ids == list(COUNTS)
    assert [len(members["boxes"]) - 1 for members in source] == list(COUNTS.values())
    with pytest.raises(InputError, match="2 of 2 images have no features"):
        ImageFeatures(paths, [5, 6], skip_missing=True)


def test_formats_mix_and_overlap_within_a_folder(tmp_path):
    names = list(NAMED)
    write("vilbert-lmdb", tmp_path, {name: NAMED[name] for name in names[:2]})
    write("tsv-parts", tmp_path, {name: NAMED[name] for name in names[1:4]})
    write("mmf-npy", tmp_path, {name: NAMED[name] for name in names[3:]})
    for stray in "._123.npy", "._train.tsv.0", "mean.npy", "README":
        (tmp_path / stray).write_bytes(b"\0\5\26\7")
    (tmp_path / "val2014" / "loop").symlink_to(tmp_path)
    expected = [half_precision(region_rows(IMAGES[i])) for i in IDS]
    np.testing.assert_equal(read([tmp_path, tmp_path / "f.lmdb" / "data.mdb"]), expected)


def test_a_file_with_other_fields_is_refused_at_once_unless_the_name_drops_them(tmp_path):
    paths = starter_h5(tmp_path, {"9": IMAGES[9]}, holds={"boxes"})
    paths += write("bottom-up-npz", tmp_path / "npz", {"77": IMAGES[77]})
    with pytest.raises(InputError, match=r"77\.npz.* a region, but .*f\.h5.*\(no sizes\)"):
        ImageFeatures(paths, [9, 77], "mine")
    source = ImageFeatures(paths, [77, 9], "mine+no-boxes")
    assert source.feature_source == "mine+no-boxes"
    assert all((members["boxes"] == [0, 0, 1, 1, 1]).all() for members in source)


def test_mmf_gets_its_background_class_back(tmp_path):
    classes = np.random.default_rng(0).dirichlet([200] + [0.5] * 1600, 10).astype("f4")
    paths = mmf_npy(tmp_path, {"1": replace(random_regions(0, 10), classes=classes[:, 1:])})
    np.testing.assert_allclose(read(paths, [1])[0]["classes"][1:], classes, 1e-3, 1e-7)


@pytest.mark.parametrize("layout", ["tsv-parts", "vilbert-lmdb", "starter-h5", "mmf-npy"])
def test_the_journal_sees_a_file_written_again_in_place(tmp_path, layout):
    paths = write(layout, tmp_path)
    before = digests(ImageFeatures(paths, IDS, "mine").inputs)
    assert digests(ImageFeatures(paths, IDS, "mine").inputs) == before
    names = "train.tsv.1", "f.lmdb/data.mdb", "f.h5", "val2014/581929_info.npy"
    os.utime(next(tmp_path / name for name in names if (tmp_path / name).exists()), (0, 0))
    assert digests(ImageFeatures(paths, IDS, "mine").inputs) != before


@pytest.mark.parametrize("layout", ["vilbert-lmdb", "starter-h5", "mmf-npy", "bottom-up-npz"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_named(tmp_path, layout, share):
    paths = write(layout, tmp_path)
    largest = max(filter(os.path.isfile, tmp_path.rglob("*")), key=os.path.getsize)
    os.truncate(largest, int(share * largest.stat().st_size))
    with pytest.raises(InputError, match=f"{re.escape(largest.name[:-9] or largest.name)}.* again"):
        read(paths)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_run_no_code(tmp_path):
    record = info(IMAGES[9]) | {"features": IMAGES[9].features, "a": MakesAFolder(tmp_path / "ran")}
    np.save(tmp_path / "9.npy", record)
    np.savez(tmp_path / "9.npz", x=np.array(record))
    write_lmdb(tmp_path / "f.lmdb", [("9", record)])
    for name, message in ("9.npy", "could run"), ("f.lmdb", "could run"), ("9.npz", "pickle"):
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read([tmp_path / name], [9])
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(record))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images_train": np.ones((1, 3))}, "none of the usual"),
        ({"image_id": [9], "features": np.ones((1, 4096))}, r"'features': \[1, 4096\]"),
        ({"image_id": [9, 10], "features": np.ones((1, 3, 8))}, r"'image_id': \[2\]"),
        ({"image_ids": np.float32([2**24 + 1]), "features": np.ones((1, 3, 8))}, "rounded"),
        ({"image_ids": [9.5], "features": np.ones((1, 3, 8))}, "row 0: '9.5' is not an image id"),
    ],
)
def test_other_h5_files(tmp_path, arrays, message):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.update(arrays)
    with pytest.raises(InputError, match=rf"f\.h5.*{message}"):
        read([tmp_path / "f.h5"], [9])


def test_an_image_that_the_starters_extractor_failed_on_is_named(tmp_path, capsys):
    empty = replace(IMAGES[9], features=np.zeros((100, 8)), boxes=np.zeros((100, 4)))
    (members,) = read(starter_h5(tmp_path, {"9": empty}, holds={"boxes"}), [9])
    assert members["boxes"].tolist() == [[0, 0, 1, 1, 1], [0] * 5]
    assert "row 0 is all zeros" in capsys.readouterr().err


def test_paths_that_hold_no_features(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "trainval.zip").touch()
    np.savez(tmp_path / "9.npz", bbox=np.ones((3, 4)))
    np.save(tmp_path / "9.npy", np.ones((7, 7, 8)))
    write_lmdb(tmp_path / "cc.lmdb", [("00000009", []), ("__keys__", [])])
    for name, message in {
        "empty": "no features in .*empty",
        "absent": "absent is not a file or a folder",
        "trainval.zip": "archive",
        "9.npz": "9.npz.*It has no features",
        "9.npy": r"9.npy.*shape \[7, 7, 8\]",
        "cc.lmdb": "tensorpack",
    }.items():
        with pytest.raises(InputError, match=message):
            read([tmp_path / name], [9])


@pytest.mark.parametrize(("layout", "module"), [("vilbert-lmdb", "lmdb"), ("starter-h5", "h5py")])
def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, layout, module):
    paths = write(layout, tmp_path / "files")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install '\.\[formats\]'"):
        read(paths)
    assert len(read(tsv_parts(tmp_path, NAMED))) == len(IDS)
