"""Fetches a model's files from the Hugging Face hub."""

from pathlib import Path

from vlfast.errors import InputError


def download(name: str, files: list[str], remedy: str) -> Path:
    """The cached folder with whichever of `files` the model has. `name` is no local path."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # the hub lets some of its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub. Check "
            f"the name and the network. {remedy} The hub's client said: {reason}"
        ) from None
