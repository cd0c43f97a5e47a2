import json
from dataclasses import replace

import pytest
import torch

from vlfast.errors import InputError
from vlfast.ops.adam import AdamStep, adam, adam_reference
from vlfast.ops.dispatch import kernels

STEP = AdamStep(number=3, rate=1e-2, decay=0.1)
SIZES = [0, 1, 3, 4, 1023, 1024, 1025, 16_391]
GUARD = 64  # values after each buffer, which no update may touch


def buffers(size, device="cpu"):
    """Weights, gradient, both moments and the copy. Gradients range from far below ε to 10."""
    generator = torch.Generator().manual_seed(size)
    weights, grad, mean, root = torch.randn(4, size, generator=generator)
    scale = 10 ** torch.linspace(-9, 1, size)
    state = [weights, grad * scale, mean * scale, (root * scale) ** 2, weights.bfloat16()]
    return [tensor.to(device, copy=True) for tensor in state]


def flag(value, device="cpu"):
    return torch.tensor(value, device=device)


def check_golden(update, device, golden, dtype=torch.float32):
    case = json.loads((golden / "optimizer.json").read_text())["adamw"]
    weights = torch.tensor(case["initial"], device=device, dtype=dtype)
    mean, square = torch.zeros_like(weights), torch.zeros_like(weights)
    for number, (grad, after) in enumerate(zip(case["grads"], case["after_step"], strict=True), 1):
        step = AdamStep(number, case["lr"], case["weight_decay"])
        update(weights, weights.new_tensor(grad), mean, square, None, flag(True, device), step)
        torch.testing.assert_close(weights, weights.new_tensor(after), atol=2e-7, rtol=1e-6)


def check_update(size, device):
    padded = buffers(size + GUARD, device)
    state = [tensor[:size] for tensor in padded]
    guards = [tensor[size:].clone() for tensor in padded]
    exact = [tensor.double() for tensor in state[:4]]
    adam_reference(*exact, None, flag(True, device), STEP)
    # A sum's rounding error follows the size of its terms, which may cancel.
    mean_terms = STEP.beta1 * state[2].abs() + (1 - STEP.beta1) * state[1].abs()
    weight_terms = state[0].abs() + STEP.size * mean_terms / (exact[3].sqrt() + STEP.eps)
    terms = [weight_terms, 0, mean_terms, exact[3]]
    version = state[0]._version
    adam(*state, flag(True, device), STEP)
    for ours, wanted, scale in zip(state[:4], exact, terms, strict=True):
        assert ((ours - wanted).abs() <= 4 * torch.finfo(torch.float32).eps * scale).all()
    assert torch.equal(state[4], state[0].bfloat16())
    assert all(torch.equal(t[size:], guard) for t, guard in zip(padded, guards, strict=True))
    assert state[0]._version > version


def check_unhealthy(device):
    state = buffers(1027, device)
    state[1][::2], state[1][1::3] = torch.nan, torch.inf
    expected = [tensor.clone() for tensor in state]
    expected[1].zero_()
    adam(*state, flag(False, device), STEP)
    assert all(map(torch.equal, state, expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("update", [adam, adam_reference])
def test_golden(update, dtype, golden):
    check_golden(update, "cpu", golden, dtype)


def test_kernel_golden(kernel_device, golden):
    check_golden(adam, kernel_device, golden)


@pytest.mark.parametrize("size", SIZES)
def test_cpu_loop_matches_float64(size):
    check_update(size, "cpu")


def test_cpu_loop_on_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check_update(400_001, "cpu")


@pytest.mark.parametrize("size", SIZES)
def test_kernel_matches_float64(kernel_device, size):
    check_update(size, kernel_device)


def test_an_unhealthy_step_only_clears_the_gradient():
    check_unhealthy("cpu")


def test_an_unhealthy_kernel_step_only_clears_the_gradient(kernel_device):
    check_unhealthy(kernel_device)


def test_idle_moments_reach_zero():
    weights, grad, mean, square, _ = buffers(9)
    for number in range(1, 1000):
        adam(weights, grad, mean, square, None, flag(True), replace(STEP, number=number))
    assert not mean.any()


def test_strided_buffers_take_the_plain_path():
    ours, theirs = buffers(20), buffers(20)
    adam(*(tensor[::2] for tensor in ours), flag(True), STEP)
    adam_reference(*(tensor[::2] for tensor in theirs), flag(True), STEP)
    assert all(map(torch.equal, ours, theirs))


def test_stock_selects_the_definition_on_a_cpu():
    ours, theirs = buffers(1025), buffers(1025)
    with kernels("stock"):
        adam(*ours, flag(True), STEP)
    adam_reference(*theirs, flag(True), STEP)
    assert all(map(torch.equal, ours, theirs))


def test_bad_arguments(kernel_device):
    state, healthy = buffers(8, kernel_device), flag(True, kernel_device)
    with pytest.raises(InputError, match=r"must be alike, not \[4\]"):
        adam(*state[:4], state[4][:4], healthy, STEP)
    with pytest.raises(InputError, match="one bool"):
        adam(*state, healthy.float(), STEP)
    with pytest.raises(InputError, match="aligned"):
        adam(*(tensor[1:] for tensor in state), healthy, STEP)
