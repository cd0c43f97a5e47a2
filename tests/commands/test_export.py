"""Export to the released formats, against the authors' key lists and state dicts."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import vcr_helpers
from support.helpers import TINY, TOKENIZER, write_checkpoint

from vlfast import evaluate, export
from vlfast.data.sources import VISUAL_GENOME
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.models.released import export_config, export_weights
from vlfast.train import train
from vlfast.vcr import checkpoint as vcr
from vlfast.vcr.model import Config
from vlfast.visdial import Ranker


def exported(checkpoint, out):
    export.run(export.Export(checkpoint=checkpoint, out=out))
    return out


@pytest.mark.parametrize(("kind", "count"), [("visdial", 535), ("language_only", 209)])
def test_the_full_size_has_every_released_key(golden, kind, count):
    config = EncoderConfig(two_stream=kind == "visdial", answers=7)
    with torch.device("meta"):
        state = export_weights(Model(config).state_dict(), config)
    expected = json.loads((golden / "state_dict_keys.json").read_text())[kind]
    assert {key: list(tensor.shape) for key, tensor in state.items()} == expected
    assert len(state) == count


def test_the_full_size_has_the_released_config(golden):
    released = json.loads((golden / "full_config.json").read_text())
    released |= {
        "layer_norm_eps": 1e-12,
        "fusion_method": "mul",
    }  # fixed in the code, and a default
    ours = json.loads(json.dumps(export_config(EncoderConfig())))
    assert ours == {key: released[key] for key in ours}


@pytest.mark.parametrize("kind", ["vilbert", "lang"])
def test_a_released_model_comes_back_but_for_its_dead_parameters(golden, tmp_path, kind):
    file = golden / f"{kind}_weights.safetensors"
    loaded = load_checkpoint(file, golden / f"{kind}_config.json")
    replace(loaded, load_tokenizer=lambda: TOKENIZER).save(loaded.weights, tmp_path / "in")
    out = exported(tmp_path / "in", tmp_path / "out")
    expected = {
        key: 0 * tensor if "q_dense" in key or "sep_embeddings" in key else tensor
        for key, tensor in load_file(file).items()
    }
    torch.testing.assert_close(torch.load(out / "model.pt"), expected, rtol=0, atol=0)
    assert not zipfile.is_zipfile(out / "model.pt")


@pytest.mark.parametrize(
    "config", [TINY, replace(TINY, two_stream=False), replace(TINY, fusion_method="sum")]
)
def test_a_round_trip_changes_no_score(tmp_path, config):
    ours = write_checkpoint(tmp_path / "in", config, VISUAL_GENOME)
    out = exported(ours, tmp_path / "out")
    torch.manual_seed(0)
    tokens = [2, 9, 3, 11, 3], [1, 1, 1, 0, 7], [[8, 3], [12, 13, 3]]
    image = torch.randn(4, 8), torch.rand(4, 5).sort().values
    before, after = (
        Ranker.from_checkpoint(*files, device="cpu").score_tokens(*tokens, *image)
        for files in ([ours], [out / "model.pt", out / "model_config.json"])
    )
    assert torch.equal(before, after)


def test_it_says_what_the_format_cannot_record(tmp_path, capsys):
    exported(write_checkpoint(tmp_path / "a", source=VISUAL_GENOME), tmp_path / "usual")
    usual = capsys.readouterr().err
    inputs = {"history_rounds": 2, "max_length": 99, "max_regions": 5}
    exported(write_checkpoint(tmp_path / "b", source="mine", **inputs), tmp_path / "unusual")
    unusual = capsys.readouterr().err
    for note in "mine features", "-visdial_tot_rounds 3", "-max_seq_len 99", "5 regions":
        assert note in unusual
    assert len(unusual.splitlines()) == len(usual.splitlines()) + 4


def test_refusals_write_nothing(tiny, tmp_path):
    shared, out = write_checkpoint(tmp_path / "shared", attention="shared"), tmp_path / "out"
    with pytest.raises(InputError, match="--attention joint --init"):
        exported(shared, out)
    with pytest.raises(InputError, match="not a checkpoint folder"):
        exported(tmp_path, out)
    assert not out.exists()
    for taken in exported(tiny, out), shared:
        with pytest.raises(InputError, match="already holds a model"):
            exported(tiny, taken)


@pytest.mark.parametrize("kind", ["tabvcr", "r2c"])
def test_best_th_has_the_released_keys(golden, tmp_path, kind):
    state = load_file(golden.parent / "vcr" / f"{kind}_tiny.safetensors")
    state = {
        key.removeprefix("weights/"): t for key, t in state.items() if key.startswith("weights/")
    }
    torch.save(state, tmp_path / "theirs.th")
    loaded = vcr.load_checkpoint(tmp_path / "theirs.th")
    replace(loaded, task="answer").save(loaded.weights, tmp_path / "in")
    ours = torch.load(exported(tmp_path / "in", tmp_path / "out") / "best.th")
    assert {key: t.shape for key, t in ours.items()} == {key: t.shape for key, t in state.items()}
    assert all(torch.equal(ours[key], state[key]) for key in state if "image_BN" not in key)


def save_answer_model(config, features, folder):
    own = {"task": "answer", "new_tags": False, "embedding_source": "mine"}
    saved = vcr.Checkpoint("", config, {}, method="vcr", feature_source=features, **own)
    saved.save(vcr.new_model(config).state_dict(), folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"downsample": False}, "no downsample net"), ({"class_predictor": True}, "holds no ResNet")],
)
def test_vcr_models_that_would_not_load_are_refused(tmp_path, change, message):
    config = replace(vcr_helpers.SMALL, **change)
    save_answer_model(config, "resnet50-0", tmp_path)
    with pytest.raises(InputError, match=message):
        exported(tmp_path, tmp_path / "out")


def test_a_vcr_model_of_the_papers_size_needs_no_note_on_it(tmp_path, capsys):
    save_answer_model(Config(), VISUAL_GENOME, tmp_path)
    exported(tmp_path, tmp_path / "out")
    assert "sizes" not in capsys.readouterr().err


def test_a_vcr_round_trip_changes_no_score(tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    for split in "train", "val":
        vcr_helpers.World(split).write(data)
    train("tabvcr_rationale", vcr_helpers.recipe("tabvcr_rationale", data, epochs=1, out=run))
    released = exported(run, tmp_path / "out") / "best.th"
    notes = capsys.readouterr().err
    assert "the rationale model, with new tags" in notes
    assert f"hidden is {vcr_helpers.SMALL.hidden}, not 256" in notes
    for path, out in (run, "before"), (released, "after"):
        settings = {"data": data, "out": tmp_path / out, "subtask": "rationale", "device": "cpu"}
        evaluate.run(evaluate.Evaluation(checkpoint=(path,), **settings))
    before, after = (np.load(tmp_path / out / "scores.npz") for out in ("before", "after"))
    assert np.array_equal(before["rationale"], after["rationale"])
