import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from vlfast.errors import InputError
from vlfast.ops.add_norm import add_norm, add_norm_reference

EPS = 1e-12
NAMES = ("out", "x", "bias", "residual", "gain", "shift")


def block(rows, width, device="cpu"):
    """x, bias, residual, gain and shift, then the output's gradient."""
    generator = torch.Generator().manual_seed(rows * width)
    x, residual, grad = torch.randn(3, rows, width, generator=generator).bfloat16()
    bias, gain, shift = torch.randn(3, width, generator=generator) / 2
    tensors = [x, bias.bfloat16(), residual, gain + 1, shift, grad]
    *inputs, grad = [tensor.to(device, copy=True) for tensor in tensors]
    return inputs, grad


def run(function, inputs, grad, rate=0.0):
    """The output and every gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves, EPS, rate)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def next_mask(rows, width, rate, device):
    """What the next call keeps: kept ones normalise to above zero, and dropped ones to below."""
    ones = torch.ones(rows, width, dtype=torch.bfloat16, device=device)
    gain = torch.ones(width, device=device)
    out = add_norm(ones, 0 * ones[0], 0 * ones, gain, 0 * gain, 1e-3, rate)
    return out > -1e-2  # a row that keeps everything is constant


def assert_within_twice_rounding(ours, inputs, grad, mask=1, rate=0.0):
    def masked(x, bias, residual, gain, shift, eps, _):
        dropped = (x + bias) * mask / (1 - rate)
        return add_norm_reference(dropped, torch.zeros_like(bias), residual, gain, shift, eps)

    exact = run(masked, [tensor.double() for tensor in inputs], grad)
    plain = run(masked, inputs, grad)
    for name, result, rounded, wanted in zip(NAMES, ours, plain, exact, strict=True):
        assert result.dtype == rounded.dtype, name
        assert (result - wanted).abs().max() <= 2 * (rounded - wanted).abs().max(), name


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize(
    ("rows", "width"),
    [
        (171, 8),
        (1, 248),
        (3, 256),
        (4, 264),
        (5, 384),
        (37, 768),
        (9, 1016),
        (83, 1024),
        (1203, 72),
    ],
)
def test_kernel_matches_float64(kernel_device, nan_buffers, rows, width, rate):
    inputs, grad = block(rows, width, kernel_device)
    torch.manual_seed(0)
    mask = next_mask(rows, width, rate, kernel_device)
    torch.manual_seed(0)
    ours = run(add_norm, inputs, grad, rate)
    assert_within_twice_rounding(ours, inputs, grad, mask, rate)
    assert not ours[1][~mask].any()
    torch.manual_seed(0)
    assert torch.equal(add_norm(*inputs, EPS, rate), ours[0])  # without saving
    torch.manual_seed(0)
    assert all(map(torch.equal, run(add_norm, inputs, grad, rate), ours))


def test_masks_are_fresh_and_even(kernel_device):
    torch.manual_seed(0)
    first, second = (~next_mask(256, 512, 0.25, kernel_device) for _ in range(2))
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.005)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 256:], first[:, :256])]:
        assert (a & b).float().mean().item() == pytest.approx(0.25**2, abs=0.005)


def test_a_checkpoint_repeats_the_mask(kernel_device):
    inputs, grad = block(6, 64, kernel_device)
    torch.manual_seed(0)
    direct = run(add_norm, inputs, grad, 0.5)
    torch.manual_seed(0)
    again = run(lambda *args: checkpoint(add_norm, *args, use_reentrant=False), inputs, grad, 0.5)
    assert all(map(torch.equal, again, direct))


def test_a_replayed_graph_draws_new_masks(kernel_device):
    if kernel_device.type != "cuda":
        pytest.skip("graphs need a GPU")
    inputs, grad = block(300, 768, kernel_device)
    run(add_norm, inputs, grad, 0.1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours = run(add_norm, inputs, grad, 0.1)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(ours[1] != 0)
        assert_within_twice_rounding(ours, inputs, grad, masks[-1], 0.1)
    assert not torch.equal(*masks)


def test_rows_far_from_zero_keep_their_variance(kernel_device):
    inputs, grad = block(5, 768, kernel_device)
    inputs[2] = torch.full_like(inputs[2], 4096)
    exact = add_norm_reference(*(tensor.double() for tensor in inputs), EPS)
    torch.testing.assert_close(run(add_norm, inputs, grad)[0].double(), exact, atol=4e-3, rtol=4e-3)


def test_filler_rows_stay_finite_and_add_no_gradient(kernel_device, nan_buffers):
    inputs, grad = block(6, 64, kernel_device)
    inputs[1].zero_()
    for tensor in (inputs[0], inputs[2], grad):
        tensor[4:] = 0
    out, x_grad, *rest = run(add_norm, inputs, grad)
    assert out.isfinite().all() and not x_grad[4:].any()
    real = run(add_norm, [t[:4] if t.dim() == 2 else t for t in inputs], grad[:4])
    assert all(torch.equal(a[: len(b)], b) for a, b in zip(rest, real[2:], strict=True))


def test_no_rows(kernel_device, nan_buffers):
    out, *grads = run(add_norm, *block(0, 64, kernel_device), 0.1)
    assert out.shape == (0, 64)
    assert not any(grad.any() for grad in grads)


def test_strided_and_misaligned_tensors(kernel_device):
    inputs, grad = block(5, 64, kernel_device)
    views = [
        torch.cat([t, t], 1)[:, :64] if t.dim() == 2 else torch.cat([t[:1], t])[1:] for t in inputs
    ]
    grad = grad[:1].expand(5, 64)
    assert all(map(torch.equal, run(add_norm, views, grad), run(add_norm, inputs, grad.clone())))


@pytest.mark.parametrize(("rate", "save"), [(0.0, False), (0.0, True), (0.1, True)])
def test_registration(kernel_device, rate, save):
    inputs = [tensor.requires_grad_(save) for tensor in block(3, 16, kernel_device)[0]]
    arguments = (*inputs, EPS, rate, torch.tensor([7], device=kernel_device), save)
    torch.library.opcheck(torch.ops.vlfast.add_norm.default, arguments)
    assert len(torch.ops.vlfast.add_norm(*arguments)[1]) == (3 if save else 0)


@pytest.mark.parametrize(
    ("width", "index", "spoil", "message"),
    [
        (12, 0, torch.clone, "multiple of 8"),
        (1032, 0, torch.clone, "up to 1024"),
        (16, 2, torch.Tensor.float, "bfloat16 rows"),
        (16, 3, torch.Tensor.bfloat16, "float32 gain"),
        (16, 0, lambda x: x[None], r"\[rows, width\]"),
        (16, 2, lambda x: x[:1], r"residual as \[3, 16\]"),
        (16, 4, lambda x: x[:8], r"shift as \[16\]"),
    ],
)
def test_bad_arguments(kernel_device, width, index, spoil, message):
    inputs, _ = block(3, width, kernel_device)
    inputs[index] = spoil(inputs[index])
    with pytest.raises(InputError, match=message):
        add_norm(*inputs, EPS)


def test_the_plain_path_overwrites_only_a_temporary_x():
    x, bias, residual, gain, shift = inputs = [tensor.double() for tensor in block(5, 12)[0]]
    before = [tensor.clone() for tensor in inputs]
    total = x + bias + residual
    centred = total - total.mean(1, keepdim=True)
    expected = centred / centred.square().mean(1, keepdim=True).add(EPS).sqrt() * gain + shift
    torch.testing.assert_close(add_norm(x.clone(), *inputs[1:], EPS), expected)
    torch.testing.assert_close(run(add_norm, inputs, x)[0], expected)
    add_norm(x, bias, x, gain, shift, EPS)
    with torch.no_grad():
        add_norm(x.requires_grad_(), *inputs[1:], EPS)
    assert all(map(torch.equal, inputs, before))


def test_the_plain_path_has_float32_statistics(kernel_device):
    (x, bias, residual, gain, shift), _ = block(5, 768, kernel_device)
    residual += 64  # a bf16 mean would be up to 0.25 off
    gain, shift = gain.bfloat16().float(), shift.bfloat16().float()
    exact = functional.layer_norm((x + bias + residual).float(), [768], gain, shift, EPS)
    out = add_norm_reference(x, bias, residual, gain, shift, EPS)
    torch.testing.assert_close(out.float(), exact, atol=1e-3, rtol=2**-8)
