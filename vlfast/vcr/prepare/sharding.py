"""VCR's files to a split. Every cheap check comes before the tagging and the embedding."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vlfast.console import say
from vlfast.data.manifest import Manifest
from vlfast.data.partial import not_ours
from vlfast.data.sources import DEFAULT_TEXT_ENCODER, RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.writer import write_split
from vlfast.errors import flag
from vlfast.models.families import sharding_tokenizer
from vlfast.vcr.annotations import NewTags, Question, read_questions
from vlfast.vcr.prepare.detections import Detections, locate, read_released_tags
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.h5_files import EmbeddingFiles, FeatureFiles
from vlfast.vcr.prepare.samples import Embeddings, Images, add_questions
from vlfast.vcr.splits import require_switch
from vlfast.vcr.tags.new_tags import tag_questions
from vlfast.vcr.words import require_separate_words


def shard_vcr(given: VcrInputs) -> None:
    writing = write_split(given.out, given.split, given.overwrite, _deciding(given))
    with writing as writer, ExitStack() as files:
        if given.images and not _holds_only_detections(given.detections_journal):
            raise not_ours(given.detections_journal)
        questions = read_questions(given.annotations)
        detections = Detections(given.detections, questions) if given.detections else None
        source = given.feature_source or VISUAL_GENOME
        labels = None
        if detections and given.object_vocab:
            labels = detections.labels(given.object_vocab, source == VISUAL_GENOME)

        images = None
        new_tags: list[list[NewTags]] | None = None
        if given.attribute_features:
            paths = given.attribute_features, given.new_tag_features
            features = FeatureFiles(files, questions, *paths, detections, given.average_detections)
            images = Images(source, features.read, forkable=True)
            if given.tag_pickles:
                new_tags = read_released_tags(
                    given.tag_pickles, questions, features.counts, detections
                )
        extracted = None
        if given.images:
            from vlfast.vcr.prepare.from_images import FromImages  # needs the vision extra

            extracted = FromImages(given, questions)
        tokenizer, embeddings = _text_sources(given, questions, files)
        if extracted:
            labels, images = extracted.labels(), extracted.images(files)
        if labels:
            new_tags = tag_questions(questions, labels, given.relaxed_matching)
        manifest = add_questions(
            writer,
            given.split,
            questions,
            tokenizer,
            images,
            embeddings,
            new_tags,
            given.distinct_names,
            given.relaxed_matching,
        )
    if _holds_only_detections(given.detections_journal):
        given.detections_journal.unlink(missing_ok=True)
    say(f"Wrote {given.out / given.split}: {_describe(manifest)}.")
    if given.split == "test" and questions[0].answer_label is not None:
        say(
            f"{given.annotations} has labels, so each rationale assumes the right answer. For a "
            "leaderboard file, shard the questions without their labels."
        )


def _holds_only_detections(journal: Path) -> bool:
    """Whether the file is absent, or begins as `detect` begins it."""
    if not journal.exists():
        return True
    start = b'\n{"origin":"'
    with suppress(IsADirectoryError), journal.open("rb") as file:
        return start.startswith(file.read(len(start)))
    return False


def _deciding(given: VcrInputs) -> dict[str, Any]:
    """The flags that decide the shards. `add_questions` adds what the rest amount to."""
    others = {"split", "out", "overwrite", "device", "feature_source"}  # in no shard
    others |= {"bert", "text_encoder", "tag_pickles"}  # these count by content
    others |= {"images", "resnet_weights", "detector"}  # and so do these
    values = vars(given) | {"detections": given.detections and locate(given.detections)}
    return {flag(name): value for name, value in values.items() if name not in others}


def _text_sources(
    given: VcrInputs, questions: Sequence[Question], files: ExitStack
) -> tuple[Tokenizer, Embeddings | None]:
    if given.bert:
        from vlfast.vcr.bert.embedding import Embedder  # imports torch

        embedder = Embedder(given.bert, given.device)
        names = embedder.distinct_names, given.distinct_names
        require_switch("distinct_names", *names, given.bert, given.out / given.split)
        computed = Embeddings(embedder.source, lambda _, pairs: embedder.embed(pairs))
        return embedder.tokenizer, computed
    embeddings = None
    if given.answer_embeddings and given.rationale_embeddings:
        paths = given.answer_embeddings, given.rationale_embeddings
        released = EmbeddingFiles(files, questions, paths)
        embeddings = Embeddings(RELEASED_EMBEDDINGS, released.embed, forkable=True)
    tokenizer = sharding_tokenizer(given.text_encoder or DEFAULT_TEXT_ENCODER)
    require_separate_words(tokenizer)
    return tokenizer, embeddings


def _describe(manifest: Manifest) -> str:
    questions, width = manifest.items["answer"], manifest.feature_width
    parts = [f"{questions:,} questions on {manifest.samples:,} images"]
    if manifest.items["rationale"] > questions:
        parts.append("no labels, rationales under all four answers")
    parts.append(f"{width}-wide features" if width else "no features")
    if "jpeg" in manifest.members:
        parts.append("the images")
    if embeddings := manifest.members.get("answer_embeddings"):
        parts.append(f"{embeddings.row_shape[0]}-wide embeddings")
    else:
        parts.append("no embeddings (enough for vcr_bert)")
    if shares := manifest.details["new_tag_shares"]:
        answers, rationales = shares["answers"], shares["rationales"]
        parts.append(f"new tags in {answers:.1%} of answers and {rationales:.1%} of rationales")
    else:
        parts.append("no new tags")
    return ", ".join(parts)
