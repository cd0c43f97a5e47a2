"""Writes a checkpoint in the format of the authors' released code."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from vlfast.console import run_command, say
from vlfast.data.files import read_json
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.errors import InputError
from vlfast.vcr.cnn.config import CANVAS, image_source
from vlfast.visdial.settings import InputSettings

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Export:
    """Writes a checkpoint for the code of VisDial-BERT or of TAB-VCR."""

    checkpoint: Path
    """A checkpoint folder, or a run folder for its best/."""
    out: Path
    """The folder for model.pt, model_config.json and the tokenizer, or for best.th."""


def run(settings: Export) -> None:
    folder = settings.checkpoint
    folder = folder / "best" if (folder / "best").is_dir() else folder
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a checkpoint folder. Name a run's best/ or last/.")
    description = read_json(folder / "config.json")
    is_vcr = isinstance(description, dict) and description.get("method") == "vcr"
    notes = (_export_vcr if is_vcr else _export_visdial)(folder, settings.out)
    say("\n- ".join([f"Wrote {settings.out}. The released format holds weights alone:", *notes]))


def _export_visdial(folder: Path, out: Path) -> list[str]:
    from vlfast.models.checkpoint import load_checkpoint
    from vlfast.models.config import EncoderConfig
    from vlfast.models.released import export_config, export_weights

    checkpoint = load_checkpoint(folder)
    config, inputs = checkpoint.config, InputSettings.of(checkpoint.inputs)
    if inputs.shared:
        raise InputError(
            f"{folder} has shared attention, which the authors' code lacks: it would load these "
            "weights and score with them wrongly. Convert the model by training on with "
            f"--attention joint --init {folder}, and export that run."
        )
    _write(export_weights(checkpoint.weights, config), out / "model.pt")
    (out / "model_config.json").write_text(json.dumps(export_config(config), indent=2) + "\n")
    checkpoint.tokenizer.save(out)

    paper = InputSettings()
    text, bert = (export_config(replace(c, two_stream=False)) for c in (config, EncoderConfig()))
    notes = {
        "The authors' code tokenises as bert-base-uncased does. This model's tokenizer is beside "
        "it, for --text-encoder.": True,
        f"It was trained on {checkpoint.feature_source} features, but a released file means "
        f"{VISUAL_GENOME}.": config.two_stream and checkpoint.feature_source != VISUAL_GENOME,
        f"It reads {inputs.history_rounds} history rounds: give the authors' code "
        f"-visdial_tot_rounds {inputs.history_rounds + 1}. vlfast scores a released file with "
        f"{paper.history_rounds}.": inputs.history_rounds != paper.history_rounds,
        f"It reads {inputs.max_length} tokens: give the authors' code -max_seq_len "
        f"{inputs.max_length}. vlfast scores a released file with {paper.max_length}.": (
            inputs.max_length != paper.max_length
        ),
        f"It reads {inputs.max_regions} regions, but a released file gets {paper.max_regions}.": (
            config.two_stream and inputs.max_regions != paper.max_regions
        ),
        "Its text stream is not BERT-base's, which the authors' code builds before loading.": (
            text != bert
        ),
        "Its answer head is left out.": config.answers > 0,
    }
    return [note for note, applies in notes.items() if applies]


def _export_vcr(folder: Path, out: Path) -> list[str]:
    from vlfast.vcr.checkpoint import load_checkpoint, released_state

    checkpoint = load_checkpoint(folder)
    about, config = checkpoint.description, checkpoint.description.model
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
    _write(released_state(checkpoint.weights, config), out / "best.th")
    features = image_source(CANVAS) if config.cnn else VISUAL_GENOME
    notes = {
        f"It is the {about.task} model, {'with' if about.new_tags else 'without'} new tags. Tell "
        "the authors' code so, or evaluate through --subtask and --new-tags.": True,
        f"It was trained on {about.feature_source} features, but a released file means "
        f"{features}.": about.feature_source != features,
        f"It was trained on the embeddings {about.embedding_source}, but a released file means "
        "the released ones.": about.embedding_source != RELEASED_EMBEDDINGS,
        "It was trained on shards made with --distinct-names or --relaxed-matching, which the "
        "authors' code lacks.": about.distinct_names or about.relaxed_matching,
        "The authors' code lacks its second LSTM, for queries.": not config.shared_encoder,
    }
    return [note for note, applies in notes.items() if applies]


def _write(state: "dict[str, Tensor]", path: Path) -> None:
    import torch

    if path.exists() or (path.parent / "config.json").exists():
        raise InputError(f"{path.parent} already holds a model. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.new")
    try:
        with partial.open("wb") as file:  # the authors' torch predates the zip format
            torch.save(state, file, _use_new_zipfile_serialization=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def main() -> None:
    run(tyro.cli(Export, prog="python -m vlfast.export"))


if __name__ == "__main__":
    run_command(main, local=True)
