"""RoBERTa, XLM-RoBERTa and DistilBERT, against `transformers` and through every command."""

import json
import sys

import numpy as np
import pytest
import torch
from support.helpers import WORDS, recipe, write_split
from support.image_shards import first_round
from support.text_encoders import write_text_encoder

from vlfast import shard
from vlfast.arguments import parse_recipe
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.device import CPU_ACTIVATION_BYTES
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint, load_text_encoder
from vlfast.models.config import EncoderConfig
from vlfast.models.examples import Example, Piece
from vlfast.models.families import FAMILIES, sharding_tokenizer
from vlfast.models.model import Model
from vlfast.models.packing import pack
from vlfast.models.splitting import row_budget
from vlfast.ops.dispatch import extension
from vlfast.train import train
from vlfast.vcr.bert.embedding import Embedder
from vlfast.visdial import Ranker
from vlfast.visdial.export import export

NEW = [family for family in FAMILIES if family != "bert"]


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    words = [*WORDS, "W1", "é", "猫", "w1,", "", " ", "\n"]
    return [" ".join(rng.choice(words, rng.integers(8))) for _ in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_those_of_transformers_also_once_saved(family, tmp_path):
    _, stock = write_text_encoder(tmp_path, family)
    texts, first = sentences(200), sharding_tokenizer(str(tmp_path))
    first.save(tmp_path / "saved")
    for tokenizer in first, Tokenizer.load(tmp_path / "saved"):
        ids, offsets = tokenizer.encode(texts)
        got = [part.tolist() for part in np.split(ids, offsets[1:-1])]
        assert got == stock(texts, add_special_tokens=False).input_ids
        specials = tokenizer.cls, tokenizer.sep, tokenizer.mask
        assert specials == (stock.cls_token_id, stock.sep_token_id, stock.mask_token_id)
        assert tokenizer.differences(first.rules) == []


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_a_special_token_in_a_text_stays_text(family, tmp_path):
    _, stock = write_text_encoder(tmp_path, family)
    texts = ["w1 </s> w2", "", "<s>w3<mask><pad>", "w4"]
    ids, offsets = Tokenizer.load(tmp_path).encode(texts)
    assert not set(ids.tolist()) & set(stock.all_special_ids)
    assert [stock.decode(part) for part in np.split(ids, offsets[1:-1])] == texts
    words = Tokenizer.load(tmp_path).words(texts[0])
    assert [stock.decode(ids[places]).strip() for _, places in words] == [word for word, _ in words]


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForMaskedLM"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_hidden_states_and_words_are_those_of_transformers(family, kind, tmp_path, capsys):
    stock, _ = write_text_encoder(tmp_path, family, kind)
    capsys.readouterr()
    start = load_text_encoder(str(tmp_path))
    assert "ignoring" not in "".join(capsys.readouterr())
    model, positions = Model(start.config).eval(), start.config.max_position_embeddings
    fresh = {name.split(".")[0] for name in model.load(start.weights)}
    assert positions == (128 if "roberta" in family else 130)
    assert ("word_head" in fresh) == (kind == "AutoModel") and "encoder" not in fresh

    # Up to the last position, in both segments.
    ids = np.random.default_rng(0).integers(2, start.tokenizer.size, positions).tolist()
    one = extension.Round(ids[:100], [0] * 40 + [1] * 20 + [0] * 40, [ids[100:]])
    text = pack([Piece(Example(one, None), 0, 1)], shared=False).inputs.text
    segments = {"token_type_ids": text.segments[None].long()} if family == "bert" else {}
    expected = stock(torch.tensor([ids]), output_hidden_states=True, **segments)
    stream = model.encoder.text_stream(text, 0.0)
    for layer, hidden in enumerate(expected.hidden_states):
        torch.testing.assert_close(stream.run_below(layer), hidden[0], rtol=0, atol=1e-4)
    if kind != "AutoModel":
        words = model.word_head(stream.rows, model.encoder.text_embedding.words)
        torch.testing.assert_close(words, expected.logits[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", NEW)
def test_from_shards_to_ranks_and_export(family, tmp_path):
    encoder, data, out = tmp_path / "encoder", tmp_path / "data", tmp_path / "run"
    write_text_encoder(encoder, family)
    for split in "train", "val":
        write_split(data, split, features=False, tokenizer=sharding_tokenizer(str(encoder)))
    flags = "--recipe visdial_text --batch-size 2 --steps 3 --lr 1e-2 --device cpu"
    flags = [*flags.split(), *map(str, ("--data", data, "--text-encoder", encoder, "--out", out))]
    train(*parse_recipe([*flags, "--max-steps", "1"]))
    train(*parse_recipe(flags))
    segments = load_checkpoint(out / "last").weights["encoder.text_embedding.segments"]
    assert not torch.equal(segments[0], segments[1])

    settings = {"device": "cpu", "precision": "float32"}
    run(Evaluation(checkpoint=(out,), data=data, split="val", out=tmp_path / "scores", **settings))
    expected = np.load(tmp_path / "scores/scores.npz")["scores"].reshape(6, 3, -1)[0, 0]
    dialog = first_round(Split(data, "val"), 0)
    scores = dict(Ranker.from_checkpoint(out, **settings).rank(*dialog))
    np.testing.assert_allclose([scores[option] for option in dialog[-1]], expected, atol=1e-5)

    if family == "distilbert":
        export(out / "best", tmp_path / "export")
        files = (tmp_path / "export" / name for name in ("model.pt", "model_config.json"))
        exported = Ranker.from_checkpoint(*files, text_encoder=tmp_path / "export", **settings)
        assert dict(exported.rank(*dialog)) == scores
    else:
        with pytest.raises(InputError, match=r"no WordPiece tokenizer.*RoBERTa"):
            export(out / "best", tmp_path / "export")
        assert not (tmp_path / "export").exists()


def test_a_run_that_forgets_the_text_encoder_is_told_which(tmp_path):
    for family in "bert", "roberta":
        write_text_encoder(tmp_path / family, family)
    tokenizer = sharding_tokenizer(str(tmp_path / "roberta"))
    data = write_split(tmp_path, "train", tokenizer=tokenizer, features=False)
    with pytest.raises(InputError, match=r"Or train with --text-encoder \S+roberta\.$"):
        make_task(recipe("visdial_text_fast", data, None, text_encoder=str(tmp_path / "bert")))


def test_ids_beyond_16_bits_reach_the_model(tmp_path):
    write_text_encoder(tmp_path / "encoder", "bert", vocab_size=70_000)
    words = ["[UNK]", *map(str, range(2**16)), "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = Tokenizer.from_vocabulary({word: i for i, word in enumerate(words)})
    tokenizer.save(tmp_path / "encoder")
    data = write_split(tmp_path, "train", tokenizer=tokenizer, features=False)
    settings = recipe("visdial_text_fast", data, None, text_encoder=str(tmp_path / "encoder"))
    (one,) = make_task(settings).passes(0, np.arange(4))
    assert one.batch.chunk.inputs.text.tokens.min() > 2**16


def test_a_large_vocabulary_shortens_the_passes_that_predict_words():
    with torch.device("meta"):
        model = Model(EncoderConfig(vocab_size=250_002, two_stream=False))
    model.encoder.text_embedding.words = torch.nn.Parameter(torch.empty(0))  # says the device
    whole, masked = (row_budget(model, torch.float32, True, share) for share in (0.0, 0.15))
    assert masked < whole and masked * 0.15 * 250_002 * 4 * 4 < CPU_ACTIVATION_BYTES


@pytest.mark.parametrize("family", NEW)
def test_vcr_embeds_with_a_tokenizer_that_splits_words_alone(family, tmp_path):
    stock, tokenizer = write_text_encoder(tmp_path, family, "AutoModel")
    if family == "roberta":
        with pytest.raises(InputError, match="differently after a space, as RoBERTa's does"):
            Embedder(str(tmp_path), "cpu")
        return
    embedder = Embedder(str(tmp_path), "cpu", "float32")
    pair = [embedder.tokenizer.encode(words) for words in (["w1", "w2"], ["w3"])]
    ((query, response),) = embedder.embed([tuple((ids, np.diff(ends)) for ids, ends in pair)])
    ids = [*tokenizer("w1 w2").input_ids, *tokenizer("w3").input_ids[1:]]
    hidden = stock(torch.tensor([ids]), output_hidden_states=True).hidden_states[-2][0].detach()
    np.testing.assert_allclose(np.vstack([query, response]), hidden[[1, 2, 4]], atol=2e-3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mpnet"}, "family mpnet, which vlfast cannot train.*roberta, xlm-roberta"),
        ({"model_type": "unheard-of"}, "family unheard-of"),
        ({"model_type": "distilbert", "activation": "relu"}, "'relu'"),
        ({"model_type": "roberta", "position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_sharding(config, message, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load_text_encoder(str(tmp_path))
    for command in "visdial --dialogs", "cc --captions", "vqa --questions":
        flags = "--split", "train", "--out", tmp_path / "data", "--text-encoder", tmp_path
        monkeypatch.setattr(sys, "argv", ["shard", *command.split(), "absent", *map(str, flags)])
        with pytest.raises(SystemExit, match=message):
            shard.main()
    assert not (tmp_path / "data").exists()
