"""Imports point one way, and what `--help` and the report need stays free of torch."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "vlfast"

# A part of the package may import only from the layers after its own.
LAYERS = [
    "fitting",
    "train evaluate predict shard report export",
    "arguments",
    "recipes analysis",
    "methods",
    "visdial vcr pretrain",
    "models vision",
    "checkpoint",
    "engine sections",
    "scores",
    "data metrics",
    "ops",
    "_C arrays console extras lazy",
    "credentials errors stopping",
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}

# Packages, commands and settings are added to these.
WITHOUT_TORCH = (
    *("analysis", "data", "recipes", "methods", "metrics", "scores", "sections"),
    *("visdial.results", "visdial.report", "vcr.results", "vcr.report"),
)
BRING_TORCH = "torch", "torchvision", "timm", "transformers", "webdataset", "safetensors.torch"


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


FILES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(node, eager=True):
    """Each imported module, and whether importing the file imports it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, eager) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        for alias in node.names:
            inner = f"{node.module}.{alias.name}"
            yield inner if inner in FILES else node.module, eager
    elif isinstance(node, ast.Constant):
        name = str(node.value).partition(":")[0]
        if name in FILES and "." in name:
            yield name, False  # as `vlfast.lazy` and `import_module` take it
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from imports(child, eager and not (for_types or isinstance(node, ast.FunctionDef)))


IMPORTS = {name: set(imports(ast.parse(path.read_bytes()))) for name, path in FILES.items()}
EAGER = {name: {other for other, eager in found if eager} for name, found in IMPORTS.items()}


def part(name):
    return name.split(".")[1] if name.startswith("vlfast.") else None


def against_the_layers(graph):
    return sorted(
        (name, other)
        for name, found in graph.items()
        for other, _ in found
        if part(name) and part(other) not in (None, part(name))
        if DEPTHS[part(other)] <= DEPTHS[part(name)]
    )


def loaded_by(name):
    """Each module that importing `name` loads, with the one that asks for it."""
    causes, waiting = {name: None}, [name]
    while waiting:
        module = waiting.pop()
        for other in (EAGER.get(module, set()) | {module.rpartition(".")[0]}) - causes.keys():
            causes[other] = module
            waiting.append(other)
    return causes


def test_every_part_has_a_layer():
    assert {part(name) for name in FILES} - {None} <= DEPTHS.keys()


def test_imports_point_one_way():
    assert against_the_layers(IMPORTS) == []


@pytest.mark.parametrize(
    "code",
    [
        "import vlfast.vcr.task",
        "def later():\n from vlfast import visdial",
        "if TYPE_CHECKING:\n from vlfast.models.model import Model",
        "import_module('vlfast.train')",
        "lazily('vlfast.vcr.task:VcrTask')",
    ],
)
def test_lazy_imports_count(code):
    assert len(against_the_layers({"vlfast.engine.loop": imports(ast.parse(code))})) == 1


def test_the_engine_knows_no_method():
    used = {part(o) for name in FILES if part(name) == "engine" for o, _ in IMPORTS[name]}
    assert used.isdisjoint(["visdial", "vcr", "pretrain", "models", "metrics"])


def test_no_imports_form_a_circle():
    """Those inside functions and for types count too."""
    graph = {name: {other for other, _ in found} - {name} for name, found in IMPORTS.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_settings_commands_and_readers_load_no_torch():
    light = [
        name
        for name, path in FILES.items()
        if path.stem in ("__init__", "settings", "commands")
        or DEPTHS.get(part(name)) in (0, 1)
        or name.removeprefix("vlfast.").startswith(WITHOUT_TORCH)
    ]
    culprits = {
        (name, causes[heavy])
        for name in light
        for causes in [loaded_by(name)]
        for heavy in causes.keys() & BRING_TORCH
    }
    assert not culprits
    assert "torch" in loaded_by("vlfast.visdial.task")
