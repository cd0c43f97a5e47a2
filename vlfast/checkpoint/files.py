"""Files of tensors: safetensors, and a state dict as the authors' code keeps it."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vlfast.checkpoint.description import CONFIG
from vlfast.data.files.saving import replacing
from vlfast.errors import InputError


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
