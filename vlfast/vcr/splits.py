"""What a split of VCR questions must hold for each use."""

from vlfast.data.reader import Split
from vlfast.errors import InputError, flag
from vlfast.vcr.annotations import TASKS


def require_labels(split: Split) -> None:
    if (split.items[TASKS[0]]["label"] < 0).any():
        raise InputError(
            f"{split.folder} has no labels to train or validate on. Name another with "
            "--train-split or --val-split."
        )


def require_inputs(split: Split) -> None:
    manifest = split.manifest
    if manifest.details["embedding_source"] is None or manifest.feature_width is None:
        lacking = "word embeddings" if manifest.feature_width else "object features"
        raise InputError(
            f"{split.folder} has no {lacking}, which TAB-VCR and R2C need. Shard it again with "
            "the feature files or --images, and with --bert or the released embeddings."
        )


def require_switch(
    name: str, trained: bool | None, given: bool, model: str, shards: object, remedy: str = ""
) -> None:
    """A sharding switch that changes what a model sees must stay as it was in training.

    `trained` is None for a model that has seen no VCR shards.
    """
    if trained not in (None, given):
        ours, theirs = ("with", "without") if given else ("without", "with")
        raise InputError(
            f"{shards} is sharded {ours} {flag(name)}, but {model} was trained on shards made "
            f"{theirs} it. Shard it {theirs} that flag. {remedy}".strip()
        )
