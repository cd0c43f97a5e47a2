"""Resolves a run's settings: the recipe, then the demo's, then a TOML file, then flags."""

import argparse
import difflib
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import msgspec
import tyro

from vlfast.data.address import Address
from vlfast.engine import experiment
from vlfast.engine.settings import REMOTE_WINDOW, Training
from vlfast.errors import InputError
from vlfast.recipes import RECIPES

PROGRAM = "python -m vlfast.train --recipe NAME|FILE.py:NAME [--config FILE.toml]"
LENGTHS = {"steps", "epochs"}


def parse_recipe(argv: Sequence[str]) -> tuple[str, Training]:
    """The recipe's name and its resolved settings."""
    first = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    first.add_argument("--recipe")
    first.add_argument("--config", type=Path)
    known, flags = first.parse_known_args(argv)
    given = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag[:2] == "--"}
    values = _read_toml(known.config) if known.config else {}
    of_a_run = values.pop("format_version", None) is not None
    name = values.pop("recipe", None)
    if not known.recipe and isinstance(name, str) and experiment.names_a_file(name):
        raise InputError(
            f"{known.config} names the recipe {name}, but only --recipe runs a file. If you trust "
            "it, add --recipe with its path."
        )
    name = known.recipe or name
    if name is None and {"-h", "--help"} & set(flags):
        name = "visdial_base"
    name, recipe = _named_recipe(name)
    if not {"data", "help"} & (given | values.keys()):
        recipe = recipe.at_demo_scale()
    if of_a_run:  # whose config.toml leaves out just the settings that were None
        types = experiment.setting_types(type(recipe))
        values = {name: "None" for name in types if NoneType in get_args(types[name])} | values
    if values:
        recipe = _with_values(recipe, values, known.config)
    if len(lengths := LENGTHS & given) == 1:  # the flag replaces the other way to give the length
        flags = [f"--{(LENGTHS - lengths).pop()}=None", *flags]
    description = f"Trains a recipe: {', '.join(RECIPES)}. The defaults shown are {name}'s."
    recipe = tyro.cli(
        type(recipe),
        default=recipe,
        args=flags,
        prog=PROGRAM,
        description=description,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    return name, recipe


def with_window(recipe: Training, out: Path) -> Training:
    """Settles the default shuffle window. A run keeps its own, wherever its data now lies."""
    if recipe.shuffle_window is not None:
        return recipe
    window = REMOTE_WINDOW if isinstance(recipe.data, Address) else None
    if (out / "last").exists() and (out / "config.toml").is_file():
        window = _read_toml(out / "config.toml").get("shuffle_window")
    return replace(recipe, shuffle_window=window)


def _named_recipe(name: object) -> tuple[str, Training]:
    if isinstance(name, str) and experiment.names_a_file(name):
        path, function = experiment.split_name(name)
        # Without its folder, so that the run resumes from any directory.
        return f"{path.name}:{function}", experiment.load_recipe(name)
    if not isinstance(name, str) or name not in RECIPES:
        problem = f"There is no recipe {name!r}" if name else "Name a recipe"
        raise InputError(f"{problem}: --recipe takes {', '.join(RECIPES)}, or FILE.py:NAME.")
    return name, RECIPES[name]()


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path}: {error}. It must be TOML, saved as UTF-8.") from None
    settings: dict[str, Any] = {}
    for key, value in values.items():
        if (name := key.replace("-", "_")) in settings:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(
                f"{path}: a backslash in {key} made a control character. Use / or single quotes."
            )
        settings[name] = value
    return settings


def _with_values(recipe: Training, values: dict[str, Any], path: Path) -> Training:
    types = experiment.setting_types(type(recipe))
    changes: dict[str, Any] = dict.fromkeys(LENGTHS) if LENGTHS & values.keys() else {}
    for name, value in values.items():
        if name not in types:
            close = difflib.get_close_matches(name, types, 1)
            hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
            raise InputError(f"{path}: there is no setting {name!r}. {hint}")
        if name == "data":  # which the recipe parses, and no message may repeat
            if not isinstance(value, str):
                raise InputError(f"{path}: data must be one folder or address, in quotes.")
            value = str(Path(value).expanduser()) if value.startswith("~/") else value
            changes[name] = None if value == "None" else value
            continue
        try:
            changes[name] = experiment.convert(_with_nulls(value), types[name])
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: {name} = {value!r} is not valid. {error}.") from None
    try:
        return replace(recipe, **changes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _with_nulls(value: Any) -> Any:
    """TOML has none."""
    if isinstance(value, list):
        return [_with_nulls(inner) for inner in value]
    return None if value == "None" else value
