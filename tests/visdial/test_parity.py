"""The model, its losses and its inputs against outputs of the authors' released code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.parity import close, inputs

from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.examples import Piece
from vlfast.models.losses import divergence, ranking_score, word_loss
from vlfast.models.packing import pack
from vlfast.models.released import plain_keys, released_keys
from vlfast.recipes import visdial_base
from vlfast.visdial import Ranker, losses
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.settings import InputSettings
from vlfast.visdial.sharding import shard_visdial


@pytest.fixture(params=["vilbert", "lang"])
def released(request, golden):
    name = request.param
    checkpoint = load_checkpoint(
        golden / f"{name}_weights.safetensors", golden / f"{name}_config.json"
    )
    grads = plain_keys(load_file(golden / f"{name}_grads.safetensors"))
    return checkpoint.scoring_model(), load_file(golden / f"{name}_io.safetensors"), grads


def test_outputs_of_every_row(released):
    model, io, _ = released
    real = io["in.text_mask"].bool()
    seen = io["in.region_mask"].bool() if model.config.two_stream else None
    out = model(inputs(io, real, seen))
    close(out.match, io["out.nsp_logits"])
    close(out.words, io["out.mlm_logits"][real])
    if seen is not None:
        close(out.regions, io["out.region_logits"][seen])
        close(model(inputs(io, real, seen, "ext.segment_ids")).match, io["ext.nsp_logits"])


def test_losses_and_every_gradient(released):
    model, io, expected = released
    model.requires_grad_(True)
    two_stream = model.config.two_stream
    words = io["in.mlm_labels"] >= 0
    regions = io["in.region_labels"] == 1 if two_stream else None
    out = model(inputs(io, words, regions))

    # nsp_loss labels by position, so a false option is a true one with its logits swapped.
    true_first = torch.where(io["in.nsp_labels"][:, None] == 0, out.match, out.match.flip(1))
    terms = {
        "nsp": losses.nsp_loss(true_first[:, None]).mean(),
        "mlm": word_loss(out.words, io["in.mlm_labels"][words]) / words.sum(),
    }
    if two_stream:
        targets = io["in.region_targets"][regions]
        terms["region"] = divergence(out.regions, targets) / regions.sum()
    terms["total"] = sum(terms.values())
    for name, loss in terms.items():
        close(loss, io[f"out.{name}_loss"])

    terms["total"].backward()
    for name, parameter in model.named_parameters():
        keys = released_keys(name, two_stream)
        close(parameter.grad, torch.cat([expected.pop(key) for key in keys]))
    assert not expected


def test_score_tokens(golden):
    io = load_file(golden / "vilbert_io.safetensors")
    ranker = Ranker.from_checkpoint(
        golden / "vilbert_weights.safetensors", golden / "vilbert_config.json", "cpu"
    )
    sequences = [
        ids[mask.bool()].tolist()
        for ids, mask in zip(io["rank.token_ids"], io["rank.text_mask"], strict=True)
    ]
    split = 22
    scores = ranker.score_tokens(
        sequences[0][:split],
        io["rank.segment_ids"][0, :split].tolist(),
        [sequence[split:] for sequence in sequences],
        io["rank.region_features"],
        io["rank.region_boxes"],
    )
    close(scores, ranking_score(io["rank.nsp_logits"]))
    close(scores.sigmoid(), io["rank.scores"])
    assert scores[1] == scores[7]


@pytest.mark.parametrize("case", range(3))
def test_dense_loss(golden, case):
    io = {
        key[2:]: value
        for key, value in load_file(golden / "dense_loss.safetensors").items()
        if key[0] == str(case)
    }
    logits = io["in.nsp_logits"].requires_grad_()
    relevance = io["in.relevance"][io["in.option_indices"]]
    (dense,) = losses.dense_loss(logits[None, :, 0], relevance[None], normalised=False)
    (nsp,) = losses.nsp_loss(logits[None])
    total = dense + io["in.nsp_coeff"] * nsp
    total.backward()
    close(dense, io["out.dense_loss"])
    close(nsp, io["out.nsp_loss"])
    close(total, io["out.total_loss"])
    close(logits.grad, io["out.grad_logits"])


def test_schedule(golden):
    base = visdial_base()
    for point in json.loads((golden / "optimizer.json").read_text())["schedule"]:
        assert base.rate(point["base_lr"], point["s"], base.steps) == pytest.approx(point["lr"])
    assert base.rate(1e-6, 1, base.steps) == 1e-6  # the floor does not raise a smaller rate


def test_sequences(golden, tmp_path):
    expected = json.loads((golden / "sequences.json").read_text())
    tokenizer = Tokenizer.from_vocabulary(expected["vocab_subset"])
    config = EncoderConfig(two_stream=False)
    for split in "val", "test":
        shard_visdial(golden / f"dialogs_{split}.json", tmp_path, split, tokenizer)

    for case in expected["cases"]:
        settings = replace(InputSettings(), history_rounds=case["max_rounds"] - 1)
        reader = RoundReader(Split(tmp_path, case["split"]), settings, config, tokenizer)
        table = reader.table
        wanted = (table["image_id"] == case["image_id"]) & (table["round_id"] == case["round_id"])
        (example,) = reader.read(np.flatnonzero(wanted))
        slot = example.round.slots[case["option_index"]]
        text = pack([Piece(example, slot, slot + 1)], shared=False).inputs.text
        assert text.tokens.tolist() == case["token_ids"]
        assert text.segments.tolist() == case["segment_ids"]

    reader = RoundReader(Split(tmp_path, "val"), InputSettings(), config, tokenizer)
    kept = reader.table["image_id"][reader.select(True, "discard")]
    assert sorted(set(reader.table["image_id"]) - set(kept)) == expected["val_image_ids_dropped"]
    assert len(reader.select(True, "truncate")) == 30
