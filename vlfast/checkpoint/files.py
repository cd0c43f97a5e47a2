"""The files of any model: a checkpoint folder, and a state dict as the authors' code keeps it."""

import json
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vlfast.console import refuse_credentials
from vlfast.data.files.documents import read_json
from vlfast.data.files.saving import replacing
from vlfast.engine.checkpoints import BEST, behind
from vlfast.errors import InputError

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def find_checkpoint(path: Path) -> Path:
    """The folder or the released file that a user means. A run folder stands for its best/."""
    if (best := behind(path / BEST)).is_dir():
        return best
    if not (path := behind(path)).exists():
        refuse_credentials(path, "The checkpoint")
        raise InputError(f"There is no checkpoint at {path}. Name a run's best/ or last/ folder.")
    return path.parent if path.name == WEIGHTS and describe(path.parent) is not None else path


def describe(folder: Path) -> dict[str, Any] | None:
    """What `write_folder` was given, or None unless that wrote the folder."""
    description = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    if not (isinstance(description, dict) and "format_version" in description):
        return None
    if (version := description.pop("format_version")) != FORMAT_VERSION:
        raise InputError(f"{folder} has checkpoint format {version}. Upgrade vlfast to read it.")
    return description


def write_folder(folder: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    description = {"format_version": FORMAT_VERSION, **description}
    (folder / CONFIG).write_text(json.dumps(description, indent=2) + "\n")
    save_file(tensors, folder / WEIGHTS)
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # it is written private


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
        raise InputError(
            f"{path} is cut short, or holds more than tensors and plain values. Download it "
            "again, or save its state dict alone."
        ) from None
    if isinstance(state, dict):
        state = state.get("model_state_dict", state)
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise InputError(f"{path} holds no state dict, bare or under model_state_dict.")
    return state


def write_released(state: dict[str, Tensor], path: Path, beside: Mapping[str, bytes] = {}) -> None:
    """Also writes the files `beside` it. It replaces none that has other content."""
    folder = path.parent
    if path.exists() or (folder / CONFIG).exists():
        raise InputError(f"{folder} already holds a model. Choose another --out.")
    for name, content in beside.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise InputError(f"{folder / name} would be replaced. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:  # it comes last, so that a failed export can be repeated
        # The authors' torch predates the zip format.
        torch.save(state, file, _use_new_zipfile_serialization=False)
        for name, content in beside.items():
            with replacing(folder / name) as other:
                other.write(content)


def unlike(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> list[str]:
    """The names that are missing, unexpected or misshapen."""
    shapes = [{(name, t.shape) for name, t in tensors.items()} for tensors in (expected, found)]
    return sorted({name for name, _ in shapes[0] ^ shapes[1]})
