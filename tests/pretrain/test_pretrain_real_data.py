"""Real captions and questions with generated features. This checks the path, not accuracy."""

import gzip
import json
from dataclasses import replace

import pytest
from support.helpers import ENCODER, TINY, read_log
from support.pretrain_helpers import image_id, write_features

from vlfast import shard
from vlfast.arguments import parse_recipe
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.evaluate import Evaluation, run
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.model import Model
from vlfast.pretrain.answers import normalise
from vlfast.train import train


def test_cc_then_vqa(real_data, tmp_path, monkeypatch):
    def convert(method, image_ids, *flags):
        write_features(tmp_path / "features.tsv", image_ids)
        flags += "--features", tmp_path / "features.tsv", "--text-encoder", ENCODER
        flags += "--split", "train", "--out", tmp_path / method, "--feature-source", "test"
        monkeypatch.setattr("sys.argv", ["shard", method, *map(str, flags)])
        shard.main()
        return Split(tmp_path / method, "train")

    def fit(method, init):
        paths = "--data", tmp_path / method, "--init", init, "--out", tmp_path / f"{method}_run"
        flags = "--recipe", f"{method}_pretrain", "--steps", 3, "--batch-size", 32, *paths
        metrics = train(*parse_recipe(list(map(str, flags))))
        return paths[-1], read_log(paths[-1])[0], metrics

    captions = real_data / "cc/captions.tsv"
    ids = [image_id(line.split("\t")[1]) for line in captions.read_text("utf-8").splitlines()]
    split = convert("cc", ids[:900], "--captions", captions)
    assert (split.manifest.samples, split.manifest.details["rows_without_image"]) == (900, 100)

    tokenizer = Tokenizer.load(ENCODER)
    model = Model(replace(TINY, vocab_size=tokenizer.size))
    model.load({})
    start = Checkpoint(
        "", model.config, model.state_dict(), lambda: tokenizer, feature_source="test"
    )
    start.save(start.weights, tmp_path / "start")
    cc, first, _ = fit("cc", tmp_path / "start")
    assert first["words_loss"] == pytest.approx(10.33, abs=0.1)  # the log of 30,522
    assert first["alignment_loss"] == pytest.approx(0.693, abs=0.01)

    files = real_data / "vqa"
    records = json.loads(gzip.decompress((files / "annotations.json.gz").read_bytes()))
    records = {record["question_id"]: record for record in records["annotations"]}
    flags = "--questions", files / "questions.json.gz", "--answers", files / "answers_3129.json"
    flags += "--annotations", files / "annotations.json.gz", "--hold-out", 200
    split = convert("vqa", [record["image_id"] for record in records.values()], *flags)
    answers = split.manifest.details["answers"]
    assert len(answers) == 3129 and list(map(normalise, answers)) == answers
    assert (split.items["sentences"]["votes"] >= 0).any(1).mean() > 0.95

    vqa, first, metrics = fit("vqa", cc)
    assert first["answers_loss"] == pytest.approx(3129 * 0.693, rel=0.01)
    assert (
        run(Evaluation(checkpoint=(vqa,), data=tmp_path / "vqa", out=tmp_path / "out")) == metrics
    )
    submitted = json.loads((tmp_path / "out/answers.json").read_text())
    assert sorted(entry["question_id"] for entry in submitted) == sorted(records)[-200:]
