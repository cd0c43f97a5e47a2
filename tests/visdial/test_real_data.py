"""Real dialogs and a pretrained encoder, for a few steps. This checks the path, not accuracy."""

import itertools
import json

import pytest
from support.helpers import ENCODER, read_log

from vlfast.arguments import parse_recipe
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.evaluate import Evaluation, run
from vlfast.train import train
from vlfast.visdial.sharding import shard_visdial

DIALOGS = 2


@pytest.fixture
def data(real_data, tmp_path):
    """The first val dialogs as both splits, each given the features of some other image."""
    content = json.loads((real_data / "visdial/val.json").read_text())
    del content["data"]["dialogs"][DIALOGS:]
    (tmp_path / "dialogs.json").write_text(json.dumps(content))
    lines = itertools.cycle((real_data / "features/coco_obj36.tsv").read_text().splitlines())
    with (tmp_path / "features.tsv").open("w") as file:
        for dialog in content["data"]["dialogs"]:
            print(dialog["image_id"], next(lines).partition("\t")[2], sep="\t", file=file)
    tokenizer, dense = Tokenizer.load(ENCODER), real_data / "visdial/val_dense.json"
    for split in "train", "val":
        shard_visdial(
            tmp_path / "dialogs.json",
            tmp_path,
            split,
            tokenizer,
            dense,
            [tmp_path / "features.tsv"],
        )
    return tmp_path


def test_base_then_dense_in_shared_mode(data, real_data):
    common = ["--data", str(data), "--batch-size", "2", "--max-steps", "2", "--val-dialogs", "1"]
    base = ["--recipe", "visdial_base", "--text-encoder", ENCODER, "--attention", "shared"]
    train(*parse_recipe([*base, *common, "--out", str(data / "base")]))
    dense = ["--recipe", "visdial_dense", "--init", str(data / "base/best"), "--no-validate-start"]
    train(*parse_recipe([*dense, *common, "--out", str(data / "dense")]))
    assert read_log(data / "base")[0]["nsp_loss"] == pytest.approx(0.693, abs=0.1)
    assert [record["step"] for record in read_log(data / "dense")] == [1, 2]

    out = data / "scores"
    metrics = run(Evaluation(checkpoint=(data / "dense/best",), data=data, out=out))
    assert len(json.loads((out / "ranks.json").read_text())) == 10 * DIALOGS
    files = {"dialogs": data / "dialogs.json", "dense": real_data / "visdial/val_dense.json"}
    assert run(Evaluation(ranks=out / "ranks.json", out=out, **files)) == pytest.approx(metrics)
