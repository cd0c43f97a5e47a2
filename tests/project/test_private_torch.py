"""The parts of torch that we use without its promise to keep them still exist.

Most of them run only on some GPUs or CPUs, so no other test would notice a release without one.
"""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SOURCES = [path for name in ("vlfast", "tools") for path in sorted((ROOT / name).rglob("*.py"))]
PRIVATE = re.compile(r"_[^_]")
NOT_TORCHS = {"_asdict", "_exit", "_fields", "_replace"}  # of named tuples and os


def private_uses(sources):
    """Each private name under torch, with the keywords that it is called with.

    A private attribute of any other value counts as a tensor's, unless the sources define it.
    """
    uses, defined, attributes = {}, set(NOT_TORCHS), set()
    for source in sources:
        nodes = list(ast.walk(ast.parse(source)))
        keywords = {node.func: node.keywords for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    if is_private(name):
                        uses.setdefault(name, set())
            elif isinstance(node, ast.Attribute):
                if is_private(name := ast.unparse(node)):
                    given = {keyword.arg for keyword in keywords.get(node, ()) if keyword.arg}
                    uses.setdefault(name, set()).update(given)
                elif isinstance(node.ctx, ast.Store):
                    defined.add(node.attr)
                elif PRIVATE.match(node.attr):
                    attributes.add(node.attr)
    return uses | {f"torch.Tensor.{name}": set() for name in attributes - defined}


def is_private(name):
    """Whatever is called through `torch.ops` counts too, unless it is one of our own ops."""
    if not re.fullmatch(r"torch(?!\.ops\.vlfast)(\.\w+)+", name):
        return False
    return name.startswith("torch.ops.") or any(map(PRIVATE.match, name.split(".")))


def require(name, keywords):
    parts = name.split(".")[1:]
    if name.startswith("torch._C._cuda_") and not torch.backends.cuda.is_built():
        stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()  # of every build
        assert f"def {parts[-1]}(" in stubs
        return
    if re.match(r"torch\.ops\.(mkl|one)dnn", name) and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    found = functools.reduce(getattr, parts, torch)
    op = found if parts[0] == "ops" else getattr(torch.ops.aten, parts[-1], None)
    if keywords and op:
        schemas = (getattr(op, overload)._schema for overload in op.overloads())
        assert any(keywords <= {given.name for given in schema.arguments} for schema in schemas)


USES = private_uses(path.read_bytes() for path in SOURCES)


# The ids have no "cuda" in them, which selects the tests that need a GPU.
@pytest.mark.parametrize("name", sorted(USES), ids=lambda name: name.replace("cuda", "gpu"))
def test_it_still_exists(name):
    require(name, USES[name])


@pytest.mark.parametrize(
    "code",
    [
        "torch._gone(x)",
        "torch._C._cuda_gone()",
        "torch.ops.aten.gone(x)",
        "torch._addmm_activation(b, x, w, gone=True)",
        "weight._gone",
        "from torch._gone import thing",
    ],
    ids=["function", "binding", "op", "keyword", "attribute", "import"],
)
def test_a_missing_one_is_noticed(code):
    uses = private_uses([code])
    with pytest.raises((AssertionError, AttributeError)):
        for name, keywords in uses.items():
            require(name, keywords)
