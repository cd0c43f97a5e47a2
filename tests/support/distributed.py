"""Runs on several ranks, and comparing them."""

import json
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from support.helpers import read_log
from vlfast.engine import ranks, reducer
from vlfast.engine.updates import Updates
from vlfast.methods import make_task

ENDLESS = "--steps", 100_000, "--validate-every", 100_000


@pytest.fixture
def flags(shards, tiny, tmp_path):
    def make(*more, out=tmp_path / "run"):
        common = "--recipe visdial_base --batch-size 5 --steps 6 --validate-every 3 --lr 1e-3 "
        common += "--warmup 2 --dropout 0 --device cpu --max-rows 600"
        paths = "--data", shards, "--init", tiny, "--out", out
        return [*common.split(), *map(str, (*paths, *more))]

    return make


def saved_step(out):
    return json.loads((out / "last/training.json").read_text())["step"]


def assert_same_to_rounding(one, other):
    weights = (load_file(out / "last/model.safetensors") for out in (one, other))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    for name in "log.jsonl", "validation.jsonl":
        for ours, theirs in zip(read_log(one, name), read_log(other, name), strict=True):
            assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-4)


def three_updates(recipes):
    """In float64, where a wrong sum cannot hide in rounding. Validates first."""
    found = []
    for settings in recipes:
        task = make_task(settings)
        task.model.double().eval()
        metrics = dict(task.validate())
        if not ranks.first():
            next(task.model.parameters()).data += 1  # the first rank's weights must prevail
        with patch.object(reducer, "BUCKET_BYTES", 20_000):
            trainer = Updates(task, settings)
        values = [trainer.apply(batch) for batch in trainer.batches(0, 3)]
        state = task.model.state_dict() | trainer.optimizer.state()
        found.append((metrics, values, torch.cat([part.flatten() for part in state.values()])))
    return found
