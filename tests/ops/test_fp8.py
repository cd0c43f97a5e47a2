from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import TINY, write_checkpoint

from vlfast.errors import InputError
from vlfast.ops import fp8, frozen
from vlfast.ops.add_norm import add_norm
from vlfast.ops.dispatch import kernels
from vlfast.ops.linear import linear
from vlfast.visdial import Ranker


@pytest.fixture(params=["cuda"])
def device(request):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    return torch.device(request.param, 0)


def test_values_beyond_the_format_become_its_largest():
    assert fp8.rounded(torch.tensor([500.0, -1e9, 1.06])).float().tolist() == [448, -448, 1]


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (37, 264), (6, 1024)])
def test_add_norm_writes_the_rounded_rows_too(kernel_device, rows, width):
    torch.manual_seed(0)
    x, residual = torch.randn(2, rows, width).to(kernel_device, torch.bfloat16)
    gain, shift = torch.logspace(-4, 3, width).to(kernel_device), x.new_zeros(width).float()
    out = add_norm(x, x[0].clone(), residual, gain, shift, 1e-12, for_fp8=True)
    assert fp8.rounded(out) is fp8.rounded(out)
    assert torch.equal(fp8.rounded(out).float(), fp8.rounded(out.clone()).float())


@torch.no_grad()
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(
    ("rows", "part"), [(1, slice(None)), (37, slice(32)), (300, slice(32, 96))]
)
def test_the_product_is_its_definition(device, rows, part, gelu):
    torch.manual_seed(0)
    shapes = (rows, 384), (96, 384), (96,)
    x, weight, bias = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    frozen.freeze(weight.div_(20), fp8.FORMAT)
    assert isinstance(frozen.product(weight, part), fp8.Product)
    got = linear(x, weight, bias, gelu, part)[0].float()
    with kernels("stock"):
        want = linear(x.float(), weight, bias, gelu, part)[0]
    assert (got - want).norm() <= 2**-7 * want.norm()


@pytest.mark.parametrize("without", [(), ("feed_forward",)], ids=["all", "other_cards"])
def test_a_model_errs_no_more_than_the_simulation(device, tmp_path, without):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256}
    folder = write_checkpoint(tmp_path, replace(TINY, two_stream=False, **sizes), deviation=0.08)
    options = np.random.default_rng(0).integers(5, TINY.vocab_size, (200, 3))

    def scores(precision):
        ranker = Ranker.from_checkpoint(folder, None, device, precision)
        return [ranker.score_tokens([2, 8, 9, 3], [0] * 4, options) for _ in range(3)][-1]

    with kernels("stock"):
        exact, simulated = scores("float32"), scores("fp8")
    with kernels("fused", without):
        got, wide = scores("fp8"), scores("bf16")
    assert (wide - exact).norm() < (got - exact).norm() <= 2 * (simulated - exact).norm()


def test_it_is_refused_on_a_cpu(tiny):
    with pytest.raises(InputError, match="--device cuda"):
        Ranker.from_checkpoint(tiny, None, "cpu", "fp8")
