"""Passes fit the memory that they are given, and graphs and streams stay within their limits."""

import itertools
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pytest
import torch
from support.fused import Rerun, sized
from support.helpers import random_model

from vlfast.engine import graphs
from vlfast.engine.loader import to_device
from vlfast.errors import InputError
from vlfast.models.examples import Example, Image, Piece
from vlfast.models.packing import pack
from vlfast.models.splitting import kept_values, split_rounds
from vlfast.ops import streams
from vlfast.ops.dispatch import extension

DEEP = replace(
    sized(64),
    num_hidden_layers=6,
    v_num_hidden_layers=5,
    v_hidden_size=64,
    v_num_attention_heads=1,
    intermediate_size=320,
    v_intermediate_size=96,
    t_biattention_id=(3, 4, 5),
    v_biattention_id=(0, 1, 2),
)


def example(tokens, regions, options=1):
    context = np.full(tokens, 7, np.int32)
    distinct = [np.array(divmod(number, 10), np.int32) + 5 for number in range(options)]
    one = extension.Round(context, np.zeros_like(context), distinct)
    return Example(one, Image(np.ones((regions, 8), "f4"), np.ones((regions, 5), "f4")))


def saved_bytes(model, tokens, regions):
    inputs = to_device(pack([Piece(example(tokens, regions), 0, 1)], False).inputs, model.device)
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(inputs)
    return sum(storage.nbytes() for storage in storages.values())


def test_the_budget_knows_what_the_kernels_keep(kernel_device):
    model = random_model(DEEP).to(kernel_device).train()
    model.dropout = 0.1
    for parameter in model.compute_parameters():
        parameter.data = parameter.data.bfloat16()
    base = saved_bytes(model, 4, 4)
    per_row = (saved_bytes(model, 20, 4) - base) / 16, (saved_bytes(model, 4, 20) - base) / 16
    for measured, values in zip(per_row, kept_values(DEEP), strict=True):
        assert 0.85 * 2 * values < measured <= 2 * values


@pytest.mark.parametrize(
    ("max_rows", "expected"), [(1000, [100]), (999, [50, 50]), (499, [33, 33, 34]), (5, [1] * 100)]
)
def test_a_round_is_cut_into_the_fewest_equal_pieces(max_rows, expected):
    (chunks,) = split_rounds([example(5, 3, options=100)], False, max_rows)
    assert [piece.end - piece.first for (piece,) in chunks] == expected


@pytest.mark.parametrize("crowded", [False, True])
def test_beyond_the_limit_no_pass_runs_beside_a_crowded_pool(monkeypatch, crowded):
    monkeypatch.setattr(graphs, "Recorder", Rerun)
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(graphs, "is_crowded", lambda device: crowded)
    run, held = graphs.Graphs(lambda rows: rows.sum(), torch.device("cpu")), []
    for rows in range(1, 7):
        assert run(torch.ones(rows)) == rows
        held.append(len(run))
    assert held == ([0, 1, 2, 0, 1, 2] if crowded else [0, 1, 2, 2, 2, 2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_graphs_start_afresh_and_outlive_those_of_others(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(graphs, "is_crowded", lambda device: True)
    device = torch.device("cuda", 0)
    lasting, passing = (graphs.Graphs(lambda rows: rows.T @ rows, device) for _ in range(2))
    for rows in range(4096, 4104):
        for run, count in (lasting, 4096), (passing, rows):
            assert run(torch.ones(count, 64, device=device)).eq(count).all()


class Owner:
    pass


@pytest.mark.parametrize("kind", ["imitated", "cuda"])
def test_side_streams_never_coincide(monkeypatch, kind):
    if kind == "imitated":
        pool = itertools.cycle(range(streams.POOL_SIZE))
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(pool))
        monkeypatch.setattr(streams, "_kept", {})
        monkeypatch.setattr(streams, "_lent", WeakKeyDictionary())
    elif not torch.cuda.is_available():
        pytest.skip("no GPU")
    device, lasting = torch.device("cuda", 0), Owner()
    held = [streams.kept(purpose, device) for purpose in ("prefetch", "vision", "reducer")]
    held.append(streams.exclusive(lasting, device))
    assert len(set(held)) == 4
    for _ in range(3 * streams.POOL_SIZE):
        assert streams.exclusive(Owner(), device) not in held
        assert streams.kept("prefetch", device) == held[0]
    owners = [Owner() for _ in range(streams.POOL_SIZE)]
    with pytest.raises(InputError, match="Too many models"):
        for owner in owners:
            streams.exclusive(owner, device)
    owners.clear()
