"""Writes a model as the released code's best.th."""

from pathlib import Path

from vlfast.checkpoint.files import write_released
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.errors import InputError
from vlfast.vcr.checkpoint import load_checkpoint
from vlfast.vcr.cnn.config import CANVAS, image_source
from vlfast.vcr.released import released_config, released_state
from vlfast.vcr.settings import SIZES
from vlfast.vcr.start import paper_sizes


def export(folder: Path, out: Path) -> list[str]:
    """Returns notes on what the files cannot record of this model."""
    saved = load_checkpoint(folder)
    config = saved.config
    if not config.downsample:
        raise InputError(
            f"{folder} has no downsample net, so neither the authors' code nor vlfast could read "
            "its best.th. Share the checkpoint folder instead."
        )
    if config.class_predictor and not config.cnn:
        raise InputError(
            f"{folder} was trained on a frozen ResNet's features, and holds no ResNet. The "
            "authors' Base and R2C++ load one from best.th. Export a model that was trained on "
            "the attribute features, or with --layer4-rate."
        )
    state = released_state(saved.weights, config)
    if config.cnn and (read := released_config(state, folder).cnn):
        ours, theirs = config.cnn.trunk_norm, read.trunk_norm
        if (ours == "batch") != (theirs == "batch"):  # the other two score alike
            raise InputError(
                f"{folder} has --trunk-norm {ours}, but its best.th would be read as {theirs}, "
                "and score differently. Share the checkpoint folder instead."
            )
    write_released(state, out / "best.th")
    features = image_source(CANVAS) if config.cnn else VISUAL_GENOME
    paper = paper_sizes(config.head)
    sizes = ", ".join(
        f"{name} is {getattr(config, name)}, not {getattr(paper, name)}"
        for name in ("feature_width", "embedding_width", *SIZES)
        if getattr(config, name) != getattr(paper, name)
    )
    notes = {
        f"It is the {saved.task} model, {'with' if saved.new_tags else 'without'} new tags. Tell "
        "the authors' code so, or evaluate through --subtask and --new-tags.": True,
        f"It was trained on {saved.feature_source} features, but a released file means "
        f"{features}.": saved.feature_source != features,
        f"It was trained on the embeddings {saved.embedding_source}, but a released file means "
        "the released ones.": saved.embedding_source != RELEASED_EMBEDDINGS,
        "It was trained on shards made with --distinct-names or --relaxed-matching, which the "
        "authors' code lacks.": saved.distinct_names or saved.relaxed_matching,
        "Its sizes are not the paper's, which the authors' code builds before loading: "
        f"{sizes}.": bool(sizes),
        "The authors' code lacks its second LSTM, for queries.": not config.shared_encoder,
    }
    return [note for note, applies in notes.items() if applies]
