"""A checkpoint folder's config.json, which has one layout for all models. It imports no torch."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from vlfast.checkpoint.migration import method_in
from vlfast.console import refuse_credentials, say_once
from vlfast.credentials import starts_here
from vlfast.data.files.documents import read_json
from vlfast.data.remote import hub
from vlfast.engine.checkpoints import BEST, behind
from vlfast.engine.experiment import Experiment
from vlfast.errors import InputError

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
COPY_AGAIN = "Copy the checkpoint again."
FETCHED = [WEIGHTS, CONFIG, "tokenizer.json", "tokenizer_config.json"]  # no code, and no pickle
# OWNER/NAME[@REVISION], but not what is far likelier a path that was given in the wrong folder.
HUB_NAME = re.compile(
    r"(?!runs/)\w[\w.-]*/(?!(best|last|.*\.(pt|pth|th|ckpt|bin|safetensors))\Z)\w[\w.-]*(@[\w./-]+)?"
)


@dataclass(frozen=True)
class Description:
    method: str = ""  # that trained the model
    feature_source: str | None = None
    model: dict[str, Any] = field(default_factory=dict)  # its sizes
    experiment: Experiment | None = None  # the user's own code that trained it
    details: dict[str, Any] = field(default_factory=dict)  # the file's other keys

    def write(self, folder: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(self), **self.details}
        del values["details"]
        if not self.experiment:
            del values["experiment"]
        (folder / CONFIG).write_text(json.dumps(values, indent=2) + "\n")


def describe(folder: Path) -> Description | None:
    """None unless vlfast wrote the folder."""
    values = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    if not (isinstance(values, dict) and "format_version" in values):
        return None
    if (version := values.pop("format_version")) != FORMAT_VERSION:
        raise InputError(f"{folder} has checkpoint format {version}. Upgrade vlfast to read it.")
    values["method"] = method_in(values)
    names = values.keys() & {"method", "feature_source", "model", "experiment"}
    common = {name: values.pop(name) for name in names}
    try:
        return msgspec.convert(common | {"details": values}, Description)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / CONFIG}: {error}. {COPY_AGAIN}") from None


def is_on_hub(name: str) -> bool:
    """Anything on this machine comes first, as does any folder that is named like the owner."""
    return bool(HUB_NAME.fullmatch(name)) and not starts_here(name)


def find_checkpoint(path: Path) -> Path:
    """The folder or the released file that a user means. A run folder stands for its best/."""
    if is_on_hub(name := str(path)):
        remedy = "A checkpoint on this machine is a run's best/ or last/ folder."
        path = hub.model_folder(name, FETCHED, remedy)
        if not (describe(path) and (path / WEIGHTS).is_file()):
            raise InputError(
                f"{name} on the Hugging Face hub is not a vlfast checkpoint. Upload the files of a "
                "run's best/ folder at its top; a transformers model goes to --text-encoder."
            )
        say_once(f"{name} is commit {path.name} on the Hugging Face hub.")
        return path
    if (best := behind(path / BEST)).is_dir():
        return best
    if not (path := behind(path)).exists():
        refuse_credentials(path, "The checkpoint")
        raise InputError(f"There is no checkpoint at {path}. Name a run's best/ or last/ folder.")
    return path.parent if path.name == WEIGHTS and describe(path.parent) is not None else path
