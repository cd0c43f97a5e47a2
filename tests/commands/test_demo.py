"""The demo, run as the README gives it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.helpers import read_log

from vlfast.arguments import parse_recipe
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.evaluate import Evaluation, run
from vlfast.models.demo import FEATURE_SOURCE
from vlfast.train import train
from vlfast.visdial.demo import write_world
from vlfast.visdial.sharding import shard_visdial


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "vlfast.train", "--recipe", "visdial_dense"]
    command += ["--out", folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "this is the demo" in result.stderr
    return folder


def test_it_learns_from_near_chance(demo, tmp_path):
    arguments = ["--recipe", "visdial_base", "--max-steps", "0", "--out", str(tmp_path)]
    assert train(*parse_recipe(arguments))["ndcg"] < 0.2
    assert read_log(demo, "validation.jsonl")[0]["ndcg"] > 0.6


def test_dense_finetuning_raises_ndcg(demo):
    start, end = (record["ndcg"] for record in read_log(demo, "validation.jsonl"))
    assert json.loads((demo / "metrics.json").read_text())["ndcg"] == end > start + 0.05


@pytest.mark.parametrize(("shuffled", "most"), [("regions", 0.4), ("history", 0.7)])
def test_it_needs_both_the_regions_and_the_history(demo, tmp_path, shuffled, most):
    dialogs, dense, features = write_world(tmp_path, "val")
    rng = np.random.default_rng(0)
    if shuffled == "regions":
        ids, rest = zip(
            *(line.split("\t", 1) for line in features.read_text().splitlines()), strict=True
        )
        features.write_text("\n".join(map("\t".join, zip(rng.permutation(ids), rest, strict=True))))
    else:
        content = json.loads(dialogs.read_text())
        rounds = [dialog["dialog"] for dialog in content["data"]["dialogs"]]
        for turns, first in zip(rounds, rng.permutation([r[0] for r in rounds]), strict=True):
            turns[0] = first
        dialogs.write_text(json.dumps(content))
    tokenizer = Tokenizer.load(demo / "best")
    shard_visdial(dialogs, tmp_path, "val", tokenizer, dense, [features], FEATURE_SOURCE)
    metrics = run(Evaluation(checkpoint=(demo / "best",), data=tmp_path, out=tmp_path / "scores"))
    assert metrics["ndcg"] < most
