"""Finds a model's files, in a folder or on the Hugging Face hub.

`transformers` is only given folders: with no network, it retries a file for half a minute.
"""

from contextlib import nullcontext
from pathlib import Path

from vlfast.console import refuse_credentials
from vlfast.data.files.documents import read_json
from vlfast.errors import InputError

WEIGHTS = "model.safetensors", "pytorch_model.bin"  # in order of preference


def model_folder(name: str, files: list[str], remedy: str) -> Path:
    """The folder `name`, or else the cached one with whichever of `files` the hub's model has.

    A name on the hub may end in @REVISION: a branch, a tag or a commit.
    """
    if Path(name).is_dir():
        return Path(name)
    refuse_credentials(name, "The model's name")
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    model, _, revision = name.partition("@")
    at = revision or None
    try:
        slow = files[0] in WEIGHTS and not try_to_load_from_cache(model, files[0], revision=at)
        with nullcontext() if slow else disable_progress_bars():
            return Path(snapshot_download(model, revision=at, allow_patterns=files))
    except Exception as error:  # the hub lets some of its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub. Check "
            f"the name and the network. {remedy} The hub's client said: {reason}"
        ) from None


def weight_files(name: str, remedy: str) -> list[Path]:
    """Of a `transformers` model, which may be saved in parts."""
    for whole in WEIGHTS:
        parts, index = whole.replace(".", "-*."), f"{whole}.index.json"
        folder = model_folder(name, [whole, parts, index], remedy)
        if (folder / whole).is_file():
            return [folder / whole]
        if (folder / index).is_file():
            listed = read_json(folder / index)["weight_map"].values()
            return [folder / part for part in sorted(set(listed))]
    raise InputError(f"{name} has neither {' nor '.join(WEIGHTS)}. {remedy}")
