"""A-OKVQA's own file, with COCO's boxes. This checks the path, not accuracy."""

import gzip
import json
import sys
from dataclasses import replace

import pytest
from support.helpers import ENCODER, TINY, random_model, read_log, recipe
from support.row_files import write_rows

from vlfast import shard
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.evaluate import Evaluation, run
from vlfast.models.checkpoint import Checkpoint
from vlfast.train import train

COLUMNS = "id=question_id", "image=image_id", "label=correct_choice_idx"


def test_aokvqa_goes_in_as_it_is(real_data, tmp_path, monkeypatch):
    def convert(path, options="choices"):
        flags = (
            *("--rows", path, "--columns", *COLUMNS, f"options={options}", "--hold-out", 0.1),
            *("--features", real_data / "coco/regions.h5", "--feature-source", "coco-objects"),
            *("--text-encoder", ENCODER, "--split", "train", "--out", tmp_path / path.suffix[1:]),
        )
        monkeypatch.setattr(sys, "argv", ["shard", "choices", *map(str, flags)])
        shard.main()
        return [Split(tmp_path / path.suffix[1:], name).manifest for name in ("train", "val")]

    manifests = convert(original := real_data / "aokvqa/val.json.gz")
    rows = json.loads(gzip.decompress(original.read_bytes()))
    assert sum(one.items["rounds"] for one in manifests) == len(rows)
    assert sum(one.samples for one in manifests) == len({row["image_id"] for row in rows})
    sheet = [row | dict(zip("ABCD", row["choices"], strict=True)) for row in rows]
    assert convert(write_rows(tmp_path / "rows.csv", sheet, delimiter=";"), "A,B,C,D") == manifests
    for suffix in ".jsonl", ".parquet":
        assert convert(write_rows(tmp_path / f"rows{suffix}", rows)) == manifests

    tokenizer, data = Tokenizer.load(ENCODER), tmp_path / "gz"
    config = replace(TINY, vocab_size=tokenizer.size, v_feature_size=81, v_target_size=81)
    weights = random_model(config, deviation=0.02).state_dict()
    start = Checkpoint(
        "test", config, weights, lambda: tokenizer, feature_source="coco-objects", inputs={}
    )
    start.save(weights, tmp_path / "start")
    settings = recipe("visdial_fast", data, tmp_path / "start", steps=3, out=tmp_path / "run")
    train("visdial_fast", settings)
    assert read_log(tmp_path / "run")[0]["softmax_loss"] == pytest.approx(1.386, abs=0.02)  # log 4

    best, out = tmp_path / "run/best", tmp_path / "scores"
    metrics = run(Evaluation(checkpoint=(best,), data=data, out=out, device="cpu"))
    labels = {row["question_id"]: row["correct_choice_idx"] for row in rows}
    entries = json.loads((out / "ranks.json").read_text())
    right = [entry["ranks"][labels[entry["id"]]] == 1 for entry in entries]
    assert len(right) == manifests[1].items["rounds"]
    assert metrics["r1"] == pytest.approx(sum(right) / len(right))
