import pytest
import torch

from vlfast.ops.embed import embed, embed_reference

EPS, SIZES = 1e-12, (50, 20, 3)


def problem(rows, width, device):
    """The three tables, gain and shift; then the indices."""
    torch.manual_seed(rows)
    parameters = [torch.randn(size, width) / 20 for size in SIZES] + [*torch.randn(2, width)]
    indices = [torch.randint(size, (rows,), dtype=torch.int32) for size in SIZES]
    return [[tensor.to(device, copy=True) for tensor in part] for part in (parameters, indices)]


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (70, 384), (33, 768), (9, 1024)])
def test_kernel_matches_float64(kernel_device, nan_buffers, rows, width):
    parameters, indices = problem(rows, width, kernel_device)
    seed = torch.randn(rows, width).bfloat16().to(kernel_device)

    def results(op, dtype, *rest):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in parameters]
        out = op(leaves[:3], indices, *leaves[3:], EPS, *rest)
        return out, *torch.autograd.grad(out, leaves, seed.to(out.dtype))

    exact, plain = (results(embed_reference, dtype) for dtype in (torch.float64, torch.bfloat16))
    ours = results(embed, torch.float32, torch.bfloat16)
    for got, want, rounded in zip(ours, exact, plain, strict=True):
        assert (got - want).norm() <= 2 * (rounded - want).norm()
    with torch.no_grad():
        scored = embed(parameters[:3], indices, *parameters[3:], EPS, torch.bfloat16)
    assert torch.equal(scored, ours[0])


def test_an_index_outside_its_table_gives_nan(kernel_device):
    parameters, indices = problem(4, 16, kernel_device)
    indices[0][1], indices[2][3] = SIZES[0], -1
    out = embed(parameters[:3], indices, *parameters[3:], EPS, torch.bfloat16)
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == [False, True, False, True]
