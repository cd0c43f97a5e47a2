"""What the tests of the CPU kernels share."""

import platform

import pytest
import torch

from vlfast.ops import products
from vlfast.ops.dispatch import extension, kernels

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bf16"])


@pytest.fixture(params=[4, 8, 16], ids=lambda lanes: f"{lanes}_lanes")
def lanes(request, nan_buffers):
    """Runs the CPU kernels at each vector width that this processor has, with no fallback."""
    if request.param not in extension.cpu_lanes():
        pytest.skip(f"no vectors of {request.param} floats")
    before = extension.set_cpu_lanes(request.param)
    with kernels("fused"):
        yield request.param
    extension.set_cpu_lanes(before)


@pytest.fixture(params=["mkl_float32", "onednn_float32", "widened_bf16", "onednn_bf16"])
def library(request, monkeypatch):
    """Sends the matrix products to each library in turn, and gives their dtype.

    On a CPU without bf16, torch's own loops stand in for oneDNN's, and nothing is packed.
    """
    onednn = "onednn" in request.param
    dtype = torch.bfloat16 if "bf16" in request.param else torch.float32
    if onednn and platform.machine() != "x86_64":
        pytest.skip("oneDNN's ops are used on x86 alone")
    if dtype == torch.bfloat16 and not products.has_bf16():
        monkeypatch.setattr(products, "packed_product", lambda weight: None)
    for name in "has_bf16", "onednn_beats_mkl":
        monkeypatch.setattr(products, name, lambda: onednn)
    monkeypatch.setattr(products, "SMALLEST_WEIGHT", 0)
    return dtype


def assert_within_twice_stock(ours, stock, exact):
    """Each result's mean error, and its largest, is at most twice the stock path's.

    Stock can be right by luck on a few values. So its mean error counts as at least one rounding
    of float32, and the largest errors, which are single values, may differ by two last places more.
    """
    for index, (got, plain, wanted) in enumerate(zip(ours, stock, exact, strict=True)):
        assert (got.dtype, got.shape) == (plain.dtype, plain.shape), index
        error, rounding, size = (got - wanted).abs(), (plain - wanted).abs(), wanted.abs()
        assert error.mean() <= 2 * max(rounding.mean(), 2**-24 * size.mean()), index
        assert error.max() <= 2 * rounding.max() + 2**-22 * size.max(), index


def assert_same_on_any_threads(monkeypatch, results):
    runs = []
    for threads in 1, 2, 5:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.manual_seed(0)
        runs.append(results())
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], rtol=0, atol=0)
