"""Whether a checkpoint and a set of shards mean the same words and the same features."""

from dataclasses import replace

from vlfast.data.reader import Split
from vlfast.data.sources import source_identity
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, tokenizer_loader

VOCABULARY_WEIGHTS = ("encoder.text_embedding.words", "word_head.bias")
FEATURE_WEIGHTS = ("encoder.region_embedding.features.", "region_head.decoder.")


def require_match(checkpoint: Checkpoint, split: Split, remedy: str = "") -> None:
    if mismatch := _tokenizer_mismatch(checkpoint, split) or _feature_mismatch(checkpoint, split):
        raise InputError(f"{mismatch} {remedy}".strip())


def adapt(checkpoint: Checkpoint, split: Split) -> Checkpoint:
    """The checkpoint resized for the split, without the weights that assumed other inputs."""
    manifest, stale = split.manifest, list[str]()
    if _tokenizer_mismatch(checkpoint, split):
        vocabulary = checkpoint.tokenizer.vocabulary_hash
        checkpoint = replace(checkpoint, load_tokenizer=tokenizer_loader(manifest.tokenizer))
        if vocabulary != manifest.vocabulary_hash:  # or else each id still means its piece
            config = replace(checkpoint.config, vocab_size=checkpoint.tokenizer.size)
            checkpoint, stale = replace(checkpoint, config=config), [*VOCABULARY_WEIGHTS]
    if _feature_mismatch(checkpoint, split):
        checkpoint, stale = with_features(checkpoint, split), [*stale, *FEATURE_WEIGHTS]
    return checkpoint.without(stale)


def with_features(checkpoint: Checkpoint, split: Split) -> Checkpoint:
    """Describes a two-stream model of the split's features."""
    manifest, config = split.manifest, checkpoint.config
    config = replace(
        config,
        v_feature_size=_feature_width(split),
        v_target_size=manifest.classes or config.v_target_size,
    )
    return replace(checkpoint, config=config, feature_source=manifest.feature_source)


def _feature_width(split: Split) -> int:
    if split.manifest.feature_width is None:
        raise InputError(
            f"{split.folder} has no region features, which a two-stream model needs. Shard it "
            "with --features or --images, or use a language-only model (visdial_text, "
            "visdial_text_fast)."
        )
    return split.manifest.feature_width


def require_embeddings(checkpoint: Checkpoint) -> None:
    """Every entry of the tokenizer must have one."""
    tokenizer = checkpoint.tokenizer
    if tokenizer.size > checkpoint.config.vocab_size:
        raise InputError(
            f"{checkpoint.source} has {checkpoint.config.vocab_size} word embeddings, but the "
            f"tokenizer {tokenizer.name} has {tokenizer.size} entries. Name the "
            "model's own tokenizer with --text-encoder."
        )


def _tokenizer_mismatch(checkpoint: Checkpoint, split: Split) -> str | None:
    require_embeddings(checkpoint)
    tokenizer, manifest = checkpoint.tokenizer, split.manifest
    if tokenizer.vocabulary_hash != manifest.vocabulary_hash:
        problem = "has another vocabulary"
    elif differences := tokenizer.differences(manifest.tokenizer_rules):
        problem = f"splits text by other rules: its {'; '.join(differences)}"
    else:
        return None
    return (
        f"{split.folder} was tokenised with {manifest.tokenizer}, but {checkpoint.source} "
        f"{problem}. Shard again with --text-encoder {tokenizer.name}."
    )


def _feature_mismatch(checkpoint: Checkpoint, split: Split) -> str | None:
    manifest, config = split.manifest, checkpoint.config
    if not config.two_stream:
        return None
    found = manifest.feature_source, _feature_width(split), manifest.classes or config.v_target_size
    expected = checkpoint.feature_source, config.v_feature_size, config.v_target_size
    if found[1:] == expected[1:] and source_identity(found[0]) == source_identity(expected[0]):
        return None
    describe = "{} features ({} wide, {} classes)".format
    return (
        f"{split.folder} holds {describe(*found)}, but {checkpoint.source} was trained on "
        f"{describe(*expected)}. Shard the features that it was trained on."
    )
