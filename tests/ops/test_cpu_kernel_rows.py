"""The CPU kernels that work row by row: add_norm, embed, GELU and dropout."""

import subprocess
import sys

import pytest
import torch
from support.cpu_kernels import DTYPES, assert_same_on_any_threads, assert_within_twice_stock
from support.cpu_kernels import lanes as lanes
from torch.nn import functional

from vlfast.errors import InputError
from vlfast.ops.add_norm import add_norm, add_norm_reference
from vlfast.ops.bias_gelu import bias_backward, bias_gelu
from vlfast.ops.dispatch import extension, kernels
from vlfast.ops.dropout import drop
from vlfast.ops.embed import embed, embed_reference
from vlfast.ops.gradient_sums import summing_into

EPS, TABLES = 1e-12, (50, 20, 3)
SHAPES = [(171, 7), (33, 16), (65, 17), (40, 31), (1, 384), (37, 768), (9, 1100), (4200, 20)]


def draw(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def results(function, inputs, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def doubled(tensors):
    return [tensor.double() for tensor in tensors]


def block(rows, width, dtype):
    """x, bias, residual, gain and shift, then the output's gradient."""
    x, residual, grad = draw(3, rows, width, dtype=dtype)
    bias, gain, shift = draw(3, width, seed=1) / 2
    return [x, bias.to(dtype), residual, gain + 1, shift], grad


def seeded_add_norm(rate):
    def function(*inputs):
        torch.manual_seed(0)
        return add_norm(*inputs, EPS, rate)

    return function


@DTYPES
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_add_norm_matches_float64(lanes, rows, width, rate, dtype):
    inputs, grad = block(rows, width, dtype)
    torch.manual_seed(0)
    kept = drop(torch.ones(rows, width), rate) != 0

    def masked(x, bias, *rest):
        return add_norm_reference((x + bias) * kept / (1 - rate), 0 * bias, *rest, EPS)

    ours = results(seeded_add_norm(rate), inputs, grad)
    assert_within_twice_stock(ours, *(results(masked, t, grad) for t in (inputs, doubled(inputs))))
    assert not ours[1][~kept].any()
    assert torch.equal(seeded_add_norm(rate)(*inputs), ours[0])  # without saving


@pytest.mark.parametrize("mode", ["fused", "stock"])
def test_gain_gradients_of_many_bf16_rows_are_precise(mode):
    inputs, grad = block(8000, 64, torch.bfloat16)
    exact = results(seeded_add_norm(0.0), doubled(inputs), grad)
    with kernels(mode):
        ours = results(seeded_add_norm(0.0), inputs, grad)
    for got, wanted in zip(ours[-2:], exact[-2:], strict=True):
        assert (got - wanted).norm() < 2**-8 * wanted.norm()  # one rounding of each term


def test_add_norm_keeps_the_variance_of_rows_far_from_zero(lanes):
    inputs, _ = block(5, 771, torch.float32)
    inputs[2] = inputs[2] + 4096
    stock, exact = (add_norm_reference(*t, EPS) for t in (inputs, doubled(inputs)))
    assert_within_twice_stock([add_norm(*inputs, EPS)], [stock], [exact])


@DTYPES
def test_add_norms_filler_rows_stay_finite_and_add_no_gradient(lanes, dtype):
    inputs, grad = block(6, 21, dtype)
    inputs[1].zero_()
    for tensor in inputs[0], inputs[2], grad:
        tensor[4:] = 0
    out, x_grad, *rest = results(seeded_add_norm(0.0), inputs, grad)
    assert out.isfinite().all() and not x_grad[4:].any()
    real = results(seeded_add_norm(0.0), [t[:4] if t.dim() == 2 else t for t in inputs], grad[:4])
    assert all(torch.equal(a[: len(b)], b) for a, b in zip(rest, real[2:], strict=True))


def test_add_norm_takes_no_rows_and_any_layout(lanes):
    function = seeded_add_norm(0.1)
    out, *grads = results(function, *block(0, 20, torch.float32))
    assert out.shape == (0, 20) and not any(grad.any() for grad in grads)
    inputs, grad = block(5, 20, torch.float32)
    views = [torch.stack([t, t], -1)[..., 1] for t in inputs]
    grad = grad[:1].expand(5, 20)
    assert all(
        map(torch.equal, results(function, views, grad), results(function, inputs, grad + 0))
    )


def test_add_norm_overwrites_only_a_temporary_x():
    (x, *rest), grad = block(5, 20, torch.float32)
    before = x.clone()
    results(seeded_add_norm(0.0), [x, *rest], grad)
    add_norm(x, rest[0], x, *rest[2:], EPS)
    with torch.no_grad():
        add_norm(x.requires_grad_(), *rest, EPS)
    assert torch.equal(x, before)


def test_add_norm_follows_torchs_rules_and_refuses_other_types():
    inputs = [tensor.requires_grad_() for tensor in block(3, 5, torch.float32)[0]]
    arguments = (*inputs, EPS, 0.1, torch.tensor([7]), True)
    torch.library.opcheck(torch.ops.vlfast.add_norm.default, arguments)
    with kernels("fused"), pytest.raises(InputError, match="not bfloat16 with float32"):
        add_norm(inputs[0].bfloat16(), *inputs[1:], EPS)


def embedding(rows, width):
    """The three tables, gain and shift; then the indices."""
    parameters = [draw(size, width, seed=size) / 20 for size in TABLES] + [*draw(2, width)]
    generator = torch.Generator().manual_seed(0)
    return parameters, [torch.randint(n, (rows,), generator=generator).int() for n in TABLES]


def embedder(indices, dtype=torch.float32):
    return lambda *leaves: embed(leaves[:3], indices, *leaves[3:], EPS, dtype)


@DTYPES
@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_embed_matches_float64(lanes, rows, width, dtype):
    parameters, indices = embedding(rows, width)
    grad, function = draw(rows, width, dtype=dtype, seed=1), embedder(indices, dtype)
    ours = results(function, parameters, grad)
    with kernels("stock"):
        stock = results(function, parameters, grad)
    exact = results(
        lambda *t: embed_reference(t[:3], indices, *t[3:], EPS), doubled(parameters), grad
    )
    assert_within_twice_stock(ours, stock, exact)
    with torch.no_grad():
        assert torch.equal(function(*parameters), ours[0])


def test_embed_adds_to_the_optimisers_sums_and_skips_a_frozen_table():
    parameters, indices = embedding(30, 12)
    grad = draw(30, 12)
    words, _, segments = results(embedder(indices), parameters, grad)[1:4]
    leaves = parameters[0].requires_grad_(), parameters[2].requires_grad_()
    total = torch.ones_like(words)
    with summing_into({leaves[0]: total}.get):
        out = embedder(indices)(*parameters)
        grads = torch.autograd.grad(out, leaves, grad, allow_unused=True)
    assert grads[0] is None and torch.equal(grads[1], segments)
    torch.testing.assert_close(total, words + 1)


@pytest.mark.parametrize("index", [-1, TABLES[1]])
def test_embed_refuses_an_index_outside_its_table(index):
    parameters, indices = embedding(4, 16)
    indices[1][3] = index
    with pytest.raises(IndexError, match=f"Index {index} lies outside"):
        embedder(indices)(*parameters)


def gelu_results(hidden, bias, grad):
    total = torch.zeros(len(bias))
    out = bias_gelu(hidden, bias, torch.empty_like(hidden))
    return out, bias_backward(grad, hidden, total, bias), total.to(bias.dtype)


@DTYPES
@pytest.mark.parametrize("spread", [0.1, 1, 6])
@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_gelu_matches_float64(lanes, rows, width, spread, dtype):
    hidden, grad = spread * draw(2, rows, width, dtype=dtype)
    inputs = hidden, spread * draw(width, dtype=dtype, seed=1)
    stock, exact = (
        results(lambda h, b: functional.gelu(h + b), t, grad) for t in (inputs, doubled(inputs))
    )
    ours = gelu_results(*inputs, grad)
    assert_within_twice_stock(ours, stock, exact)
    assert torch.equal(bias_gelu(hidden, inputs[1], hidden), ours[0])


@DTYPES
def test_a_bias_without_gelu_gets_the_column_sums(lanes, dtype):
    grad, total = (draw(300, 21) * 8).round().to(dtype), torch.ones(21)
    assert bias_backward(grad, None, total) is grad
    assert torch.equal(total, 1 + grad.float().sum(0))


@DTYPES
def test_gelu_at_the_extremes(lanes, dtype):
    hidden = torch.tensor([[0, 40, -40, 1e30, -1e30, torch.nan, torch.inf]], dtype=dtype)
    out = bias_gelu(hidden, None, torch.empty_like(hidden))[0]
    slope = bias_backward(torch.ones_like(hidden), hidden, None)[0]
    assert torch.equal(out[:5], hidden[0, :5].relu()) and not out[5:].isfinite().any()
    assert slope[:5].tolist() == pytest.approx([0.5, 1, 0, 1, 0], abs=1e-6) and slope[5].isnan()


def test_gelu_refuses_what_it_cannot_read():
    hidden = draw(3, 4)
    for bias, out in (draw(5), hidden), (None, hidden.bfloat16()), (None, draw(4, 3).T):
        with pytest.raises(ValueError, match="needs contiguous"):
            bias_gelu(hidden, bias, out)
    with pytest.raises(ValueError, match="not float16"):
        bias_backward(hidden.half(), None, None)


@DTYPES
def test_dropout_is_fresh_even_and_its_own_gradient(lanes, dtype):
    ones = torch.ones(256, 515, dtype=dtype)
    torch.manual_seed(0)
    out, grad = results(lambda x: drop(x, 0.25), [ones], ones)
    assert torch.equal(out, grad)
    assert torch.equal(out.unique(), torch.tensor([0, 4 / 3], dtype=dtype))
    first, second = out == 0, drop(ones, 0.25) == 0
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.005)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, lanes:], first[:, :-lanes])]:
        assert (a & b).float().mean().item() == pytest.approx(0.25**2, abs=0.005)


@DTYPES
def test_threads_change_no_bit(lanes, monkeypatch, dtype):
    inputs, grad = block(700, 100, dtype)
    parameters, indices = embedding(700, 100)
    assert_same_on_any_threads(
        monkeypatch,
        lambda: [
            *results(seeded_add_norm(0.1), inputs, grad),
            *results(embedder(indices, dtype), parameters, grad),
            *gelu_results(*inputs[:2], grad),
            drop(grad, 0.1),
        ],
    )


def test_kernels_start_threads_of_their_own_where_no_openmp_is_loaded():
    program = """
import ctypes, numpy as np, vlfast._C as extension
assert not hasattr(ctypes.CDLL(None), "GOMP_parallel")
x, outs = np.ones((4000, 200), np.float32), np.zeros((2, 4000, 200), np.float32)
for threads, out in zip((1, 3), outs):
    extension.bias_gelu_forward_cpu(x.ctypes.data, 0, out.ctypes.data, *x.shape, False, threads)
assert outs.all() and (outs[0] == outs[1]).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_widest_vectors_are_the_default_and_no_others_can_be_forced():
    widest = max(extension.cpu_lanes())
    assert extension.set_cpu_lanes(widest) == widest
    with pytest.raises(ValueError, match="no vectors of"):
        extension.set_cpu_lanes(2 * widest)
