"""A driver, card or build that does not suit is named, and never silently replaced by the CPU."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from support.processes import command, results, run

from vlfast.engine import device, ranks
from vlfast.errors import InputError
from vlfast.ops import dispatch

TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040)."
DEMO = "--recipe", "visdial_fast", "--max-steps", 1


def old_driver():
    """As torch behaves then: it counts the GPUs through NVML, but CUDA does not start."""
    return patch.multiple(
        torch.cuda,
        device_count=lambda: 2,
        is_available=lambda: False,
        init=Mock(side_effect=RuntimeError(TOO_OLD)),
    )


def start_old_driver():
    if os.environ.get("RANK", "1") == "1":
        old_driver().start()


def test_the_default_device_says_why_it_is_the_cpu(monkeypatch):
    monkeypatch.setattr(device, "say_once", (said := []).append)
    with old_driver():
        assert device.choose_device("cpu").type == "cpu" and not said
        assert device.choose_device(None).type == "cpu"
        assert "Running on the CPU" in said[0] and TOO_OLD in said[0]
        for name in "cuda", "cuda:1":
            with pytest.raises(InputError, match="driver on your system is too old"):
                device.choose_device(name)


@pytest.mark.parametrize(("count", "more"), [(None, ["--gpus", 2]), (2, [])])
def test_ranks_never_fall_back_to_cpus(tmp_path, count, more):
    flags = *DEMO, "--out", tmp_path / "run", *more
    if count and torch.cuda.is_available():
        pytest.skip("the first rank would report its own lack of GPUs")
    statuses, outputs = run(count, tmp_path, command, "train", flags, start_old_driver)
    assert statuses == [1] * (count or 1) and not (tmp_path / "run").exists()
    assert all(TOO_OLD in output and "Traceback" not in output for output in outputs)


def give_one_rank_a_gpu():
    kind = "cuda" if os.environ["RANK"] == "1" else "cpu"
    patch.multiple(ranks, choose_device=lambda _: torch.device(kind), require_gpus=Mock()).start()
    patch.object(torch.cuda, "set_device").start()


def test_a_node_without_gpus_among_others_is_refused(tmp_path):
    flags = *DEMO, "--out", tmp_path / "run"
    statuses, outputs = run(2, tmp_path, command, "train", flags, give_one_rank_a_gpu)
    assert statuses == [1, 1]
    assert all("Rank 1 has a GPU, but rank 0 has none" in output for output in outputs)


def graph_registration():
    return os.environ["NCCL_GRAPH_REGISTER"]


def test_nccl_registers_no_memory_of_graphs(tmp_path):
    assert results(1, tmp_path, graph_registration) == ["0"]


def test_a_build_that_does_not_suit_is_probed_once_and_named(monkeypatch):
    reason = "a trial launch: no kernel image is available for execution on the device"
    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(dispatch.extension, "has_cuda", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(dispatch, "_enqueue", enqueue := Mock(side_effect=RuntimeError(reason)))
    monkeypatch.setattr(dispatch, "say_once", (said := []).append)
    dispatch.device_obstacle.cache_clear()
    try:
        assert not any(dispatch.use_kernel(op, torch.ones(1)) for op in ("adam", "attention"))
        with dispatch.kernels("fused"), pytest.raises(InputError, match="no kernel image"):
            dispatch.use_kernel("adam", torch.ones(1))
    finally:
        dispatch.device_obstacle.cache_clear()
    assert enqueue.call_count == 1 and reason in said[0]


def test_the_probe_passes_where_the_kernels_run(kernel_device):
    like = torch.empty(0, device=kernel_device)
    dispatch.launch("probe", like)
    assert dispatch.use_kernel("adam", like)


@pytest.mark.skipif(
    torch.cuda.device_count() > 0 or not dispatch.extension.has_cuda,
    reason="it needs a CUDA build and no GPU",
)
def test_the_real_probe_fails_without_a_driver():
    with pytest.raises(RuntimeError, match=r"a trial launch: .*(driver|device)"):
        dispatch.extension.probe(0)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("70-real;75;80-real;86;90a;100;120-virtual", "80-real;86;90a;100;120-virtual"),
        ("75", ""),
        ("native", "89-real"),
        ("all-major", "80-real;90"),
    ],
)
def test_architectures_below_80_are_left_out(tmp_path, wanted, expected):
    script = tmp_path / "script.cmake"
    script.write_text(
        f"include({Path(__file__).parents[2] / 'cmake/architectures.cmake'})\n"
        "set(CMAKE_CUDA_ARCHITECTURES_NATIVE 75-real 89-real)\n"
        "set(CMAKE_CUDA_ARCHITECTURES_ALL_MAJOR 50-real 80-real 90)\n"
        f"supported_architectures(found {wanted})\n"
        f'file(WRITE {tmp_path / "found"} "${{found}}")\n'
    )
    if not shutil.which("cmake"):
        pytest.skip("CMake is not on the path")
    subprocess.run(["cmake", "-P", script], check=True, capture_output=True)
    assert (tmp_path / "found").read_text() == expected
