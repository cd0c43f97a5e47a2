import base64
import csv
import re
from dataclasses import astuple, replace

import numpy as np
import pytest
from benchmarks.fake_features import random_regions, tsv_line

from vlfast.data.features.regions import region_rows
from vlfast.data.features.stored import ImageFeatures
from vlfast.data.features.tsv import BottomUpTsv
from vlfast.errors import InputError

HEADER = "image_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures\n"


def by_id(*paths):
    readers = map(BottomUpTsv, paths)
    return {i: reader.read(line) for reader in readers for i, line in reader.scan()}


def assert_same(actual, expected):
    for left, right in zip(astuple(actual), astuple(expected), strict=True):
        np.testing.assert_array_equal(left, right)


@pytest.mark.parametrize("columns", [6, 7, 10])
@pytest.mark.parametrize("width", [1, 100, 700])  # lines within and beyond what a scan reads
def test_shuffled_images_in_several_files(tmp_path, columns, width):
    random = np.random.default_rng(columns)
    ids = random.permutation(2000)[:40].tolist()
    images = {
        i: replace(
            random_regions(i, random.integers(7, 12), width, 5 * (columns == 7)), width=i + 300
        )
        for i in ids
    }
    spellings = ["{}", "{:012d}", "COCO_train2014_{:012d}", "VisualDialog_val2018_{:012d}.jpg"]
    lines = [tsv_line(spellings[i % 4].format(i), images[i], columns == 10) for i in ids]
    paths = [tmp_path / "part.tsv.0", tmp_path / "part.tsv.1"]
    paths[0].write_text("".join(lines[:25]))
    paths[1].write_text("".join(lines[20:]), newline="\r\n")

    source = by_id(*paths)
    assert len(source) == len(ids)
    wanted = sorted(ids)[3:]
    for i, members in zip(wanted, ImageFeatures(paths, wanted, "mine"), strict=True):
        assert_same(source[i], images[i])
        rows = region_rows(images[i])
        np.testing.assert_array_equal(members["features"], rows.features.astype("f2"), strict=True)
        np.testing.assert_array_equal(members["boxes"], rows.boxes, strict=True)
        assert ("classes" in members) == (columns == 7)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\n", "\t\n"),
        lambda text: HEADER + text,
        lambda text: re.sub(r"(?m)^(\w+)\t(\w+)\t(\w+)", r"\1\t\3\t\2", HEADER.upper() + text),
        lambda text: re.sub(r"[^\t\n]+", r'"\g<0>"', text),
        lambda text: re.sub(r"[^\t\n]{20,}", r"b'\g<0>'", text),
        lambda text: re.sub(r"(?m)(^|(?<=\t))\d+(?=\t)", r"\g<0>.0", text),
    ],
    ids=["bom", "unended", "blank", "tab", "header", "reordered", "quoted", "bytes-repr", "floats"],
)
def test_files_as_people_save_them(tmp_path, resave):
    images = [random_regions(i, width=400) for i in range(3)]
    text = "".join(tsv_line(i, regions) for i, regions in enumerate(images))
    (tmp_path / "f.tsv").write_text(resave(text), encoding="utf-8")
    source = by_id(tmp_path / "f.tsv")
    for i, regions in enumerate(images):
        assert_same(source[i], regions)


GOOD = random_regions(0)


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        (
            tsv_line(2, replace(GOOD, features=np.ones((3, 0)), classes=GOOD.features)),
            r"shape \[3, 0\]",
        ),
        (tsv_line(3, GOOD), r"1 of 2 images have no features.*missing ids: 2\."),
        (tsv_line(2, GOOD) + tsv_line(2, random_regions(1)), "different features.*line 2.*line 3"),
        (tsv_line(2, GOOD)[:-7], r"line 2 \(image 2\): Its features are not base64"),
        (tsv_line(2, GOOD)[:30], "line 2.*5 columns"),
        (tsv_line(2, GOOD).replace("\t", ","), "line 2 has too few columns"),
        (HEADER.replace("image_h", "tall") + tsv_line(2, GOOD), "line 2.*no column image_h"),
        (tsv_line("two", GOOD), "line 2: 'two' is not an image id"),
        (tsv_line(2, replace(GOOD, width="1.640")), "width is '1.640'"),
        (tsv_line(2, random_regions(0, width=9)), "line 2.*9 features.*line 1.*8 features"),
        (tsv_line(2, random_regions(0, classes=5)), "line 2.*5 classes"),
        (tsv_line(2, replace(GOOD, features=GOOD.features * -1e6)), "line 2.*float16"),
        (tsv_line(2, replace(GOOD, features=GOOD.features * np.nan)), "line 2.*NaN"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_files(tmp_path, second_line, message):
    (tmp_path / "f.tsv").write_text(tsv_line(1, GOOD) + second_line)
    with pytest.raises(InputError, match=message) as error:
        list(ImageFeatures([tmp_path / "f.tsv"], [1, 2], "mine"))
    assert "f.tsv" in str(error.value)


def test_real_lxmert_file(real_data):
    path = real_data / "features" / "coco_obj36.tsv"
    source = by_id(path)
    csv.field_size_limit(1 << 20)
    with path.open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    assert len(source) == len(rows) == 8
    for row in rows:
        regions = source[int(row[0][-12:])]
        assert regions.features.shape == (36, 2048)
        assert regions.features.tobytes() == base64.b64decode(row[9])
        assert (regions.boxes[:, 2:] <= [regions.width, regions.height]).all()
