"""Dense finetuning that is held near its starting model's scores."""

import shutil
from dataclasses import replace

import pytest
import torch
from support.helpers import gradients, read_log, recipe, updates, write_checkpoint

from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint
from vlfast.train import train
from vlfast.visdial.anchor import FILE
from vlfast.visdial.scoring import score_rounds

NAME = "visdial_dense_fast"


@pytest.fixture
def start(tmp_path):
    return write_checkpoint(tmp_path / "start", deviation=0.2)


@pytest.mark.parametrize("mode", [{}, {"attention": "shared", "option_layers": 1}])
def test_the_loss_is_the_divergence_from_the_starting_scores(shards, start, mode):
    trainer = updates(recipe(NAME, shards, start, batch_size=99, dropout=0.0, **mode))
    task = trainer.task

    def log_chances():
        return score_rounds(task.model.eval(), task.reader, task.items, 1000, 1).log_softmax(1)

    def loss():
        return gradients(trainer)[0][trainer.batch(1).names.index("anchor")].item()

    before = log_chances()
    assert loss() == pytest.approx(0, abs=1e-6)
    trainer.optimizer.weights()["match_head.weight"].normal_(0, 3)
    expected = (before.exp() * (before - log_chances())).sum(1).mean().item()
    assert expected > 0.01
    assert loss() == pytest.approx(trainer.settings.anchor_weight * expected, rel=1e-3)


def test_it_follows_a_draw_of_some_options_and_ignores_dropout(shards, start):
    trainer = updates(recipe(NAME, shards, start, options=3, dropout=0.5))
    trainer.task.model.dropout = 0.0
    for step in 1, 2, 3:
        assert gradients(trainer, step)[0][0].item() == pytest.approx(0, abs=1e-6)


def test_a_run_resumes_without_its_starting_model(shards, start, tmp_path):
    settings = recipe(NAME, shards, start, steps=4, lr=1e-2, out=tmp_path / "resumed")
    train(NAME, replace(settings, out=tmp_path / "whole"))
    train(NAME, replace(settings, max_steps=2))
    shutil.rmtree(start)

    kept = (settings.out / "last" / FILE).resolve()
    kept.rename(tmp_path / "aside")
    with pytest.raises(InputError, match=f"{FILE} is missing"):
        train(NAME, settings)
    (tmp_path / "aside").rename(kept)

    train(NAME, settings)
    whole, resumed = (load_checkpoint(tmp_path / n / "last").weights for n in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert read_log(settings.out)[-1]["anchor_loss"] > 0


def test_other_objectives_refuse_it(shards, start):
    with pytest.raises(InputError, match="--anchor-weight needs --objective dense"):
        recipe("visdial_fast", shards, start, anchor_weight=1.0)
