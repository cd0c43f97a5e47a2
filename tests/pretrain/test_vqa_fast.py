"""Where `vqa_fast` starts, what it fits, and how its logits are read."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import TINY, recipe, write_checkpoint
from support.pretrain_helpers import ANSWERS, write_vqa

from vlfast.arguments import parse_recipe
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.model import AnswerHead
from vlfast.pretrain.sentences import SentenceReader
from vlfast.pretrain.vqa import choose
from vlfast.recipes import vqa_fast
from vlfast.train import train


@pytest.fixture
def given(tmp_path):
    return write_vqa(tmp_path), write_checkpoint(tmp_path / "text", replace(TINY, two_stream=False))


@pytest.mark.parametrize("objective", ["binary", "softmax"])
def test_a_fitted_head_starts_at_the_answers_shares(given, objective):
    task = make_task(recipe("vqa_fast", *given, objective=objective))
    votes = task.reader.table["votes"]
    shares = torch.tensor([(votes == label).mean() for label in range(len(ANSWERS))]).float()
    bias = task.model.answer_head.decoder.bias
    chances = bias.exp() if objective == "softmax" else bias.sigmoid()
    torch.testing.assert_close(chances, shares, atol=0.005, rtol=0)


@pytest.mark.parametrize("width", [32, 768])
def test_a_fitted_head_keeps_the_scale_of_its_input(width):
    head = AnswerHead(width, 500).requires_grad_(False)
    for layer in head.hidden, head.decoder:
        layer.weight.normal_(0, 0.02)
        layer.bias.zero_()
    head.start_at(torch.zeros(500))
    assert head(torch.randn(200, width), 0.0).std().item() == pytest.approx(1, abs=0.1)


def test_only_a_new_head_is_fitted(given, tmp_path):
    assert not make_task(recipe("vqa_pretrain", *given)).model.answer_head.decoder.bias.any()
    new = make_task(recipe("vqa_fast", *given)).model.answer_head
    train("vqa_fast", recipe("vqa_fast", *given, steps=2, out=tmp_path / "run"))
    trained = load_checkpoint(tmp_path / "run").weights
    again = make_task(recipe("vqa_fast", given[0], tmp_path / "run")).model.answer_head
    for name in "decoder.bias", "decoder.gain":
        assert not torch.equal(trained[f"answer_head.{name}"], new.get_parameter(name))
        assert torch.equal(trained[f"answer_head.{name}"], again.get_parameter(name))


def test_the_softmax_shares_a_question_among_its_answers():
    logits = torch.tensor([[0.5, 0.25, 0.25]]).log().expand(3, 3) + 7
    targets = torch.tensor([[1.0, 0, 0], [0.3, 0.9, 0], [0, 0, 0]])
    expected = torch.tensor([1, 1.75, 0]) * math.log(2)
    torch.testing.assert_close(vqa_fast().loss(logits, targets), expected)


def test_an_ensemble_reads_each_head_as_it_was_trained(given, tmp_path):
    split, members = make_task(recipe("vqa_fast", *given)).reader.split, []
    for objective, chances in ("binary", [0.9, 0.7, 0.1]), ("softmax", [0.2, 0.7, 0.1]):
        out = tmp_path / objective
        train("vqa_fast", recipe("vqa_fast", *given, objective=objective, steps=1, out=out))
        saved = load_checkpoint(out)
        model, chances = saved.scoring_model(), torch.tensor([*chances, 0, 0, 0]).clamp(min=1e-6)
        model.answer_head.decoder.gain.zero_()
        # A softmax ignores the shift, which would make every sigmoid 1.
        model.answer_head.decoder.bias.copy_(
            chances.log() + 60 if objective == "softmax" else chances.logit()
        )
        members.append((model, SentenceReader(split, saved), 1.0))
    for chosen, answer in (members[:1], 0), (members[1:], 1), (members, 1):
        assert np.array_equal(choose(chosen, 1000, 1, 3), [answer] * 3)


def test_the_demo_learns(tmp_path):
    assert train(*parse_recipe(["--recipe", "vqa_fast", "--out", str(tmp_path)]))["accuracy"] > 0.35
