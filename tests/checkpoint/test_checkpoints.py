"""Loading released files and BERT models, our own folders, and provenance."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import TINY, TOKENIZER, recipe, write_checkpoint, write_split

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import (
    Checkpoint,
    load_checkpoint,
    load_text_encoder,
    read_config,
)
from vlfast.models.config import EncoderConfig
from vlfast.models.examples import Example, Piece
from vlfast.models.model import Model
from vlfast.models.packing import pack
from vlfast.models.released import import_weights, is_two_stream, plain_keys
from vlfast.ops.dispatch import extension
from vlfast.visdial import Ranker
from vlfast.visdial.task import VisDialTask

PREFIX = "bert_pretrained."


@pytest.fixture
def state(golden):
    return load_file(golden / "vilbert_weights.safetensors")


@pytest.fixture
def load(golden, tmp_path):
    def save_and_load(content):
        torch.save(content, tmp_path / "basemodel")
        return load_checkpoint(tmp_path / "basemodel", golden / "vilbert_config.json")

    return save_and_load


@pytest.mark.parametrize("layout", ["visdial", "language_only", "vilbert_cc", "vilbert_vqa"])
def test_every_full_size_layout_fills_the_model(golden, layout, capsys):
    shapes = json.loads((golden / "state_dict_keys.json").read_text())[layout]
    state = plain_keys({key: torch.zeros(()).expand(shape) for key, shape in shapes.items()})
    assert read_config(golden / "full_config.json") == EncoderConfig()
    config = EncoderConfig(two_stream=is_two_stream(state))
    assert config.two_stream == (layout != "language_only")
    weights = import_weights(state, config, layout)
    expected = {name: parameter.shape for name, parameter in Model(config).named_parameters()}
    assert {name: weight.shape for name, weight in weights.items()} == expected
    assert not capsys.readouterr().err


def old_norm_names(key):
    return key.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
        "LayerNorm.bias", "LayerNorm.beta"
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {
            "model_state_dict": state,
            "optimizer_state_dict": {"state": {}},
            "iter_id": 3,
        },
        lambda state: {f"module.{key}": value for key, value in state.items()},
        lambda state: {key.removeprefix(PREFIX): value for key, value in state.items()},
        lambda state: {old_norm_names(key): value for key, value in state.items()},
        lambda state: state | {PREFIX + "inconsistency_head.weight": torch.ones(2)},
    ],
)
def test_wrappers_and_prefixes_change_nothing(state, load, wrap):
    torch.testing.assert_close(load(wrap(state)).weights, load(state).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "key",
    [
        "bert.encoder.layer.1.attention.self.key.weight",
        "bert.encoder.c_layer.0.biOutput.LayerNorm2.bias",
        "bert.embeddings.token_type_embeddings.weight",
        "bert.t_pooler.dense.bias",
        "cls.bi_seq_relationship.weight",
        "cls.predictions.bias",
    ],
)
def test_a_missing_or_misshapen_key_is_listed(state, load, key):
    with pytest.raises(InputError, match=rf"{key} is \[3\], not"):
        load(state | {PREFIX + key: torch.ones(3)})
    del state[PREFIX + key]
    with pytest.raises(InputError, match=f"{key} is missing"):
        load(state)


def test_a_layer_beyond_the_config_is_an_error(state, load):
    with pytest.raises(InputError, match=r"layer\.4\.output\.dense\.bias has no place"):
        load(state | {PREFIX + "bert.encoder.layer.4.output.dense.bias": torch.ones(32)})


def test_a_model_without_its_match_head_cannot_score(state, load):
    checkpoint = load({key: value for key, value in state.items() if "relationship" not in key})
    with pytest.raises(InputError, match=r"cls\.bi_seq_relationship\.weight"):
        checkpoint.scoring_model()


def test_a_pickle_runs_no_code(load, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="more than tensors"):
        load({"model_state_dict": Payload()})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("size", [0, 10, 100_000])
@pytest.mark.parametrize("name", ["basemodel", "weights.safetensors"])
def test_a_cut_file_is_named(state, tmp_path, name, size):
    path = tmp_path / name
    (torch.save if name == "basemodel" else save_file)(state, path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        load_checkpoint(path)


@pytest.mark.parametrize("kind", ["BertModel", "BertForPreTraining", "BertForMaskedLM"])
def test_a_transformers_model_keeps_its_outputs(tmp_path, kind):
    import transformers

    sizes = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}
    config = transformers.BertConfig(
        vocab_size=50, intermediate_size=20, type_vocab_size=3, layer_norm_eps=1e-3, **sizes
    )
    torch.manual_seed(0)
    theirs = getattr(transformers, kind)(config).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="20KB" if kind == "BertModel" else "1GB")
    checkpoint = load_text_encoder(str(tmp_path))
    ours = Model(checkpoint.config)
    fresh = {name.partition(".")[0] for name in ours.load(checkpoint.weights)}
    lacks = {
        "BertModel": {"word_head", "match_head"},
        "BertForMaskedLM": {"text_pooler", "match_head"},
    }
    assert fresh == lacks.get(kind, set())

    one = Example(extension.Round([2, 9, 3], [0, 0, 0], [[7, 3]]), None)
    rows, _ = ours.encoder(pack([Piece(one, 0, 1)], shared=False).inputs, 0.0)
    expected = theirs.base_model(
        torch.tensor([[2, 9, 3, 7, 3]]), token_type_ids=torch.tensor([[0, 0, 0, 1, 1]])
    )
    torch.testing.assert_close(rows, expected.last_hidden_state[:, 0])


def test_a_folder_keeps_its_settings_and_refuses_damage(tmp_path):
    folder = write_checkpoint(tmp_path, attention="shared", history_rounds=2)
    inputs = Ranker.from_checkpoint(folder / "model.safetensors", device="cpu").inputs
    assert (inputs.attention, inputs.history_rounds) == ("shared", 2)

    weights = {name: value.clone() for name, value in load_checkpoint(folder).weights.items()}
    del weights["word_head.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"word_head\.bias"):
        load_checkpoint(folder)
    (folder / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format 99"):
        load_checkpoint(folder)


def test_other_features_are_refused_unless_adapted(tmp_path, tiny, capsys):
    settings = recipe("visdial_base", write_split(tmp_path, "train", source="other"), tiny)
    with pytest.raises(InputError, match=r"other features.*test features.*--adapt"):
        VisDialTask(settings)
    model = VisDialTask(replace(settings, adapt=True)).model
    before = load_checkpoint(tiny).weights
    reset = {n.rpartition(".")[0] for n, p in model.named_parameters() if not p.equal(before[n])}
    assert reset == {"encoder.region_embedding.features", "region_head.decoder"}
    assert "New: encoder.region_embedding.features, region_head.decoder" in capsys.readouterr().err


def test_another_vocabulary_is_refused_unless_adapted(tmp_path, tiny):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "other"]
    other = Tokenizer.from_vocabulary({word: index for index, word in enumerate(words)})
    start = load_checkpoint(tiny)
    changed = Checkpoint("", TINY, start.weights, lambda: other, feature_source="test")
    changed.save(start.weights, tmp_path / "init")
    data = write_split(tmp_path / "data", "train", tokenizer=Tokenizer.load(tiny))
    settings = recipe("visdial_base", data, tmp_path / "init")
    with pytest.raises(InputError, match="another vocabulary"):
        VisDialTask(settings)
    task = VisDialTask(replace(settings, adapt=True))
    assert task.reader.tokenizer.vocabulary_hash == TOKENIZER.vocabulary_hash
    words = task.model.encoder.text_embedding.words
    assert not words.equal(start.weights["encoder.text_embedding.words"])


def test_a_two_stream_recipe_needs_features(tmp_path, tiny):
    data = write_split(tmp_path, "train", features=False)
    with pytest.raises(InputError, match=r"no region features.*visdial_text"):
        VisDialTask(recipe("visdial_base", data, tiny))


def test_a_second_stream_is_added_to_a_language_only_model(tmp_path, shards, golden):
    init = write_checkpoint(tmp_path, replace(TINY, two_stream=False, num_hidden_layers=4))
    settings = recipe("visdial_base", shards, init, model_config=golden / "vilbert_config.json")
    model = VisDialTask(settings).model
    config = model.config
    assert (config.hidden_size, config.v_hidden_size, config.v_feature_size) == (16, 48, 8)
    carried = {n: w for n, w in load_checkpoint(init).weights.items() if n.startswith("encoder")}
    assert all(np.array_equal(model.state_dict()[name], carried[name]) for name in carried)
