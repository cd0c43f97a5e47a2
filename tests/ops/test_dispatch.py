import pytest
import torch

from vlfast.errors import InputError
from vlfast.ops import dispatch
from vlfast.ops.dispatch import dropout_seed, kernels, use_kernel

TENSOR = torch.zeros(1)


@pytest.fixture
def said(monkeypatch):
    """Pretends that tensors are on a capable GPU where "proven" has passed; collects notices."""
    notices = []
    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(dispatch, "device_obstacle", lambda tensor: None)
    monkeypatch.setattr(dispatch, "PASSED_ON_GPU", frozenset({"proven"}))
    monkeypatch.setattr(dispatch, "say_once", notices.append)
    return notices


@pytest.mark.parametrize("mode", ["auto", "fused", "stock"])
def test_a_cpu_runs_the_kernels_that_it_has(mode):
    with kernels(mode):
        assert not use_kernel("graphs", TENSOR, "an obstacle")
        assert not use_kernel("adam", TENSOR.to("meta"))
        assert use_kernel("adam", TENSOR) == (mode != "stock")


def test_an_obstacle_on_a_cpu_is_said_or_refused(monkeypatch):
    monkeypatch.setattr(dispatch, "say_once", (notices := []).append)
    assert not use_kernel("adam", TENSOR, "too wide")
    assert "too wide" in notices[0]
    with kernels("fused"), pytest.raises(InputError, match="too wide"):
        use_kernel("adam", TENSOR, "too wide")


def test_single_paths_are_switched_off_by_name(said):
    with kernels("fused", without=("proven",)):
        assert use_kernel("new", TENSOR) and not use_kernel("proven", TENSOR, "too wide")
        with kernels("auto"):
            assert not use_kernel("proven", TENSOR)
    assert use_kernel("proven", TENSOR) and not said


def test_auto_runs_only_proven_kernels_and_says_why_not(said):
    assert use_kernel("proven", TENSOR) and not said
    assert not use_kernel("new", TENSOR)
    assert "untested on a GPU" in said[-1]
    assert not use_kernel("proven", TENSOR, "too wide")
    assert "too wide" in said[-1]


def test_fused_runs_any_kernel_and_never_falls_back(said, monkeypatch):
    with kernels("fused"):
        assert use_kernel("new", TENSOR)
        with pytest.raises(InputError, match="too wide"):
            use_kernel("new", TENSOR, "too wide")
        monkeypatch.setattr(dispatch, "device_obstacle", lambda tensor: "too old")
        with pytest.raises(InputError, match="too old"):
            use_kernel("new", TENSOR)


def test_stock_is_silent_and_ends_with_its_block(said):
    with pytest.raises(KeyError), kernels("stock"):
        assert not use_kernel("proven", TENSOR) and not said
        raise KeyError
    assert use_kernel("proven", TENSOR)


def test_no_seed_is_drawn_without_dropout():
    state = torch.get_rng_state()
    assert dropout_seed(TENSOR, 0.0) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rate", [-0.1, 1.0, float("nan")])
def test_an_impossible_dropout_rate_is_refused(rate):
    with pytest.raises(InputError, match="dropout rate"):
        dropout_seed(TENSOR, rate)
