"""Feature files that resemble bottom-up's, as other converters and hurried users write them."""

import json
from dataclasses import replace

import lmdb
import numpy as np
import pytest
from benchmarks.fake_features import COLUMNS, encode, random_regions, tsv_line, write_lmdb
from support.feature_files import LAYOUTS

from vlfast.data.features.encoded import require_float32
from vlfast.data.features.regions import half_precision, region_rows
from vlfast.data.features.stored import ImageFeatures
from vlfast.errors import InputError

SMALL, WIDE = random_regions(0, 4, 8, 5), random_regions(0, 4, 2048)


def read(path, source="mine"):
    (members,) = ImageFeatures([path], [11], source)
    return members


def stored(regions):
    return half_precision(region_rows(regions))


def tsv(folder, *lines):
    (folder / "f.tsv").write_text("".join(lines))
    return folder / "f.tsv"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_bottom_ups_own_files_imply_its_detector(tmp_path, layout):
    write, _, implied = LAYOUTS[layout]
    paths = write(tmp_path, {"11": random_regions(0, 4, 2048, 1601)})
    if implied:
        assert ImageFeatures(paths, [11]).feature_source == "visual-genome"
    else:
        with pytest.raises(InputError, match="--feature-source"):
            ImageFeatures(paths, [11])


def test_another_width_or_another_converters_field_needs_a_name(tmp_path):
    record = dict(zip(COLUMNS, tsv_line(11, WIDE).split(), strict=False))
    write_lmdb(tmp_path / "f.lmdb", [("11", record | {"feature_path": "11"})])
    header = "\t".join([*COLUMNS[:6], "scores"]) + "\n"
    (tmp_path / "extra.tsv").write_text(header + tsv_line(11, WIDE)[:-1] + "\tAAAA\n")
    (tmp_path / "narrow.tsv").write_text(tsv_line(11, random_regions(0, 4, 1024)))
    for name in "f.lmdb", "extra.tsv", "narrow.tsv":
        with pytest.raises(InputError, match=f"{name}.*Name it with --feature-source"):
            read(tmp_path / name, None)
        assert len(read(tmp_path / name)["features"]) == 5


@pytest.mark.parametrize("source", [None, "mine"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(("column", "name"), [(4, "boxes"), (5, "features")])
def test_base64_of_another_type_is_named(tmp_path, column, name, dtype, source):
    fields = tsv_line(11, SMALL).split("\t")
    fields[column] = encode(getattr(SMALL, name), dtype)
    with pytest.raises(InputError, match=rf"image 11\): Its {name} look like {dtype}"):
        read(tsv(tmp_path, "\t".join(fields)), source)


@pytest.mark.parametrize("shape", [(4, 64), (36, 2048)])
def test_the_type_is_told_for_any_usual_values(shape):
    rng = np.random.default_rng(0)
    for _ in range(10):
        normal = rng.normal(size=shape) * 10 ** rng.uniform(-1, 1)
        for values in normal, normal.clip(0), rng.random(shape):
            bfloat16 = (values.astype("f4").view("u4") & 0xFFFF0000).view("f4")
            rounded = values.astype("f2"), bfloat16
            for single in values, *rounded, np.exp(values - values.max()), values > 0:
                require_float32(single.astype("f4"))
            for dtype in "float16", "float64":
                with pytest.raises(InputError, match=dtype):
                    require_float32(values.astype("f4").astype(dtype).view("f4"))


@pytest.mark.parametrize("cut_first", [False, True])
def test_a_line_cut_anywhere_gives_way_to_its_whole_copy(tmp_path, capsys, cut_first):
    whole = tsv_line(11, SMALL)
    for length in range(whole.index("\t4\t") + 3, len(whole) - 1):
        lines = [whole, whole[:length] + "\n"][:: -1 if cut_first else 1]
        np.testing.assert_equal(read(tsv(tmp_path, *lines)), stored(SMALL))
        assert f"line {2 - cut_first} (image 11), cut short" in capsys.readouterr().err


def test_a_shorter_copy_with_other_values_is_a_conflict(tmp_path):
    other = replace(SMALL, features=SMALL.features + 1, classes=None)
    with pytest.raises(InputError, match="different features"):
        read(tsv(tmp_path, tsv_line(11, SMALL), tsv_line(11, other)))


def test_voltas_thirteen_columns(tmp_path):
    line = tsv_line(11, SMALL, lxmert=True)[:-1] + f"\t{encode(np.zeros((4, 3)))}" * 2
    np.testing.assert_equal(read(tsv(tmp_path, line)), stored(SMALL))
    with pytest.raises(InputError, match=r"14 columns.*add a header"):
        read(tsv(tmp_path, line + "\tAAAA"))


def test_uniters_files(tmp_path):
    corners = SMALL.boxes / [640, 480, 640, 480]
    boxes = np.hstack([corners, corners[:, 2:] - corners[:, :2]]).astype("f2")
    path = tmp_path / "coco_val2014_000000000011.npz"
    np.savez(path, features=SMALL.features, norm_bb=boxes, soft_labels=SMALL.classes, conf=[1] * 4)
    assert ImageFeatures([path], [11], "mine").feature_source == "mine"
    for name, values in stored(SMALL).items():
        np.testing.assert_allclose(read(path)[name], values, atol=5e-4)

    with lmdb.open(str(tmp_path / "db")) as env, env.begin(write=True) as transaction:
        transaction.put(path.name.encode(), path.read_bytes())
        transaction.put(b"__keys__", json.dumps([path.name]).encode())
    with pytest.raises(InputError, match=r"UNITER's image database.*folder of \.npz files"):
        read(tmp_path / "db")
