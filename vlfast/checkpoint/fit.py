"""Whether saved tensors have the names and shapes that a model needs."""

from collections.abc import Mapping

from torch import Tensor

from vlfast.errors import InputError

Tensors = Mapping[str, Tensor]


def misfits(expected: Tensors, found: Tensors) -> dict[str, str]:
    """What is wrong with each name that is missing, unexpected or misshapen."""
    problems = {}
    for name in sorted(expected.keys() | found.keys()):
        if name not in found:
            problems[name] = "is missing"
        elif name not in expected:
            problems[name] = "has no place in the model"
        elif found[name].shape != expected[name].shape:
            problems[name] = f"is {list(found[name].shape)}, not {list(expected[name].shape)}"
    return problems


def require_fit(expected: Tensors, found: Tensors, message: str) -> None:
    """The error lists every misfit below the message."""
    if lines := [f"{name} {problem}" for name, problem in misfits(expected, found).items()]:
        raise InputError("\n  ".join([message, *lines]))
