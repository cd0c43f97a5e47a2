"""Compiles the unchanged CUDA sources for the CPU, against the stand-in headers in `include`.

This checks a kernel's logic. It is no GPU run: see docs/kernels.md.
"""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pybind11
from filelock import FileLock

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CACHE = HERE.parents[1] / "build" / "emulator"

INCLUDES = [HERE / "include", CSRC, pybind11.get_include(), sysconfig.get_path("include")]
COMPILER = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]


def flags(source):
    if source.suffix == ".cu":
        hopper = ["-DSHARED_KIB=227"] if source.parent.name == "feed_forward" else []
        return ["-O1", "-fsanitize=alignment,bounds", "-x", "c++", *hopper]
    return ["-O3"] if source.parent == HERE else ["-O0", "-DVLFAST_WITH_CUDA"]


def make(suffix, arguments, inputs=()):
    """Runs the compiler unless the same command has already run on the same inputs."""
    command = [*COMPILER, *map(str, arguments)]
    digest = hashlib.sha256(repr((command, pybind11.__version__)).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    target = CACHE / (digest.hexdigest()[:20] + suffix)
    if not target.exists():
        partial = target.with_suffix(".partial")
        result = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"The emulator did not build:\n{result.stderr}")
        partial.rename(target)
    return target


def build(sources):
    """The module that `sources` bind, with their kernels running on the CPU."""
    headers = sorted(
        path for root in (CSRC, HERE) for path in root.rglob("*") if path.suffix in (".h", ".cuh")
    )

    def compile_one(source):
        includes = [f"-I{folder}" for folder in INCLUDES]
        return make(".o", [*includes, *flags(source), "-c", source], [source, *headers])

    CACHE.mkdir(parents=True, exist_ok=True)
    sources = [*sources, CSRC / "module.cpp", HERE / "runtime.cpp", HERE / "tensor_core.cpp"]
    with FileLock(CACHE / "lock"), ThreadPoolExecutor(os.cpu_count()) as pool:
        library = make(".so", ["-shared", *pool.map(compile_one, sources)])
    spec = importlib.util.spec_from_file_location(f"emulated_{library.stem}._C", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def extension():
    return build(sorted([*CSRC.rglob("*.cu"), *CSRC.rglob("*_cuda.cpp"), HERE / "hopper.cpp"]))


def install(monkeypatch):
    """Makes vlfast's ops treat CPU tensors as if they were on a GPU."""
    from vlfast.ops import dispatch, feed_forward, linear

    module = extension()

    def enqueue(kernel, device, arguments):
        getattr(module, kernel)(*arguments, 0)

    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(dispatch, "device_obstacle", lambda device: None)
    monkeypatch.setattr(dispatch, "_enqueue", enqueue)
    monkeypatch.setattr(feed_forward, "has_kernels", lambda device: True)
    for op in feed_forward, linear:
        monkeypatch.setattr(op, "add_product", lambda sums, a, b: sums.addmm_(a.float(), b.float()))
