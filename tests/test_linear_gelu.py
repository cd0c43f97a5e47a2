import math

import pytest
import torch
from torch.nn import functional

from vlfast.errors import InputError
from vlfast.ops.linear_gelu import linear_gelu, linear_gelu_reference


def layer(rows, width, dtype, device="cpu"):
    torch.manual_seed(rows)
    tensors = torch.randn(rows, width), torch.randn(96, width) / width**0.5, torch.randn(96)
    return [tensor.to(device, dtype) for tensor in tensors]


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
    ours, plain = linear_gelu(*inputs), linear_gelu_reference(*inputs)
    assert torch.equal(ours, plain)
    grads = (torch.autograd.grad(out.sum(), inputs) for out in (ours, plain))
    assert all(map(torch.equal, *grads))


def test_float32_is_never_approximated(kernel_device):
    with pytest.raises(InputError, match="bfloat16"):
        linear_gelu(*layer(5, 16, torch.float32, kernel_device))
