"""A run's settings as it was trained. What it took from `--init` is read from a checkpoint."""

from pathlib import Path
from typing import Any

from vlfast.credentials import may_hold_credentials
from vlfast.data.files.documents import read_json

INPUTS = "attention", "history_rounds", "max_length", "context_length", "max_regions"
VCR_MODEL = "head", "shared_encoder", "downsample", "object_width", "hidden", "mlp_width"


def model_description(run: Path) -> dict[str, Any]:
    # A copy of the run may have either its links or what they lead to.
    found = [*run.glob("last/config.json"), *run.glob("checkpoints/step-*/config.json")]
    return read_json(found[0], dict[str, Any], "Copy the run again.") if found else {}


def as_trained(saved: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    settings = {n: "(not shown)" if may_hold_credentials(v) else v for n, v in saved.items()}
    settings.pop("inherited", None)  # a table that repeats some of the others
    model = about["model"] if isinstance(about.get("model"), dict) else {}
    if "text_encoder" in saved or "hidden_size" in model:
        if "init" in saved:
            settings["text_encoder"] = "that of init"
        elif "data" not in saved:
            settings["text_encoder"] = "the demo's"
    if "hidden_size" in model:
        settings["images"] = model.get("two_stream")
        settings["text model"] = (
            f"{model.get('num_hidden_layers')} layers of width {model['hidden_size']}, "
            f"with {model.get('vocab_size')} word pieces"
        )
    settings |= {name: model[name] for name in VCR_MODEL if name in model}
    return settings | {name: about[name] for name in (*INPUTS, "new_tags") if name in about}
