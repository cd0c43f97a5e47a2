import csv
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import joblib
import pytest

pytest.register_assert_rewrite("support")

MOST_WORKERS = 8  # each holds torch, and some tests start more processes


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(joblib.cpu_count(), MOST_WORKERS)


def pytest_configure(config):
    # The same results on every CPU, in the processes that tests start too. Tests of bf16 name it.
    os.environ["VLFAST_CPU_PRECISION"] = "float32"
    if workers := getattr(config.option, "numprocesses", None):
        # Workers share the cores, and inherit this before they import torch.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(joblib.cpu_count() // workers, 1)))
        if config.option.dist == "load":
            config.option.dist = "worksteal"  # keeps a module's tests, and fixtures, together


@pytest.fixture(autouse=True)
def isolated():
    """No test depends on what another drew, announced, or left in the process's settings."""
    from vlfast.console import say_once

    say_once.cache_clear()
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        threads = torch.get_num_threads()
    longest_cell = csv.field_size_limit()
    with patch.dict(os.environ), patch.object(sys, "path", list(sys.path)):
        yield
    csv.field_size_limit(longest_cell)
    if torch and torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def golden():
    return Path(__file__).parent / "golden" / "visdial"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("VLFAST_TEST_DATA")
    if not folder:
        pytest.skip("VLFAST_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def nltk_data(request, tmp_path_factory):
    """Lets NLTK find WordNet and its tagger, so that nothing is fetched."""
    import nltk

    if not os.environ.get("NLTK_DATA"):
        archive = request.getfixturevalue("real_data") / "nltk_data.tar.xz"
        folder = tmp_path_factory.mktemp("nltk")
        shutil.unpack_archive(archive, folder, filter="data")
        nltk.data.path.insert(0, str(folder / "nltk_data"))


@pytest.fixture(params=["emulated", "cuda"])
def kernel_device(request, monkeypatch):
    """A device on which ops must run their CUDA kernels: the CPU under emulation, or a GPU."""
    import torch

    from vlfast.ops.dispatch import kernels

    if request.param == "emulated":
        import emulator

        emulator.install(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("no GPU")
    with kernels("fused"):
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def nan_buffers():
    """Makes `torch.empty` return NaN, so that whatever a kernel fails to write shows."""
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """A small random data set with train, val and test splits. Leave it unchanged."""
    from support.helpers import write_split

    data = tmp_path_factory.mktemp("shards")
    for seed, split in enumerate(["train", "val", "test"]):
        write_split(data, split, seed=seed)
    return data


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random two-stream checkpoint that suits `shards`."""
    from support.helpers import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Enters a fresh copy of the files that the first release wrote. See golden/README.md."""
    folder = tmp_path / "format1"
    shutil.unpack_archive(
        Path(__file__).parent / "golden/format1/files.tar.xz", folder, filter="data"
    )
    monkeypatch.chdir(folder)
    return folder
