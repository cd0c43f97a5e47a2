"""Whether a checkpoint and a set of shards mean the same features, embeddings and tags."""

from dataclasses import replace

from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.vcr.batches import embedding_width
from vlfast.vcr.checkpoint import Checkpoint
from vlfast.vcr.cnn.config import image_source
from vlfast.vcr.splits import require_inputs, require_switch

ENCODER_INPUTS = ("encoder.lstm.weight_ih", "query_encoder.lstm.weight_ih")
RAW_FEATURE_WEIGHTS = (*ENCODER_INPUTS, "object_attention.", "reasoner.lstm.weight_ih_l0")


def for_split(checkpoint: Checkpoint, split: Split) -> Checkpoint:
    """Describes the same model on the split's features, embeddings, names and tags."""
    require_inputs(split)
    manifest = split.manifest
    assert manifest.feature_width is not None
    source, width = manifest.feature_source, manifest.feature_width
    if cnn := checkpoint.config.cnn:
        if "jpeg" not in manifest.members:
            raise InputError(
                f"{split.folder} holds no images, which a model with its own CNN reads. Shard it "
                "with --images and --store-images."
            )
        source, width = image_source(manifest.details["canvas"]), cnn.feature_width
    config = replace(checkpoint.config, feature_width=width, embedding_width=embedding_width(split))
    return replace(
        checkpoint,
        feature_source=source,
        embedding_source=manifest.details["embedding_source"],
        config=config,
        distinct_names=manifest.details["distinct_names"],
        relaxed_matching=manifest.details["relaxed_matching"],
        detector=manifest.details.get("detector"),
    )


def require_match(expected: Checkpoint, split: Split, remedy: str = "") -> None:
    found = for_split(expected, split)
    for kind in _features, _embeddings:
        if kind(found) != kind(expected):
            raise InputError(
                f"{split.folder} holds {kind(found)}, but {expected.source} has "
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
            f"{expected.source} came from {expected.detector}. Shard it again with that "
            f"detector. {remedy}".strip()
        )
    for name in ["distinct_names", "relaxed_matching"] if expected.new_tags else ["distinct_names"]:
        require_switch(
            name,
            getattr(expected, name),
            getattr(found, name),
            expected.source,
            split.folder,
            remedy,
        )


def adapt(before: Checkpoint, split: Split) -> Checkpoint:
    """The checkpoint resized for the split, without the weights that assumed other inputs."""
    after, stale = for_split(before, split), list[str]()
    if _features(after) != _features(before):
        stale += ["downsample."] if before.config.downsample else RAW_FEATURE_WEIGHTS
        stale += ["predictor."]
    if _embeddings(after) != _embeddings(before):
        stale += ENCODER_INPUTS
    return after.without(stale)


def _features(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.feature_source} features ({checkpoint.config.feature_width} wide)"


def _embeddings(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.embedding_source} embeddings ({checkpoint.config.embedding_width} wide)"
