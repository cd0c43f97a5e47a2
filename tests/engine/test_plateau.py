"""The plateau schedule, early stopping and L2 Adam, against torch's own."""

import numpy as np
import pytest
import torch
from support.helpers import read_log, recipe

from vlfast.engine.optimizer import Adam
from vlfast.engine.schedule import out_of_patience, plateau_cut
from vlfast.engine.task import Group
from vlfast.train import train
from vlfast.visdial.task import VisDialTask


@pytest.mark.parametrize("seed", range(20))
def test_cuts_equal_torchs(seed):
    scores = (np.random.default_rng(seed).choice([-2, 0, 1e-3, 3], 30).cumsum() / 100 + 1).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 1, cooldown=2)
    for count, score in enumerate(scores, 1):
        theirs.step(score)
        assert plateau_cut(scores[:count]) == optimizer.param_groups[0]["lr"]


def test_patience_counts_from_the_earliest_best():
    assert not out_of_patience([1, 2, 2, 2, 2], 4)
    assert out_of_patience([1, 2, 2, 2, 2, 2], 4)
    assert not out_of_patience([2, 1, 1], None)


@pytest.mark.parametrize("pause", [None, 5])
def test_a_stalled_run_cuts_its_rate_and_stops(shards, tiny, tmp_path, monkeypatch, pause):
    monkeypatch.setattr(VisDialTask, "validate", lambda self: {"mrr": 0.5})
    changes = {"schedule": "plateau", "patience": 4, "validate_every": 2, "lr": 1e-3}
    for max_steps in pause, None:
        train(
            "test",
            recipe("visdial_base", shards, tiny, out=tmp_path, max_steps=max_steps, **changes),
        )
    assert [record["lr"] for record in read_log(tmp_path)] == [1e-3] * 6 + [5e-4] * 4


def test_l2_adam_with_clipping_equals_torchs():
    torch.manual_seed(0)
    start = torch.randn(70)
    model, expected = torch.nn.ParameterList([start.clone()]), start.clone().requires_grad_()
    ours = Adam(model, lambda name: Group(0.1, 1e-4), rule="l2", clip_norm=1.0)
    theirs = torch.optim.Adam([expected], 0.1, weight_decay=1e-4)
    for step, scale in enumerate([10, 0.01, 1e-4, 3], 1):
        expected.grad = scale * torch.randn(70)
        loss = model[0] @ expected.grad
        ours.accumulate(loss)
        norm = ours.step(step, lambda peak: peak, loss.detach())
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(expected, 1.0))
        theirs.step()
        torch.testing.assert_close(model[0].data, expected.data)
