"""`python -m vlfast.predict`: from a file of rows to a file of answers."""

import csv
import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
from PIL import Image
from support.asking import TEXT_ONLY, assert_same_ranking
from support.helpers import ENCODER, TINY, TOKENIZER, random_model, write_checkpoint
from support.row_files import random_rows, write_rows

import vlfast
from vlfast import evaluate, predict
from vlfast.data.features.stored import ImageFeatures
from vlfast.data.files.predictions import PredictionFile
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.visdial import given_images
from vlfast.visdial.choices import shard_choices
from vlfast.vision.flags import RegionFlags


@pytest.fixture
def given(shards, tiny, tmp_path):
    return predict.Prediction(
        checkpoint=tiny,
        rows=write_rows(tmp_path / "rows.jsonl", random_rows()),
        features=(shards / "files/val/features.tsv",),
        feature_source="test",
        out=tmp_path / "out/answers.jsonl",
        device="cpu",
    )


def answers(given, **changes):
    predict.run(given := replace(given, **changes))
    return [json.loads(line) for line in given.out.read_bytes().splitlines()]


def pairs(record):
    return [(entry["option"], entry["score"]) for entry in record["ranking"]]


def start_for(data, tokenizer, folder):
    """A tiny random model that suits the shards."""
    manifest = Split(data, "train").manifest
    config = replace(TINY, vocab_size=tokenizer.size, v_feature_size=manifest.feature_width)
    config = replace(config, v_target_size=manifest.classes or TINY.v_target_size)
    weights, source = random_model(config, deviation=0.1).state_dict(), manifest.feature_source
    Checkpoint("test", config, weights, lambda: tokenizer, feature_source=source).save(
        weights, folder
    )
    return folder


@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_the_scores_are_those_of_evaluate(given, tmp_path, attention):
    checkpoint, data = write_checkpoint(tmp_path / "model", attention=attention), tmp_path / "data"
    shard_choices(given.rows, data, "val", TOKENIZER, RegionFlags(given.features, "test"))
    settings = {"checkpoint": (checkpoint,), "data": data, "device": "cpu"}
    evaluate.run(evaluate.Evaluation(out=tmp_path / "scores", **settings))
    ids = [entry["id"] for entry in json.loads((tmp_path / "scores/ranks.json").read_text())]
    scores = dict(zip(ids, np.load(tmp_path / "scores/scores.npz")["scores"], strict=True))
    for found, row in zip(answers(given, checkpoint=checkpoint), random_rows(), strict=True):
        assert list(found) == ["id", "answer", "ranking"]
        assert (found["id"], found["answer"]) == (row["id"], found["ranking"][0]["option"])
        assert_same_ranking(pairs(found), [*zip(row["options"], scores[row["id"]], strict=False)])


def test_every_format_and_any_number_of_kept_images_give_the_same(given, tmp_path, monkeypatch):
    read, reads = ImageFeatures.read, []
    monkeypatch.setattr(ImageFeatures, "read", lambda *one: reads.append(1) or read(*one))
    expected = answers(given)
    assert len(reads) == 1 + len({row["image"] for row in random_rows()})  # one is for the width
    monkeypatch.setattr(given_images, "RECENT_IMAGES", 2)
    for name in "rows.csv", "rows.json", "rows.parquet":
        assert answers(given, rows=write_rows(tmp_path / name, random_rows())) == expected


def test_csv_stays_text(tmp_path, monkeypatch):
    texts = ["=1+1", "@SUM(A1)", '-x,"y"\nz', "é;\t=2", "007"]
    rows = [{"key": text, "question": "w1", "options": [text]} for text in texts]
    flags = {"checkpoint": write_checkpoint(tmp_path / "model", TEXT_ONLY), "columns": "id=key"}
    flags |= {"rows": write_rows(tmp_path / "rows.jsonl", rows), "out": tmp_path / "out.csv"}
    monkeypatch.setattr("sys.argv", ["predict", *(f"--{k}={v}" for k, v in flags.items())])
    predict.main()
    with flags["out"].open(newline="", encoding="utf-8") as file:
        found = list(csv.DictReader(file))
    guarded = ["'" + text for text in texts[:3]] + texts[3:]
    assert [row["id"] for row in found] == [row["answer"] for row in found] == guarded
    assert [json.loads(row["ranking"])[0]["option"] for row in found] == texts


def test_only_unedited_predictions_are_replaced(given, tmp_path):
    rows = given.rows.read_bytes()
    with pytest.raises(InputError, match="is not a file of predictions"):
        answers(given, out=given.rows)
    assert given.rows.read_bytes() == rows
    assert answers(given) == answers(given)
    given.out.write_bytes(edited := given.out.read_bytes() + b"mine")
    with pytest.raises(InputError, match="Choose another --out"):
        answers(given)
    assert given.out.read_bytes() == edited

    def appearing():
        (tmp_path / "late.csv").write_text("mine")
        yield 1, [("yes", 0.0)]

    with pytest.raises(InputError, match="Choose another --out"):
        PredictionFile(tmp_path / "late.csv").write(appearing())
    assert (tmp_path / "late.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"options": "w1|w2"}, {}, r"bad.jsonl, line 15: Its options must be a list"),
        ({"image": None}, {}, r"bad.jsonl, line 15: It has no image"),
        ({"image": 999}, {}, "The missing ids: 999"),
        ({}, {"feature_source": "other"}, "holds other features .* trained on test features"),
        ({}, {"features": (), "feature_source": None}, "Give --features"),
        ({}, {"features": (), "feature_source": None, "images": ("/",)}, "cannot make from an"),
    ],
)
def test_a_fault_leaves_earlier_predictions_whole(given, tmp_path, row, changes, message):
    expected, rows = answers(given), random_rows()
    before = {path: path.read_bytes() for path in given.out.parent.iterdir()}
    bad = write_rows(tmp_path / "bad.jsonl", [*rows, rows[0] | row])
    with pytest.raises(InputError, match=message):
        answers(given, rows=bad, **changes)
    assert {path: path.read_bytes() for path in given.out.parent.iterdir()} == before
    assert answers(given) == expected


def test_aokvqa_comes_out_as_answers(real_data, tmp_path):
    path, data, tokenizer = (
        real_data / "aokvqa/val.json.gz",
        tmp_path / "d",
        Tokenizer.load(ENCODER),
    )
    columns = "id=question_id", "image=image_id", "options=choices", "label=correct_choice_idx"
    regions = {"features": (real_data / "coco/regions.h5",), "feature_source": "coco-objects"}
    shard_choices(path, data, "train", tokenizer, RegionFlags(**regions), columns)
    settings = {"data": data, "init": start_for(data, tokenizer, tmp_path / "start"), "steps": 2}
    settings |= {"val_split": "train", "validate_start": False, "validate_every": 2}
    run = vlfast.fit("visdial_fast", out=tmp_path / "run", device="cpu", **settings)

    given = {"checkpoint": run.path, "rows": path, "columns": columns, "device": "cpu", **regions}
    found = answers(predict.Prediction(out=tmp_path / "answers.jsonl", **given))
    rows = json.loads(gzip.decompress(path.read_bytes()))
    assert [one["id"] for one in found] == [row["question_id"] for row in rows]
    right = [
        one["answer"] == row["choices"][row["correct_choice_idx"]]
        for one, row in zip(found, rows, strict=True)
    ]
    assert np.mean(right) == pytest.approx(run.metrics["r1"], abs=2 / len(rows))


@pytest.mark.usefixtures("real_data")  # which also says that models may be downloaded
def test_real_photos_go_from_rows_to_answers_through_dinov2(tmp_path):
    """The rows differ only in their photos, and the mirrored ones are new to the model."""
    names, options = ["chelsea", "coffee", "astronaut"], ["w1", "w2", "w3"]
    for name in names:
        Image.fromarray(pixels := getattr(skimage.data, name)()).save(tmp_path / f"{name}.jpg")
        Image.fromarray(pixels[:, ::-1]).save(tmp_path / f"mirrored_{name}.jpg")

    def rows(start):
        asked = {"question": "w0", "options": options}
        each = [asked | {"image": f"{start}{n}.jpg", "label": at} for at, n in enumerate(names)]
        return write_rows(tmp_path / f"{start}rows.jsonl", each)

    flags = RegionFlags(images=(tmp_path,), backbone="facebook/dinov2-small", devices=("cpu",))
    shard_choices(rows(""), data := tmp_path / "data", "train", TOKENIZER, flags)
    settings = {"data": data, "init": start_for(data, TOKENIZER, tmp_path / "start"), "steps": 80}
    settings |= {"lr": 1e-2, "image_lr": None, "dropout": 0, "token_mask_rate": 0, "batch_size": 3}
    settings |= {"validate_every": 80, "device": "cpu"}
    run = vlfast.fit("visdial_fast", out=tmp_path / "run", **settings)
    given = {"checkpoint": run.path, "rows": rows("mirrored_"), "images": (tmp_path,)}
    found = answers(predict.Prediction(out=tmp_path / "answers.jsonl", device="cpu", **given))
    assert [one["answer"] for one in found] == options
