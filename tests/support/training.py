"""Runs the train command, and compares its run folders."""

import pytest
import torch
from safetensors.torch import load_file

from support.helpers import read_log
from vlfast.arguments import parse_recipe
from vlfast.train import train


@pytest.fixture
def flags(shards, tiny):
    def make(out, *more, name="visdial_base"):
        common = f"--recipe {name} --batch-size 4 --steps 8 --validate-every 3 --lr 1e-2 --warmup 2"
        paths = "--data", shards, "--init", tiny, "--out", out
        return [*common.split(), "--device", "cpu", *map(str, (*paths, *more))]

    return make


def launch(arguments):
    return train(*parse_recipe(arguments))


def assert_same_run(one, other):
    for file in "last/model.safetensors", "last/optimizer.safetensors":
        torch.testing.assert_close(load_file(one / file), load_file(other / file), rtol=0, atol=0)
    assert [(r["step"], r["loss"]) for r in read_log(one)] == [
        (r["step"], r["loss"]) for r in read_log(other)
    ]
