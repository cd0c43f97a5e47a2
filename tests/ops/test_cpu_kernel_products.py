"""A CPU's matrix products, through each library that this machine can run."""

import random

import pytest
import torch
from support.cpu_kernels import lanes as lanes
from support.cpu_kernels import library as library
from support.linear import gradients, layer, plain
from torch.nn import functional

from vlfast.ops import frozen, int8_cpu, products
from vlfast.ops.dispatch import kernels
from vlfast.ops.gradient_sums import summing_into
from vlfast.ops.linear import ALL, head_linear, linear, linear_reference
from vlfast.ops.quantised import quantise, quantised_reference

ROWS = [1, 64, 130, 512, 1100]  # either side of the pieces' edges


def error(got, exact):
    return float((got.double() - exact).norm())


def test_private_ops_exist():
    assert torch.cpu._is_avx512_bf16_supported() in (False, True)
    assert torch.cpu._is_avx512_supported() in (False, True)
    if int8_cpu.obstacle(torch.empty(16, 16)):
        pytest.skip("oneDNN's ops are used on x86 alone")
    assert torch.ops.mkldnn._is_mkldnn_bf16_supported() in (False, True)
    ops = torch.ops.mkldnn, torch.ops.onednn
    for op, count in [
        (ops[0]._reorder_linear_weight, 2),
        (ops[0]._linear_pointwise, 6),
        (ops[1].qlinear_prepack, 2),
        (ops[1].qlinear_pointwise, 13),
    ]:
        assert len(op.default._schema.arguments) == count


def test_pieces_cover_the_rows_in_few_sizes():
    sizes, rng = set(), random.Random(0)
    for count in [*range(0, 1100, 7), *(rng.randrange(20_000) for _ in range(200))]:
        x = torch.arange(1.0, count + 1)[:, None]
        found = list(products.pieces(x))
        assert all(torch.equal(piece[: len(x[rows])], x[rows]) for rows, piece in found)
        assert sum(int(piece.count_nonzero()) for _, piece in found) == count
        assert sum(len(piece) for _, piece in found) < count + products.FINE
        sizes.update(len(piece) for _, piece in found)
    assert len(sizes) == 15


@pytest.mark.parametrize(("gelu", "part"), [(False, ALL), (True, ALL), (False, slice(32, None))])
@pytest.mark.parametrize("rows", ROWS)
def test_linear_matches_float64(library, nan_buffers, rows, gelu, part):
    tensors = layer(rows, 48, library, out=100)
    wide = [tensor.double() for tensor in tensors]

    def results(op, inputs):
        return op(*inputs, gelu, part)[0], *gradients(op, inputs, gelu, part)

    found = results(linear, tensors), results(plain, wide), results(plain, tensors)
    for got, exact, stock in zip(*found, strict=True):
        assert got.dtype == library
        assert error(got, exact) <= 2 * error(stock, exact) + 2**-23 * exact.norm()


@pytest.mark.parametrize("gelu", [False, True])
def test_packed_weights_serve_any_number_of_rows(library, gelu):
    _, weight, bias = layer(1, 192, library, out=200)
    frozen.freeze(weight)
    for rows in [0, *ROWS, 2100]:
        x = layer(rows, 192, library)[0]
        exact = linear_reference(x.double(), weight.double(), bias.double(), gelu)
        got, stock = linear(x, weight, bias, gelu)[0], linear_reference(x, weight, bias, gelu)
        assert got.shape == exact.shape
        assert error(got, exact) <= 2 * error(stock, exact) + 2**-23 * exact.norm()


def test_a_float32_table_gets_its_gradient_in_the_optimisers_sum(library, lanes):
    x, table = torch.ones(700, 24, dtype=library), torch.randn(37, 24, requires_grad=True)
    total = torch.full((37, 24), 0.25)
    with summing_into({table: total}.get):
        loss = head_linear(x, table).sum()
        assert torch.autograd.grad(loss, table, allow_unused=True) == (None,)
    assert (total == 700.25).all()  # which bf16 does not hold


@pytest.mark.parametrize("dtype", products.DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(0, 16), (9, 16), (70, 384), (600, 272)])
def test_int8_is_its_definition(lanes, nan_buffers, dtype, rows, width):
    x, weight, bias = layer(rows, width, dtype, out=75)
    if obstacle := int8_cpu.obstacle(weight):
        pytest.skip(obstacle)
    x[:, 5] *= 30
    x[:1], x[1:2, 3], x[2:3, -1] = 0, torch.nan, torch.inf
    rounded = quantise(weight, torch.int8, int8_cpu.largest_weight())
    for gelu, shift in (False, None), (True, bias):
        got = int8_cpu.int8_product(weight)(x, shift, gelu)
        want = quantised_reference(*rounded, x, shift, gelu)
        assert torch.equal(got.isnan(), want.isnan())
        exact = linear_reference(x[3:].float(), weight.float(), None, False)
        cost = error(quantised_reference(*rounded, x[3:].float(), None, False), exact)
        # A value that lies halfway between two levels may round either way.
        allowed = cost / 10 + torch.finfo(dtype).eps * want.nan_to_num().norm()
        assert error(got.nan_to_num(), want.nan_to_num()) <= allowed


def test_int8_sums_do_not_saturate():
    x, weight = torch.zeros(64, 3072), torch.zeros(64, 3072)
    x[:, :192], weight[:, :192] = 1, 1  # spread, every value is the largest
    weight[1::2] *= -1
    frozen.freeze(weight, torch.int8)
    torch.testing.assert_close(linear(x, weight)[0], functional.linear(x, weight))


@pytest.mark.parametrize("format", [None, torch.int8])
@pytest.mark.parametrize(("width", "out"), [(384, 1536), (3072, 768)])
def test_scores_do_not_depend_on_threads(format, width, out):
    """Ranks share a machine's cores, so their number decides each one's threads."""
    dtype = torch.bfloat16 if products.has_bf16() else torch.float32
    x, weight, bias = layer(600, width, dtype, out=out)
    before, found = torch.get_num_threads(), []
    try:
        for threads in 1, 4:
            torch.set_num_threads(threads)
            frozen.freeze(weight, format)
            with kernels("fused"):
                found.append(linear(x, weight, bias)[0])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)
