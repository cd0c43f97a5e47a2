"""A run's config.toml, and how a resumed run keeps the settings in it."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import msgspec
import tomli_w

from vlfast.data.files.documents import read_toml
from vlfast.engine import experiment
from vlfast.engine.checkpoints import Checkpoints, Saved
from vlfast.engine.settings import EARLIER, Training
from vlfast.errors import InputError

FORMAT_VERSION = 1
CONFIG = "config.toml"
INHERITED = "inherited"  # a table that repeats the values which the starting model decided


def config_text(name: str, recipe: Training, used: Training, inherited: dict[str, Any]) -> str:
    """`used` is the recipe that trains, which in a demo has the demo's data and model."""
    values = {"format_version": FORMAT_VERSION, "recipe": name}
    for key, value in (plain(recipe) | inherited).items():
        # A None is left out, unless that would pass for a run that predates the setting.
        if key not in used.unused() and (value != "None" or key in _earlier(type(recipe))):
            values[key] = value
    return tomli_w.dumps(values | {INHERITED: inherited} if inherited else values)


def plain(recipe: Training) -> dict[str, Any]:
    """The settings as TOML gives them back, which has neither tuples nor null."""
    return {key: _as_toml(getattr(recipe, key)) for key in _names(type(recipe))}


def as_meant(values: dict[str, Any], kind: type[Training]) -> dict[str, Any]:
    """The settings in a run's config.toml, with those that it leaves out or predates."""
    inherited, types = _inherited(values), experiment.setting_types(kind)
    asked = {
        key: value
        for key, value in values.items()
        if key not in ("format_version", "recipe", INHERITED) and value != inherited.get(key)
    }
    nones = {key: "None" for key in types if NoneType in get_args(types[key])}
    return nones | _earlier(kind) | asked


def from_toml(value: Any, kind: Any) -> Any:
    return experiment.convert(_with_nulls(value), kind)


@dataclass(frozen=True)
class EarlierTry:
    """What an earlier command left in a run folder."""

    folder: Path
    config: dict[str, Any]  # empty if no run wrote one
    last: Saved | None

    @classmethod
    def read(cls, folder: Path) -> "EarlierTry":
        path = folder / CONFIG
        try:
            config = read_toml(path) if path.exists() else {}
        except InputError:
            config = {}
        if "format_version" not in config:
            return cls(folder, {}, None)
        if (version := config["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{folder} has run format {version}. Upgrade vlfast to resume it.")
        return cls(folder, config, Checkpoints(folder).last())

    @property
    def resumes(self) -> bool:
        """A run that failed before it saved an update starts again, and may take other settings."""
        return self.last is not None and (self.last.step > 0 or self.config.get("max_steps") == 0)

    def kept(self, name: str, recipe: Training, free: Collection[str] = ()) -> dict[str, Any]:
        """The saved settings that differ from the recipe's. It refuses any that are not `free`."""
        if not self.resumes:
            return {}
        if recipe.data is None and "data" in self.config:
            raise InputError(f"{self.folder} is no demo. Give its --data, or choose another --out.")
        saved = {"recipe": self.config.get("recipe")} | as_meant(self.config, type(recipe))
        now, inherited = {"recipe": name} | plain(recipe), _inherited(self.config)
        ignored = {*recipe.may_change, *recipe.unused()}
        ignored |= {key for key in free if key not in saved}
        ignored |= {key for key in inherited if inherited[key] == now.get(key)}
        differing = sorted(k for k in {*saved, *now} - ignored if saved.get(k) != now.get(k))
        if refused := [key for key in differing if key not in free]:
            was = saved | inherited
            changes = (f"{key} was {was.get(key)} and is now {now.get(key)}" for key in refused)
            raise InputError(
                f"{self.folder} holds a run with other settings: {'; '.join(changes)}. Repeat "
                "its command to resume it, or choose another --out."
            )
        types = experiment.setting_types(type(recipe))
        try:
            return {key: from_toml(saved[key], types[key]) for key in differing}
        except msgspec.ValidationError as error:
            raise InputError(
                f"{self.folder / CONFIG}: {error}. Restore the file that the run wrote."
            ) from None


def _names(kind: type[Training]) -> list[str]:
    return [field.name for field in fields(kind)]


def _earlier(kind: type[Training]) -> dict[str, Any]:
    return {f.name: _as_toml(f.metadata[EARLIER]) for f in fields(kind) if EARLIER in f.metadata}


def _inherited(values: dict[str, Any]) -> dict[str, Any]:
    table = values.get(INHERITED)
    return table if isinstance(table, dict) else {}


def _as_toml(value: Any) -> Any:
    value = msgspec.to_builtins(value, enc_hook=str, str_keys=True)
    if isinstance(value, dict):
        return {name: _as_toml(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_as_toml(inner) for inner in value]
    return "None" if value is None else value


def _with_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_nulls(inner) for inner in value]
    return None if value == "None" else value
