import numpy as np
import pytest
import torch
from support.cpu_kernels import lanes as lanes
from support.cpu_kernels import library as library

from vlfast.ops.dispatch import kernels
from vlfast.ops.lstm import Columns, Envelope, Packing, lstm


def problem(sequences, hidden, filler, dtype):
    """A packing, each word's object, and the words, the objects and the eight parameters."""
    torch.manual_seed(sequences)
    lengths = np.random.default_rng(sequences).integers(1, 9, sequences)
    packing = Packing.of(lengths, Envelope(lengths) if filler else None)[0]
    rows, layer = sum(packing.steps), torch.nn.LSTM(12 + 7, hidden, bidirectional=True)
    tensors = [3 * torch.randn(rows, 12), torch.randn(5, 7), *layer.parameters()]
    return packing, torch.randint(5, (rows,)), [one.detach().to(dtype) for one in tensors]


def results(packing, tags, tensors):
    """The states when scoring and when training, then every gradient."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    arguments = [Columns(leaves[0]), Columns(leaves[1], tags)], packing, [leaves[2:6], leaves[6:]]
    with torch.no_grad():
        scored = lstm(*arguments)
    states = lstm(*arguments)
    seed = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return scored, states.detach(), *torch.autograd.grad(states, leaves, seed.to(states.dtype))


@pytest.mark.parametrize(
    ("sequences", "hidden", "filler"), [(30, 16, False), (70, 37, False), (40, 24, True)]
)
def test_lstm_matches_float64(library, lanes, nan_buffers, sequences, hidden, filler):
    packing, tags, tensors = problem(sequences, hidden, filler, library)
    ours = results(packing, tags, tensors)
    with kernels("stock"):
        stock = results(packing, tags, tensors)
        exact = results(packing, tags, [tensor.double() for tensor in tensors])
    assert not torch.equal(ours[1], stock[1])
    for got, rounded, want in zip(ours, stock, exact, strict=True):
        assert (got - want).norm() <= 2 * (rounded - want).norm()


@torch.no_grad()
def test_lstm_checks_its_rows(library):
    packing, tags, (words, objects, *weights) = problem(4, 8, False, library)
    with pytest.raises(IndexError):
        lstm([Columns(words), Columns(objects, tags + 5)], packing, [weights[:4], weights[4:]])
    with pytest.raises(ValueError, match="rows"):
        lstm([Columns(words[1:]), Columns(objects, tags)], packing, [weights[:4], weights[4:]])
