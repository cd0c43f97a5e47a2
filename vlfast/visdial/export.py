"""Writes an encoder for the released code of VisDial-BERT."""

import tempfile
from dataclasses import replace
from pathlib import Path

from vlfast.checkpoint.files import write_released
from vlfast.data.files.saving import json_bytes
from vlfast.data.sources import VISUAL_GENOME
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.released import export_config, export_weights
from vlfast.visdial.settings import InputSettings


def export(folder: Path, out: Path) -> list[str]:
    """Returns notes on what the files cannot record of this model."""
    checkpoint = load_checkpoint(folder)
    config, inputs = checkpoint.config, InputSettings.of(checkpoint.inputs)
    if inputs.shared:
        raise InputError(
            f"{folder} has shared attention, which the authors' code lacks: it would load these "
            "weights and score with them wrongly. Convert the model by training on with "
            f"--attention joint --init {folder}, and export that run."
        )
    if not checkpoint.tokenizer.is_word_piece:
        raise InputError(
            f"{folder} has no WordPiece tokenizer, being a RoBERTa, XLM-RoBERTa or the like. The "
            "authors' code has BERT's tokenizer and norms built in, and would score with it "
            "wrongly. Use the checkpoint in vlfast, or train from a BERT or a DistilBERT."
        )
    if config.two_stream and config.keeps_scorer:
        raise InputError(
            f"{folder} has a second stream that started closed, whose scorer the authors' code "
            "lacks. To export a two-stream model, add its stream with --new-stream random."
        )
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint.tokenizer.save(Path(scratch))
        beside = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    beside["model_config.json"] = json_bytes(export_config(config))
    write_released(export_weights(checkpoint.weights, config), out / "model.pt", beside)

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
        f"It reads {inputs.max_regions or 'all'} regions, but a released file gets "
        f"{paper.max_regions}.": (config.two_stream and inputs.max_regions != paper.max_regions),
        "Its text stream is not BERT-base's, which the authors' code builds before loading.": (
            text != bert
        ),
        "Its answer head is left out.": config.answers > 0,
        "Its inconsistency head is left out.": config.inconsistency_head,
    }
    return [note for note, applies in notes.items() if applies]
