"""Averaging options into single rows: the op, the setting, and what checkpoints keep of it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import TINY, gradients, recipe, updates, write_checkpoint

from vlfast.engine.loader import to_device
from vlfast.errors import InputError
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint
from vlfast.ops.average import Runs, average
from vlfast.train import train
from vlfast.visdial import Ranker
from vlfast.visdial.settings import wide_layers

DEEP = replace(TINY, num_hidden_layers=4, t_biattention_id=(3,))
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
QUESTION = "w1 w2", [("w3", "w4 w5")], "w6", ["w7 w8 w9", "w10", "w11 w12"]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("spare_rows", "spare_runs"), [(0, 0), (0, 5), (3, 64), (200, 64)])
def test_average_and_its_filler(device, dtype, spare_rows, spare_runs):
    torch.manual_seed(0)
    lengths = np.array([1, 1, 60, 3, 1, 7], np.int32)
    real = int(lengths.sum())
    runs = Runs.of(lengths, real + spare_rows, len(lengths) + spare_runs)
    rows = (3 + torch.randn(real + spare_rows, 40)).to(device, dtype).requires_grad_()
    out = average(rows, to_device(runs, torch.device(device)))
    (grad,) = torch.autograd.grad(out, rows, weights := torch.randn_like(out))

    exact = torch.stack([run.mean(0) for run in rows[:real].double().split(lengths.tolist())])
    (exact_grad,) = torch.autograd.grad(exact, rows, weights[: len(lengths)].double())
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
    torch.testing.assert_close(out[: len(lengths)], exact.to(dtype), **tolerance)
    torch.testing.assert_close(grad, exact_grad, **tolerance)
    assert not out[len(lengths) :].any()


def test_a_share_of_the_depth_is_rounded_up_to_at_least_two_layers():
    assert [wide_layers("25%", depth) for depth in (2, 3, 6, 12, 13, 24)] == [None, 2, 2, 3, 4, 6]
    assert [wide_layers(n, 6) for n in (None, 1, 5, 6, 7, "100%")] == [None, 1, 5, *[None] * 3]


@pytest.mark.parametrize("value", [0, -1, "half", "25"])
def test_a_bad_number_of_layers_is_refused(value, shards, tiny):
    with pytest.raises(InputError, match="--option-layers must be"):
        recipe("visdial_fast", shards, tiny, option_layers=value)


def test_joint_attention_never_narrows(shards, tmp_path):
    init = write_checkpoint(tmp_path, DEEP, attention="shared", option_layers=2)
    joint = recipe("visdial_fast", shards, init, attention="joint")
    assert make_task(joint).inputs.option_layers is None
    with pytest.raises(InputError, match="--option-layers needs --attention shared"):
        make_task(replace(joint, option_layers=2))


def test_init_converts_a_model_and_later_stages_follow_it(shards, tmp_path, capsys):
    text = replace(DEEP, two_stream=False)
    old = write_checkpoint(tmp_path / "old", text, attention="shared")

    def stage(name, init, out, **changes):
        train(name, recipe(name, shards, init, max_steps=0, out=tmp_path / out, **changes))
        ranked = Ranker.from_checkpoint(tmp_path / out).rank(*QUESTION)
        return load_checkpoint(tmp_path / out).inputs["option_layers"], ranked

    wide = Ranker.from_checkpoint(old).rank(*QUESTION)
    assert stage("visdial_dense", old, "kept") == (None, wide)
    assert "Converting" not in capsys.readouterr().err
    layers, narrow = stage("visdial_text_fast", old, "fast")
    assert "from 4 to 2 option layers" in capsys.readouterr().err
    assert layers == 2 and narrow != wide
    assert stage("visdial_dense", tmp_path / "fast", "dense") == (2, narrow)
    assert stage("visdial_dense", tmp_path / "fast", "back", option_layers="100%") == (None, wide)


@pytest.mark.parametrize("recorded", [0, 4, "2", 1.5])
def test_a_damaged_record_is_refused(recorded, tmp_path):
    path = write_checkpoint(tmp_path, DEEP, attention="shared") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"option_layers": recorded}))
    with pytest.raises(InputError, match="records option_layers"):
        Ranker.from_checkpoint(tmp_path)


@pytest.mark.parametrize("max_rows", [30, 100])
def test_splitting_changes_no_gradient_with_masked_words_and_regions(shards, tmp_path, max_rows):
    masks = {"token_mask_rate": 0.3, "region_mask_rate": 0.3, "dropout": 0.0}
    whole = recipe("visdial_fast", shards, write_checkpoint(tmp_path, DEEP), **masks)
    trainers = [updates(one, torch.float64) for one in (whole, replace(whole, max_rows=max_rows))]
    assert trainers[0].task.inputs.option_layers == 2
    assert len(trainers[1].batch(1).passes) > 1
    torch.testing.assert_close(*map(gradients, trainers))


def test_int8_scores_follow_the_float_ones(tmp_path):
    text = replace(DEEP, two_stream=False, hidden_size=64, intermediate_size=64)
    scores = {}
    for layers, precision in (2, "float32"), (2, "int8"), (None, "float32"):
        path = write_checkpoint(tmp_path, text, None, 0.1, attention="shared", option_layers=layers)
        ranked = Ranker.from_checkpoint(path, device="cpu", precision=precision).rank(*QUESTION)
        scores[layers, precision] = torch.tensor([score for _, score in sorted(ranked)])
    narrow, rounded, wide = scores.values()
    assert 0 < (rounded - narrow).norm() < 0.2 * (wide - narrow).norm()


def test_every_way_of_asking_narrows(tmp_path):
    text = replace(DEEP, two_stream=False)
    path = write_checkpoint(tmp_path, text, attention="shared", option_layers=2)
    ranker = Ranker.from_checkpoint(path)
    best = ranker.rank(*QUESTION)[0]
    row = dict(zip(("caption", "history", "question", "options"), QUESTION, strict=True))
    (many,) = ranker.rank_many([row])
    explained = ranker.explain(*QUESTION[:3], best.option)
    assert [many[0].score, explained.score] == pytest.approx([best.score] * 2, abs=1e-5)
