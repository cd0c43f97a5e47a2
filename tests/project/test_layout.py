"""Each test file runs by itself, and all of them run together."""

import ast
from collections import Counter
from pathlib import Path

FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
TESTS = [path.stem for path in FILES if path.name.startswith("test_")]


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in getattr(node, "module", None) or "", *(alias.name for alias in node.names):
                yield from name.split(".")


def test_no_two_test_files_have_one_name():
    """pytest imports each by its base name."""
    assert [name for name, count in Counter(TESTS).items() if count > 1] == []


def test_nothing_imports_a_test_file():
    """What two of them need goes in tests/support."""
    assert [(path.name, name) for path in FILES for name in imported(path) if name in TESTS] == []
