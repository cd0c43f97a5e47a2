import math

import pytest
import torch
from support.linear import gradients, layer, plain
from torch.nn import functional

from vlfast.errors import InputError
from vlfast.ops.gradient_sums import summing_into
from vlfast.ops.linear import ALL, _bias_backward, linear, linear_reference, precise_linear


def linear_gelu(*inputs):
    return linear(*inputs, gelu=True)[0]


def linear_gelu_reference(*inputs):
    return linear_reference(*inputs, gelu=True)


def test_the_plain_path_is_the_erf_form():
    x, weight, bias = inputs = layer(9, 16, torch.float64)
    hidden = x @ weight.T + bias
    expected = hidden * (1 + torch.erf(hidden / math.sqrt(2))) / 2
    torch.testing.assert_close(linear_gelu(*inputs), expected, atol=1e-12, rtol=0)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    torch.testing.assert_close(linear_gelu(*inputs), expected, atol=1e-12, rtol=0)
    assert torch.autograd.gradcheck(linear_gelu, inputs, fast_mode=True)


@pytest.mark.parametrize(("rows", "width"), [(1, 768), (37, 1024), (130, 24)])
def test_the_epilogue_is_within_twice_plain_rounding(kernel_device, rows, width):
    inputs = layer(rows, width, torch.bfloat16, kernel_device)
    exact = linear_gelu_reference(*(tensor.double() for tensor in inputs))
    rounding = (linear_gelu_reference(*inputs) - exact).abs()
    # torch's CPU form of the fused call keeps erf, so CUDA's arithmetic is spelt out as well.
    hidden = functional.linear(*(tensor.float() for tensor in inputs))
    for fused in (linear_gelu(*inputs), functional.gelu(hidden, approximate="tanh").bfloat16()):
        error = (fused - exact).abs()
        assert error.max() <= 2 * rounding.max()
        assert error.mean() <= 2 * rounding.mean()


def test_training_keeps_the_erf_form(kernel_device):
    inputs = [tensor.requires_grad_() for tensor in layer(5, 16, torch.bfloat16, kernel_device)]
    assert torch.equal(linear_gelu(*inputs), linear_gelu_reference(*inputs))


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(
    ("rows", "out", "part"),
    [(1, 8, ALL), (37, 264, ALL), (2100, 24, ALL), (70, 96, slice(32)), (70, 96, slice(32, None))],
)
def test_gradients_match_float64(kernel_device, nan_buffers, rows, out, part, gelu):
    tensors = layer(rows, 16, torch.bfloat16, kernel_device, out)
    exact = gradients(plain, [tensor.double() for tensor in tensors], gelu, part)
    rounded, ours = (gradients(op, tensors, gelu, part) for op in (plain, linear))
    for got, want, stock in zip(ours, exact, rounded, strict=True):
        assert (got - want).norm() <= 2 * (stock - want).norm()


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (2100, 264)])
def test_the_bias_kernel_alone(kernel_device, nan_buffers, rows, width, gelu):
    """With no matrix product on the device, which the sanitiser's racecheck cannot run."""
    grad, hidden = torch.randn(2, rows, width, generator=torch.manual_seed(0)).bfloat16()
    exact = torch.ops.aten.gelu_backward(grad.double(), hidden.double()) if gelu else grad.double()
    total = torch.zeros(width, device=kernel_device)
    got = _bias_backward(grad.to(kernel_device), hidden.to(kernel_device) if gelu else None, total)
    torch.testing.assert_close(got.cpu().double(), exact, rtol=2**-8, atol=1e-6)
    torch.testing.assert_close(total.cpu().double(), exact.sum(0), rtol=0, atol=1e-3)


def test_gradients_join_the_optimisers_sums(kernel_device):
    x, weight, bias = layer(300, 16, torch.bfloat16, kernel_device)
    parameters = [weight.requires_grad_(), bias.requires_grad_()]
    sums = {p: torch.ones(p.shape, device=kernel_device) for p in parameters}
    loss = linear(x, weight, bias)[0].sum() + linear(x, weight, bias, part=slice(32))[0].sum()
    with summing_into(sums.get):
        assert torch.autograd.grad(loss, parameters, allow_unused=True) == (None, None)
    uses = 1 + (torch.arange(96, device=kernel_device) < 32).float()
    assert torch.equal(sums[bias], 1 + 300 * uses)
    torch.testing.assert_close(
        sums[weight], 1 + uses[:, None] * x.float().sum(0), atol=1e-4, rtol=0
    )


def test_a_precise_product_keeps_sixteen_bits(kernel_device):
    x, weight, bias = layer(37, 64, torch.float32, kernel_device)
    exact = functional.linear(x.bfloat16().double(), weight.double(), bias.double())
    with torch.no_grad():
        assert (precise_linear(x.bfloat16(), weight, bias) - exact).norm() <= 2**-16 * exact.norm()


def test_no_rows(kernel_device, nan_buffers):
    for grad in gradients(linear, layer(0, 16, torch.bfloat16, kernel_device), True, ALL):
        assert not grad.any()


def test_float32_is_never_approximated(kernel_device):
    with pytest.raises(InputError, match="bfloat16"):
        linear_gelu(*layer(5, 16, torch.float32, kernel_device))
