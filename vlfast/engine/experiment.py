"""Users' own recipes: running their file, and what a checkpoint records of their code.

An experiment is a subclass of a method's recipe, defined outside the package. Its file is run only
when the user names it. A checkpoint's record of it serves messages, and finds the class in a file
that was named.
"""

import hashlib
import inspect
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, get_origin, get_type_hints

import msgspec

from vlfast.console import say_once
from vlfast.engine.settings import HOOKS, Training
from vlfast.errors import InputError


@dataclass(frozen=True)
class Experiment:
    """The code and settings that a model was trained with."""

    file: str  # without its folder
    sha256: str
    name: str  # of the recipe's class
    changed_by: str | None  # the class whose `change_model` altered the model
    settings: dict[str, Any]

    @classmethod
    def of(cls, recipe: Training) -> "Experiment | None":
        """None for the package's own classes."""
        kind = type(recipe)
        if kind is _packaged(recipe):
            return None
        path = Path(getattr(sys.modules.get(kind.__module__), "__file__", ""))
        if not path.is_file():
            raise InputError(
                f"The class {kind.__name__} is in no file, so a checkpoint could not record it. "
                "Move it from the notebook or prompt to a FILE.py, and import it from there."
            )
        names = [field.name for field in fields(recipe) if field.name not in recipe.may_change]
        settings = msgspec.to_builtins({n: getattr(recipe, n) for n in names}, enc_hook=str)
        changer = next(base for base in kind.__mro__ if "change_model" in vars(base))
        changed_by = changer.__name__ if overrides(recipe, "change_model") else None
        return cls(path.name, _digest(path), kind.__name__, changed_by, settings)

    def recipe(self, given: str | Path | Training | None, source: object) -> Training:
        """The recipe that changed the model: the one given, or one rebuilt from the given file."""
        if isinstance(given, str | Path):
            return self._rebuild(split_name(str(given))[0], source)
        if given is None or self.changed_by not in [kind.__name__ for kind in type(given).__mro__]:
            raise InputError(
                f"{source} holds a model that the class {self.changed_by} in {self.file} changed, "
                "and vlfast runs no file that you do not name. If you trust that file, give it to "
                f"evaluate as --recipe {self.file} or in Python as recipe=, or go on training with "
                "a recipe of that class. Nothing else can use this model."
            )
        return given

    def note_edits(self, kind: type, source: object) -> None:
        if _digest(path := Path(inspect.getfile(kind))) != self.sha256:
            say_once(f"{path} differs from the {self.file} that {source} was trained with.")

    def _rebuild(self, path: Path, source: object) -> Training:
        kind = getattr(_run(path), self.name, None)
        if not (isinstance(kind, type) and issubclass(kind, Training)):
            raise InputError(
                f"{path} has no recipe class {self.name}, which changed the model in {source}. "
                f"Give the {self.file} that it was trained with."
            )
        self.note_edits(kind, source)
        types = setting_types(kind)
        known = self.settings.keys() & types.keys()
        try:
            return kind(**{name: convert(self.settings[name], types[name]) for name in known})
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(
                f"The settings in {source} no longer suit {self.name} in {path}: {error}. Give "
                "the file as it was in training."
            ) from None


def names_a_file(text: str) -> bool:
    return split_name(text)[0].suffix.lower() == ".py"


def split_name(text: str) -> tuple[Path, str]:
    """FILE.py:NAME, or FILE.py with an empty name."""
    file, _, name = (text, "", "") if text.lower().endswith(".py") else text.rpartition(":")
    return Path(file), name


def load_recipe(text: str) -> Training:
    """Runs FILE.py, and calls its function NAME."""
    path, name = split_name(text)
    module = _run(path)
    make = getattr(module, name, None)
    if not inspect.isfunction(make):
        functions = inspect.getmembers(module, inspect.isfunction)
        own = [name for name, function in functions if function.__module__ == module.__name__]
        raise InputError(
            f"Give --recipe {path}:NAME, where NAME is a function that returns a recipe. The "
            f"file's functions: {', '.join(own) or 'none'}."
        )
    if needed := [p for p in inspect.signature(make).parameters.values() if p.default is p.empty]:
        raise InputError(f"{text} takes the argument {needed[0].name}. A recipe's takes none.")
    recipe = make()
    if not isinstance(recipe, Training):
        raise InputError(
            f"{text} returned a {type(recipe).__name__}. Return a recipe, such as "
            "dataclasses.replace(vlfast.recipes.visdial_fast(), lr=1e-4)."
        )
    _check_class(recipe, path)
    return recipe


def method_name(recipe: Training) -> str:
    """That of the package's class, since a user's may have a setting called `method`."""
    return _packaged(recipe).method


def overrides(recipe: Training, hook: str) -> bool:
    return getattr(type(recipe), hook, None) is not getattr(_packaged(recipe), hook, None)


def capturable(recipe: Training) -> bool:
    """A user's code may read values or branch on them, so it must say that a graph can hold it."""
    return getattr(recipe, "graphs", type(recipe) is _packaged(recipe))


def setting_types(kind: type[Training]) -> dict[str, Any]:
    hints = get_type_hints(kind)  # a user's file may postpone its annotations
    return {field.name: hints[field.name] for field in fields(kind)}


def convert(value: Any, kind: Any) -> Any:
    """A setting from its value in TOML or JSON."""
    return msgspec.convert(value, kind, strict=False, dec_hook=_from_text)


def _from_text(kind: type, text: Any) -> Any:
    value = kind(text)
    return value.expanduser() if isinstance(value, Path) else value  # no shell has seen it


def _packaged(recipe: Training) -> type[Training]:
    return next(kind for kind in type(recipe).__mro__ if kind.__module__.startswith("vlfast."))


def _check_class(recipe: Training, path: Path) -> None:
    """Refuses what would otherwise be ignored, or fail only after training."""
    kind, base = type(recipe), _packaged(recipe)
    where = f"{kind.__name__} in {path}"
    if kind.__qualname__ != kind.__name__:
        raise InputError(f"{where} must be defined at the top level of its file.")
    hints = get_type_hints(kind)
    for name in inspect.get_annotations(kind):
        is_setting = ClassVar not in (hints[name], get_origin(hints[name]))
        if is_setting and name not in vars(kind).get("__dataclass_fields__", ()):
            raise InputError(f"{where} needs @dataclass(frozen=True, kw_only=True) for {name}.")
    for hook in HOOKS:
        if overrides(recipe, hook) and hook not in recipe.hooks:
            raise InputError(f"{where} defines {hook}, which a {base.__name__} never calls.")


def _run(path: Path) -> ModuleType:
    if path.suffix.lower() != ".py" or not path.is_file():
        raise InputError(f"There is no Python file {path}. --recipe names an experiment's FILE.py.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # last, so that its neighbours import but shadow nothing
    name, file = f"recipe_{_digest(path)[:16]}", str(path.absolute())
    if name not in sys.modules or sys.modules[name].__file__ != file:
        try:  # not imported, since cached bytecode misses an edit within one second
            code = compile(path.read_bytes(), file, "exec")
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path} is not valid Python: {error}.") from None
        # Dataclasses, the help text and the ranks' pickles all look the module up by name.
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file
        try:
            exec(code, vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
