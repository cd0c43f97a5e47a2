"""Resolves a run's settings: the recipe, then the demo's, then a TOML file, then flags."""

import argparse
import difflib
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import tyro

from vlfast.console import refuse_credentials
from vlfast.data.files.documents import read_toml
from vlfast.data.remote.address import Address
from vlfast.engine import experiment
from vlfast.engine.run_config import EarlierTry, as_meant, from_toml, plain
from vlfast.engine.settings import REMOTE_WINDOW, Training
from vlfast.errors import InputError
from vlfast.recipes import RECIPES

DRY_RUN = "--dry-run"
PROGRAM = f"python -m vlfast.train --recipe NAME|FILE.py:NAME [--config FILE.toml] [{DRY_RUN}]"
LENGTHS = {"steps", "epochs"}


def parse_recipe(argv: Sequence[str]) -> tuple[str, Training]:
    """The recipe's name and its resolved settings."""
    first = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    first.add_argument("--recipe")
    first.add_argument("--config", type=Path)
    known, flags = first.parse_known_args(argv)
    given = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag[:2] == "--"}
    wants_help = bool({"-h", "--help"} & set(flags))
    name, recipe, in_file = _before_flags(known.recipe, known.config, given, wants_help)
    if len(lengths := LENGTHS & given) == 1:  # the flag replaces the other way to give the length
        flags = [f"--{(LENGTHS - lengths).pop()}=None", *flags]
    description = (
        f"Trains a recipe: {', '.join(RECIPES)}. The defaults shown are {name}'s. {DRY_RUN} "
        "measures the time and memory that the run would take, and saves nothing."
    )
    recipe = tyro.cli(
        type(recipe),
        default=recipe,
        args=flags,
        prog=PROGRAM,
        description=description,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    # Only here is it known which of the values that equal their defaults were asked for.
    settled(name, recipe, {key.removeprefix("no_") for key in given} | given | in_file)
    return name, recipe


def recipe_with(name: str, config: Path | None, settings: dict[str, Any]) -> tuple[str, Training]:
    """As `parse_recipe`, with Python's values in place of the flags."""
    values = {key: _as_in_toml(key, value) for key, value in settings.items()}
    given = {key for key in values if (key, settings[key]) != ("data", None)}
    name, recipe, in_file = _before_flags(name, config, given)
    recipe = _with_values(recipe, values, "vlfast.fit")
    settled(name, recipe, given | in_file)
    return name, recipe


def _before_flags(
    asked: str | None, config: Path | None, given: set[str], wants_help: bool = False
) -> tuple[str, Training, set[str]]:
    """The recipe's name, its settings with the file's, and the names of those."""
    values = _read_toml(config) if config else {}
    of_a_run = values.pop("format_version", None) is not None
    name = values.pop("recipe", None)
    if not asked and isinstance(name, str) and experiment.names_a_file(name):
        raise InputError(
            f"{config} names the recipe {name}, but only --recipe runs a file. If you trust "
            "it, add --recipe with its path."
        )
    name, recipe = _named_recipe(asked or name or ("visdial_base" if wants_help else None))
    if not {"data", "help"} & (given | values.keys()):
        recipe = recipe.at_demo_scale()
    if of_a_run:
        values = as_meant(values, type(recipe))
    return name, _with_values(recipe, values, config) if values else recipe, set(values)


def _as_in_toml(key: str, value: Any) -> Any:
    if key != "data":
        refuse_credentials(value, key)
    if isinstance(value, list | tuple):
        return [_as_in_toml(key, inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item"):  # NumPy's numbers
        return value.item()
    return "None" if value is None else value


def run_path(name: str, recipe: Training) -> Path:
    function = name.rpartition(":")[2]  # of FILE.py:NAME
    return recipe.out or Path("runs", function if recipe.data else f"demo_{function}")


def settled(name: str, recipe: Training, given: Collection[str] = ()) -> dict[str, Any]:
    """The values that replace the recipe's defaults: above all, those that its run has saved.

    A resumed run refuses another value that is `given`, or that is not the recipe's default.
    """
    earlier = EarlierTry.read(run_path(name, recipe))
    if not earlier.resumes:
        streams = recipe.shuffle_window is None and isinstance(recipe.data, Address)
        return {"shuffle_window": REMOTE_WINDOW} if streams else {}
    if recipe.shuffle_window is None:  # which asks for the default, even when it is given
        given = set(given) - {"shuffle_window"}
    return earlier.kept(name, recipe, _at_defaults(name, recipe).difference(given))


def _at_defaults(name: str, recipe: Training) -> set[str]:
    """A user's own recipe has the defaults of the one of ours that it is most like."""
    ours = [make() for make in ([RECIPES[name]] if name in RECIPES else RECIPES.values())]
    kin = [one for one in ours if isinstance(recipe, type(one))]
    values, same = plain(recipe), [set[str]()]
    for one in kin if recipe.data else [one.at_demo_scale() for one in kin]:
        same.append({key for key, value in plain(one).items() if values[key] == value})
    return max(same, key=len)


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
    settings: dict[str, Any] = {}
    for key, value in read_toml(path).items():
        refuse_credentials(key, f"{path}: a key")
        if key != "data":
            refuse_credentials(value, f"{path}: {key}")
        if (name := key.replace("-", "_")) in settings:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(
                f"{path}: a backslash in {key} made a control character. Use / or single quotes."
            )
        settings[name] = value
    return settings


def _with_values(recipe: Training, values: dict[str, Any], path: object) -> Training:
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
            changes[name] = from_toml(value, types[name])
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: {name} = {value!r} is not valid. {error}.") from None
    try:
        return replace(recipe, **changes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
