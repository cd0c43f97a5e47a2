import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

OPS = [["attention_kernel"], ["adam", "add_norm", "embed"], ["linear", "metrics"], ["feed_forward"]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("ops", OPS, ids="+".join)
def test_kernels_are_clean(tool, ops):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    sanitizer += ["--kernel-name", "kns=vlfast", "--report-api-errors", "no"]
    tests = [Path(__file__).parent / "ops" / f"test_{op}.py" for op in ops]
    wanted = "cuda and not graph"  # capture needs the caching allocator
    if tool == "racecheck":  # which itself fails on cuBLAS's products
        wanted += " and not stock_products and (not test_linear or alone)"
    tests += ["-k", wanted]
    result = subprocess.run(
        [*sanitizer, sys.executable, "-m", "pytest", "-q", *tests],
        # Within one of torch's cached blocks, an overrun would go unseen.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    assert " passed" in result.stdout
