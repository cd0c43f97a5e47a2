"""The references run on the host, so that the sanitiser sees no kernels but these."""

import pytest
import torch
from torch.nn import functional

from vlfast.ops import feed_forward as op
from vlfast.ops import fp8
from vlfast.ops.gradient_sums import summing_into
from vlfast.ops.quantised import quantise_weight

# Rows, width and inner width. None stands for so many rows that each warpgroup has several tiles.
SHAPES = [(1, 16, 256), (127, 384, 512), (129, 80, 256), (70, 1024, 256), (None, 208, 768)]


@pytest.fixture
def hopper(kernel_device):
    if kernel_device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these kernels are for compute capability 9.0")
    device = torch.empty(0, device=kernel_device).device
    assert op.has_kernels(device), "build vlfast with the CUDA architecture 90a"
    return device


def layer(rows, width, inner, device="cpu"):
    rows = (900 if str(device) == "cpu" else 12_000) if rows is None else rows
    torch.manual_seed(rows)
    expand = 2 * torch.randn(inner, width) / width**0.5
    tensors = torch.randn(rows, width), expand, torch.randn(inner), torch.randn(width, inner) / 16
    return [tensor.bfloat16() for tensor in tensors]


def plain(x, expand, bias, contract):
    return functional.gelu(functional.linear(x, expand, bias)) @ contract.T, x


def results(run, tensors):
    """The product, and the gradients of a loss that reads it, and `x` as a residual."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = run(*leaves)
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    return outputs[0].detach(), *torch.autograd.grad(outputs, leaves, seeds)


def test_the_definition():
    tensors = [tensor.double() for tensor in layer(7, 16, 24)]
    torch.testing.assert_close(results(op.feed_forward, tensors), results(plain, tensors))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_kernel_rounds_only_its_result(hopper, nan_buffers, shape):
    x, expand, bias, contract = tensors = layer(*shape, hopper)
    before = functional.linear(x.double(), expand.double(), bias.double()).requires_grad_()
    exact, grad = functional.gelu(before), torch.randn_like(x)
    (exact_grad,) = torch.autograd.grad(exact, before, grad.double() @ contract.double())

    x, expand, bias, contract = (tensor.to(hopper) for tensor in tensors)
    slopes, total = op.new_slopes(x, len(expand)), torch.ones(len(expand), device=hopper)
    for saved in None, slopes:
        hidden = op.expand_rows(x, expand, bias, saved)
        torch.testing.assert_close(hidden.cpu().double(), exact, rtol=2**-8, atol=1e-4)
    got = op.expand_grad(grad.to(hopper), contract, slopes, total)
    torch.testing.assert_close(got.cpu().double(), exact_grad, rtol=2**-8 + 2**-10, atol=2e-4)
    assert (total.cpu() - 1 - exact_grad.sum(0)).norm() <= 2**-10 * exact_grad.norm()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_fp8_kernel_rounds_only_its_result(hopper, shape):
    x, expand, bias, _ = layer(*shape, hopper)
    x, (values, scale) = fp8.rounded(x), quantise_weight(expand, fp8.FORMAT)
    exact = functional.gelu(x.double() @ values.double().T * scale + bias)
    product = fp8.Product(values.to(hopper), scale.to(hopper))
    got = op.expand_e4m3(x.to(hopper), product, bias.to(hopper)).cpu().double()
    assert (got - exact).norm() <= 1.05 * (fp8.rounded(exact).double() - exact).norm()


@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
def test_with_stock_products_it_matches_float64(hopper, nan_buffers, shape):
    tensors = [tensor.to(hopper) for tensor in layer(*shape)]
    exact = results(plain, [tensor.double() for tensor in tensors])
    ours = results(op.feed_forward, tensors)
    for got, want, stock in zip(ours, exact, results(plain, tensors), strict=True):
        assert (got - want).norm() <= 2 * (stock - want).norm()
    with torch.no_grad():  # or a round's two passes would disagree
        assert torch.equal(op.feed_forward(*tensors)[0], ours[0])


def test_with_stock_products_gradients_join_the_optimisers_sums(hopper):
    x, *parameters = tensors = [tensor.to(hopper) for tensor in layer(300, 64, 256)]
    exact = [parameter.double().requires_grad_() for parameter in parameters]
    expected = torch.autograd.grad(plain(x.double(), *exact)[0].sum(), exact)
    sums = {p.requires_grad_(): torch.ones(p.shape, device=hopper) for p in parameters}
    with summing_into(sums.get):
        loss = op.feed_forward(*tensors)[0].sum()
        assert torch.autograd.grad(loss, parameters, allow_unused=True) == (None,) * 3
    for total, want in zip(sums.values(), expected, strict=True):
        assert (total - 1 - want).norm() <= 2**-8 * want.norm()


def test_no_rows(hopper):
    for value in results(op.feed_forward, [tensor.to(hopper) for tensor in layer(0, 16, 256)]):
        assert not value.any()
