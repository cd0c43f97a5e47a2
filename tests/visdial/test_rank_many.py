"""`Ranker.rank_many`: what `rank` gives, for a stream of rows."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.asking import TEXT_ONLY, assert_same_ranking, random_rows, rank_alone, tiny_ranker
from support.helpers import TINY, TOKENIZER
from support.vision_helpers import WIDTH, picture, write_backbone

from vlfast.errors import InputError
from vlfast.visdial import Regions, many, questions
from vlfast.visdial.questions import KnownTexts, Question
from vlfast.vision.backbone import Backbone

MODES = {mode: {"attention": mode} for mode in ("joint", "shared")}
MODES["narrowed"] = MODES["shared"] | {"option_layers": 1}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("config", [TINY, TEXT_ONLY], ids=["two_stream", "text"])
def test_each_row_is_ranked_as_it_is_alone(tmp_path, monkeypatch, config, mode, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr(many, "FIRST_ROWS", 100)  # so that there are several groups
    ranker, rows = tiny_ranker(tmp_path, config, device, **mode), [*random_rows(30)]
    for found, row in zip(ranker.rank_many(iter(rows)), rows, strict=True):
        assert_same_ranking(found, rank_alone(ranker, row))
    assert list(ranker.rank_many([])) == []


def test_an_endless_stream_is_read_only_a_little_ahead(tmp_path):
    ranker, (row,), pulled = tiny_ranker(tmp_path), random_rows(1), itertools.count()
    threads = threading.active_count()
    rankings = ranker.rank_many(row for _ in pulled)
    assert next(rankings)[0].option == rank_alone(ranker, row)[0].option
    assert next(pulled) < 1000
    rankings.close()
    assert threading.active_count() == threads


def test_a_caller_may_reuse_its_arrays(tmp_path):
    ranker, (row,) = tiny_ranker(tmp_path), random_rows(1, seed=1)
    features, boxes = np.zeros((2, 8), np.float32), np.array([[0, 0, 1, 1, 1]] * 2, np.float32)

    def rows():
        for value in 0, 1, 1, -1:
            features[:] = value
            yield row | {"image": (features, boxes)}

    expected = [rank_alone(ranker, one) for one in rows()]
    assert expected[0] != expected[1]
    for found, alone in zip(ranker.rank_many(rows()), expected, strict=True):
        assert_same_ranking(found, alone)


def test_paths_and_pil_images_are_each_extracted_once(tmp_path, monkeypatch):
    network = write_backbone(tmp_path / "backbone")
    source = str(Backbone(network, torch.device("cpu"), torch.float32, 4, None).extractor)
    config = replace(TINY, v_feature_size=WIDTH)
    ranker = tiny_ranker(tmp_path / "model", config, source=source)
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for number, path in enumerate(paths):
        picture(number).save(path)
    images = [paths[0], picture(1), str(paths[2]), str(paths[0]), Image.open(paths[1]), paths[2]]
    rows = [row | {"image": image} for row, image in zip(random_rows(6), images, strict=True)]
    by_path = [row | {"image": paths[n % 3]} for n, row in enumerate(rows)]
    expected = [rank_alone(ranker, row) for row in by_path]
    assert rank_alone(ranker, rows[1]) == expected[1]

    read, reads = Backbone.read, []
    monkeypatch.setattr(Backbone, "read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(many, "GROUP_PICTURES", 2)
    for found, alone in zip(ranker.rank_many(rows), expected, strict=True):
        assert_same_ranking(found, alone)
    assert len(reads) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": []}, "Row 2: It has no options"),
        ({"image": None}, "Row 2: It has no image"),
        ({"image": Regions(np.ones((1, 3)), [[0, 0, 5, 5]], 9, 9)}, r"Row 2: Expected features"),
        ({"history": ["w1"]}, "Row 2: Its history must hold pairs"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    first, second = random_rows(2)
    with pytest.raises(InputError, match=message):
        list(tiny_ranker(tmp_path).rank_many([first, second | change]))


def test_columns_name_a_rows_fields(tmp_path):
    ranker = tiny_ranker(tmp_path, TEXT_ONLY)
    (found,) = ranker.rank_many(
        [{"question": "w1", "choices": ["w2", "w3"]}], {"options": "choices"}
    )
    assert_same_ranking(found, ranker.rank("", [], "w1", ["w2", "w3"]))


def test_known_texts_give_the_tokenizers_ids_and_are_bounded(monkeypatch):
    monkeypatch.setattr(questions, "KNOWN_TEXTS", 20)
    known = KnownTexts(TOKENIZER)
    for row in random_rows(40):
        asked = Question.of("", row["history"], row["question"], row["options"])
        (found,) = known.tokens([asked])
        np.testing.assert_equal(found, TOKENIZER.encode(asked.texts))
        assert len(known._known) <= 20 + len(asked.texts)
