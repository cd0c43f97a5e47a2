import gzip
import json
import re

import numpy as np
import pytest
from support.data_files import small_dialogs, write_json

from vlfast.errors import InputError
from vlfast.visdial.annotations import read_dialogs
from vlfast.visdial.dense import join_dense, read_dense

RELEVANCE = [0, 0.5, 1, 0.25]


def columns(dialogs):
    return {
        key: np.asarray(value).tolist() for key, value in vars(dialogs).items() if key != "path"
    }


@pytest.fixture
def clean(tmp_path):
    return read_dialogs(write_json(tmp_path / "clean.json", small_dialogs()))


def test_scored_rounds(clean):
    assert clean.scored_image_ids.tolist() == [11] * 3 + [12] * 3 + [13] * 3
    assert clean.scored_round_ids.tolist() == [1, 2, 3] * 3
    assert clean.gt_index.tolist() == [3, 2, 1] * 3
    assert clean.options.tolist() == [[3, 2, 1, 0]] * 9


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n"),
        lambda text: re.sub(r"\d+", r'"\g<0>"', text),
        lambda text: re.sub(r"\d+", r"\g<0>.0", text),
        lambda text: re.sub(r"1\d", r'"COCO_val2014_0000000000\g<0>"', text),
        lambda text: re.sub(r', "gt_index": \d', "", text),
        lambda text: re.sub(r'"answer": \d', '"answer": null', text),
    ],
    ids=["bom", "indented", "strings", "floats", "names", "no-gt-index", "no-answer"],
)
@pytest.mark.parametrize("name", ["d.json", "d.json.gz"])
def test_files_as_people_save_them(tmp_path, clean, resave, name):
    content = resave(json.dumps(small_dialogs(), ensure_ascii=False)).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert columns(read_dialogs(tmp_path / name)) == columns(clean)


def test_a_test_dialog_scores_its_last_round_under_its_original_number(tmp_path):
    content = small_dialogs()
    for dialog in content["data"]["dialogs"][1:]:
        del dialog["dialog"][-1]["answer"], dialog["dialog"][-1]["gt_index"]
    content["data"]["dialogs"][2]["round_id"] = 7
    dialogs = read_dialogs(write_json(tmp_path / "d.json", content))
    assert dialogs.scored.tolist() == [0, 1, 2, 5, 8]
    assert dialogs.scored_round_ids.tolist() == [1, 2, 3, 3, 7]
    assert dialogs.gt_index.tolist() == [3, 2, 1, -1, -1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": 3}, r"\(image 12\): Round 2 has question 3"),
        ({"question": "is it red"}, r"Expected `int`, got `str`.*dialog\[1\]\.question"),
        ({"answer": -1}, "has answer -1"),
        ({"answer_options": [3, 2, 1, 4]}, "has option 4"),
        ({"answer_options": [3, 2, 1, -1]}, r">= 0.*answer_options\[3\]"),
        ({"answer_options": [3, 2, 1]}, "3 options, but earlier rounds have 4"),
        ({"gt_index": 4}, "has gt_index 4"),
        ({"gt_index": 3}, "answer 'no', but gt_index 3 points at 'yes'"),
        ({"gt_index": None, "answer_options": [0, 0, 2, 3]}, "not have its answer among"),
        ({"gt_index": None, "answer": None}, "has no answer"),
    ],
)
def test_bad_rounds(tmp_path, change, message):
    content = small_dialogs()
    content["data"]["dialogs"][1]["dialog"][1] |= change
    with pytest.raises(InputError, match=rf"d\.json, dialogs\[1\].*{message}"):
        read_dialogs(write_json(tmp_path / "d.json", content))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": -4}, "'-4' is not an image id"),
        ({"caption": None}, "caption"),
        ({"dialog": []}, "no rounds"),
        ({"dialog": [{"question": 0}]}, "needs answer_options"),
        ({"dialog": [{"question": 0, "answer_options": [0] * 4}], "round_id": 0}, "round_id is 0"),
    ],
)
def test_bad_dialogs(tmp_path, change, message):
    content = small_dialogs()
    content["data"]["dialogs"][1] |= change
    with pytest.raises(InputError, match=message):
        read_dialogs(write_json(tmp_path / "d.json", content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", None, "No such file"),
        ("d.json", b'{"data": {"questions": ["a', "truncated"),
        ("d.json", b'{"version": NaN}', "near .*NaN"),
        ("d.json", b'{"data": {"questions": ["caf\xe9"]}}', "UTF-8"),
        ("d.json", "{}".encode("utf-16"), "UTF-8"),
        ("d.json", b'[{"image_id": 1}]', "A dialog file is"),
        ("d.json", b'{"data": {"questions": [], "answers": [], "dialogs": []}}', "no dialogs"),
        ("d.json.gz", gzip.compress(b"{}", mtime=0)[:-5], "not a complete gzip"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_dialogs(tmp_path / name)


def test_dense_rounds_join_by_image_id(tmp_path, clean, capsys):
    entries = [
        {"image_id": "13", "round_id": 1, "relevance": RELEVANCE},
        {"image_id": 99, "round_id": 1, "relevance": RELEVANCE},
        {"image_id": 11, "round_id": 3, "gt_relevance": RELEVANCE[::-1]},
    ]
    relevance = join_dense(clean, read_dense(write_json(tmp_path / "dense.json", entries)))
    assert relevance.rows.tolist() == [2, 6]
    assert relevance.values.tolist() == [RELEVANCE[::-1], RELEVANCE]
    assert "1 of the 3 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"image_id": 99}], "None of the 1 images"),
        ([{"round_id": 0}], "round_id is 0.*are: 1, 2, 3"),
        ([{"relevance": [1, 0]}], "2 relevance values for the 4 options"),
        ([{"relevance": None}], "no relevance"),
        ([{"relevance": [0, 0, 0, 5]}], "between 0 and 1"),
        ([{"relevance": [0, 0, 0, "nan"]}], "between 0 and 1"),
        ([{"gt_relevance": [1, 1, 1, 1]}], "differ"),
        ([{}, {"round_id": 2}], "earlier entry"),
    ],
)
def test_bad_dense_files(tmp_path, clean, changes, message):
    entries = [{"image_id": 11, "round_id": 1, "relevance": RELEVANCE} | c for c in changes]
    with pytest.raises(InputError, match=message) as error:
        join_dense(clean, read_dense(write_json(tmp_path / "dense.json", entries)))
    assert "dense.json" in str(error.value)
