"""Whether a checkpoint and a set of shards mean the same features, embeddings and tags."""

from dataclasses import replace

from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.vcr.batches import embedding_width
from vlfast.vcr.checkpoint import Checkpoint, Description
from vlfast.vcr.cnn.config import image_source
from vlfast.vcr.splits import require_inputs, require_switch

ENCODER_INPUTS = ("encoder.lstm.weight_ih", "query_encoder.lstm.weight_ih")
RAW_FEATURE_WEIGHTS = (*ENCODER_INPUTS, "object_attention.", "reasoner.lstm.weight_ih_l0")


def for_split(description: Description, split: Split) -> Description:
    """Describes the same model on the split's features, embeddings, names and tags."""
    require_inputs(split)
    manifest = split.manifest
    assert manifest.feature_width is not None
    source, width = manifest.feature_source, manifest.feature_width
    if cnn := description.model.cnn:
        if "jpeg" not in manifest.members:
            raise InputError(
                f"{split.folder} holds no images, which a model with its own CNN reads. Shard it "
                "with --images and --store-images."
            )
        source, width = image_source(manifest.details["canvas"]), cnn.feature_width
    model = replace(description.model, feature_width=width, embedding_width=embedding_width(split))
    return replace(
        description,
        feature_source=source,
        embedding_source=manifest.details["embedding_source"],
        model=model,
        distinct_names=manifest.details["distinct_names"],
        relaxed_matching=manifest.details["relaxed_matching"],
        detector=manifest.details.get("detector"),
    )


def require_match(checkpoint: Checkpoint, split: Split, remedy: str = "") -> None:
    expected = checkpoint.description
    found = for_split(expected, split)
    for kind in _features, _embeddings:
        if kind(found) != kind(expected):
            raise InputError(
                f"{split.folder} holds {kind(found)}, but {checkpoint.source} has "
                f"{kind(expected)}. Shard it again with those. {remedy}".strip()
            )
    if expected.new_tags and not split.manifest.details["new_tags"]:
        raise InputError(
            f"{split.folder} has no new tags, which the model reads. Shard it again with them, or "
            "use a model that was trained with --no-new-tags."
        )
    if expected.new_tags and found.detector != expected.detector:
        raise InputError(
            f"The new tags in {split.folder} come from {found.detector}, but those of "
            f"{checkpoint.source} came from {expected.detector}. Shard it again with that "
            f"detector. {remedy}".strip()
        )
    for name in ["distinct_names", "relaxed_matching"] if expected.new_tags else ["distinct_names"]:
        require_switch(
            name,
            getattr(expected, name),
            getattr(found, name),
            checkpoint.source,
            split.folder,
            remedy,
        )


def adapt(checkpoint: Checkpoint, split: Split) -> Checkpoint:
    """The checkpoint resized for the split, without the weights that assumed other inputs."""
    before, stale = checkpoint.description, list[str]()
    after = for_split(before, split)
    if _features(after) != _features(before):
        stale += ["downsample."] if before.model.downsample else RAW_FEATURE_WEIGHTS
        stale += ["predictor."]
    if _embeddings(after) != _embeddings(before):
        stale += ENCODER_INPUTS
    weights = {n: w for n, w in checkpoint.weights.items() if not n.startswith(tuple(stale))}
    return replace(checkpoint, description=after, weights=weights)


def _features(description: Description) -> str:
    return f"{description.feature_source} features ({description.model.feature_width} wide)"


def _embeddings(description: Description) -> str:
    return f"{description.embedding_source} embeddings ({description.model.embedding_width} wide)"
