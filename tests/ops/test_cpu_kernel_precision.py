"""What --precision auto means on a CPU, and that runs work in it."""

import pytest
import torch
from support.helpers import read_log
from support.training import assert_same_run, launch
from support.training import flags as flags

from vlfast.engine.device import CPU_PRECISION, compute_dtype
from vlfast.errors import InputError
from vlfast.ops import products

CPU = torch.device("cpu")


@pytest.mark.parametrize("native", [False, True])
def test_auto_is_bf16_where_that_is_native(monkeypatch, native):
    monkeypatch.setattr(products, "has_bf16", lambda: native)
    for chosen, bf16 in ("", native), ("auto", native), ("bf16", True), ("float32", False):
        monkeypatch.setenv(CPU_PRECISION, chosen)
        for precision in "auto", "int8":
            assert compute_dtype(precision, CPU) == (torch.bfloat16 if bf16 else torch.float32)
        assert compute_dtype("float32", CPU) == torch.float32
        assert compute_dtype("bf16", CPU) == torch.bfloat16
    monkeypatch.setenv(CPU_PRECISION, "fp32")
    with pytest.raises(InputError, match="not 'fp32'"):
        compute_dtype("auto", CPU)


@pytest.mark.parametrize("name", ["visdial_base", "visdial_fast"])
def test_a_run_in_bf16_follows_float32_and_resumes_exactly(flags, tmp_path, monkeypatch, name):
    def run(folder, *more):
        launch(flags(tmp_path / folder, "--steps", 4, "--lr", 1e-3, *more, name=name))
        return [record["loss"] for record in read_log(tmp_path / folder)]

    exact = run("exact")
    monkeypatch.setenv(CPU_PRECISION, "bf16")
    assert run("named", "--precision", "float32") == exact
    rounded = run("whole")
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)
    run("parts", "--max-steps", 2)
    run("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
