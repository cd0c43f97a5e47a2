"""A checkpoint's model card, which the Hugging Face hub shows as its page. It names no path."""

from vlfast.checkpoint.description import Description
from vlfast.data.sources import source_identity

# The settings that a reader most needs, by their keys in config.json.
SHOWN = {
    "attention": "Attention mode",
    "task": "Task",
    "embedding_source": "Word embeddings",
    "detector": "Detector of new tags",
}


def model_card(about: Description, values: int) -> str:
    """`values` counts the numbers in its tensors."""
    facts = {
        "Method": about.method,
        "Weights": f"{values:,}",
        "Image features": source_identity(about.feature_source) or "none",
        **{title: about.details.get(key) for key, title in SHOWN.items()},
    }
    table = "".join(f"| {name} | {_cell(value)} |\n" for name, value in facts.items() if value)
    changed = about.experiment and about.experiment.changed_by
    code = "An experiment changed this model, so it loads only with that file as `--recipe`.\n"
    return (
        "---\nlibrary_name: vlfast\n---\n\n# A vlfast checkpoint\n\n"
        f"| | |\n|---|---|\n{table}\n"
        "Give this folder, or its name on the hub as `OWNER/NAME@REVISION`, to any command:\n\n"
        "```bash\npython -m vlfast.train --recipe RECIPE --init CHECKPOINT --data DIR\n```\n\n"
        "The model needs the image features that it was trained on, and vlfast refuses others.\n"
        "`config.json` has its sizes and input settings. If it was validated, `metrics.json` has\n"
        f"its scores on the run's own validation split.\n{code if changed else ''}"
    )


def _cell(value: object) -> str:
    """A feature source is the user's own text."""
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "\\|").split()) + "`"
