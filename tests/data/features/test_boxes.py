"""Boxes that cannot be right are refused wherever they come in."""

from dataclasses import replace
from zlib import crc32

import numpy as np
import pytest
from benchmarks.fake_features import tsv_line
from support.data_files import small_dialogs, write_json
from support.helpers import TOKENIZER

from vlfast.data.features.regions import Regions, region_rows
from vlfast.data.features.stored import ImageFeatures
from vlfast.errors import InputError
from vlfast.pretrain.sharding import shard_cc, shard_vqa
from vlfast.visdial import Ranker
from vlfast.visdial.sharding import shard_visdial
from vlfast.vision.flags import RegionFlags

BOXES = np.float32([[0, 0, 639, 479], [20, 30, 300, 200], [400, 100, 630, 470]])
GOOD = Regions(np.eye(3, 8), BOXES, 640, 480)
SIZE = np.float32([640, 480, 640, 480])
WRONG = {
    "sides": (np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]]), "Box 2.*x1, y1, x2, y2"),
    "reversed": (BOXES[:, [2, 3, 0, 1]], "Box 0.*ends before it begins"),
    "y-first": (BOXES[:, [1, 0, 3, 2]], "outside the image.*swapped"),
    "fractions": (BOXES / SIZE, "look like fractions"),
    "thousandths": (BOXES / SIZE * 1000, "outside the image.*one unit"),
    "negative": (BOXES - 10, "Box 0.*outside the image"),
}
each_fault = pytest.mark.parametrize(("boxes", "message"), WRONG.values(), ids=WRONG)


@pytest.fixture(scope="module")
def ranker(tiny):
    return Ranker.from_checkpoint(tiny, device="cpu")


@each_fault
def test_sharding_names_the_image_and_writes_nothing(tmp_path, boxes, message):
    lines = [tsv_line(11, GOOD), tsv_line(12, GOOD), tsv_line(13, replace(GOOD, boxes=boxes))]
    (path := tmp_path / "f.tsv").write_text("".join(lines))
    dialogs = write_json(tmp_path / "d.json", small_dialogs())
    with pytest.raises(InputError, match=rf"f\.tsv, line 3 \(image 13\).*{message}"):
        shard_visdial(dialogs, tmp_path / "out", "val", TOKENIZER, None, [path], "mine")
    assert not (tmp_path / "out" / "val").exists()


def test_captions_and_questions_are_held_to_the_same(tmp_path):
    image, wrong = crc32(b"http://a.example/1"), replace(GOOD, boxes=WRONG["sides"][0])
    (tmp_path / "c.tsv").write_text("w1\thttp://a.example/1\n")
    (path := tmp_path / "f.tsv").write_text(tsv_line(image, wrong))
    question = {"question_id": 1, "image_id": image, "question": "w1"}
    questions = write_json(tmp_path / "q.json", {"questions": [question]})
    for shard, given in (shard_cc, tmp_path / "c.tsv"), (shard_vqa, [questions]):
        with pytest.raises(InputError, match=f"image {image}.*ends before it begins"):
            shard(given, tmp_path / "out", "val", TOKENIZER, RegionFlags((path,), "mine"))


@each_fault
def test_the_ranker_refuses_them(ranker, boxes, message):
    with pytest.raises(InputError, match=message):
        ranker.rank("w1", [], "w2", ["w3"], replace(GOOD, boxes=boxes))


@pytest.mark.parametrize("change", [lambda b: b * 480, lambda b: b[:, [2, 3, 0, 1, 4]]])
def test_the_ranker_refuses_rows_that_are_not_fractions_of_corners(ranker, change):
    rows = region_rows(GOOD)
    assert ranker.score_tokens([2, 3], [0, 0], [[3]], rows.features, rows.boxes).isfinite().all()
    with pytest.raises(InputError, match="corners and area, as fractions"):
        ranker.score_tokens([2, 3], [0, 0], [[3]], rows.features, change(rows.boxes))


def test_a_pixel_or_so_of_overshoot_is_kept_as_it_is():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size = np.tile(rng.integers(50, 4000, 2), 2)
        boxes = np.sort(rng.random((4, 2, 2)), axis=1).reshape(4, 4) * size
        boxes[0] = size * [0, 0, 1, 1] + rng.uniform(0, 1.9, 4) * [-1, -1, 1, 1]
        boxes[1, 2:] = boxes[1, :2]
        regions = Regions(np.eye(4), boxes, *size[:2])
        np.testing.assert_allclose(region_rows(regions).boxes[1:, :4], boxes / size, 1e-6)
        side = rng.integers(4)
        boxes[0, side] += 0.06 * size[side] * (1 if side > 1 else -1)
        with pytest.raises(InputError, match=r"Box 0.*outside"):
            region_rows(regions)


def test_without_sizes_the_order_is_still_checked():
    with pytest.raises(InputError, match="ends before it begins"):
        region_rows(Regions(np.eye(3), WRONG["sides"][0]), "mine+no-sizes")


def test_real_boxes_go_in(real_data):
    path = real_data / "features" / "coco_obj36.tsv"
    ids = [int(line.split("\t")[0][-12:]) for line in path.read_text().splitlines()]
    source = ImageFeatures([path], ids)
    assert (source.feature_source, len(list(source))) == ("visual-genome", 8)
