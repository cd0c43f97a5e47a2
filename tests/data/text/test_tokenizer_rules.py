"""What a tokenizer does besides its vocabulary: loading it, recording it, and matching it."""

import json
import shutil

import pytest
from support.data_files import VOCABULARY, small_dialogs, small_tokenizer, write_json
from support.helpers import SPECIALS, TOKENIZER, WORDS, recipe, write_split

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint
from vlfast.vcr.bert.embedding import embedding_source
from vlfast.visdial.sharding import shard_visdial

PIECES = [*VOCABULARY, "中", "文", "中文", "café"]
TEXTS = ["Is it a CAFÉ café", "中文", "a hotdog cat"]


def folder_of(path, pieces=PIECES, added=None, **settings):
    path.mkdir()
    (path / "vocab.txt").write_text("\n".join(pieces) + "\n", "utf-8")
    write_json(path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"} | settings)
    if added:
        write_json(path / "added_tokens.json", added)
    return path


@pytest.mark.parametrize(
    ("settings", "differs"),
    [
        ({"do_lower_case": True, "strip_accents": True, "model_max_length": 9}, None),
        ({"tokenizer_class": "DistilBertTokenizer"}, None),
        ({"do_lower_case": False}, "lowercase"),
        ({"strip_accents": False}, "strip_accents"),
        ({"tokenize_chinese_chars": False}, "chinese"),
        ({"added": {"hotdog": len(PIECES)}}, "added_tokens"),
    ],
)
def test_it_splits_text_as_transformers_does(tmp_path, settings, differs):
    from transformers import AutoTokenizer

    folder = folder_of(tmp_path / "given", **settings)
    tokenizer, plain = Tokenizer.load(folder), Tokenizer.load(folder_of(tmp_path / "plain"))
    tokenizer.save(tmp_path / "saved")
    saved = Tokenizer.load(tmp_path / "saved")
    rows = AutoTokenizer.from_pretrained(folder)(TEXTS, add_special_tokens=False).input_ids
    expected = [piece for row in rows for piece in row]
    assert tokenizer.encode(TEXTS)[0].tolist() == saved.encode(TEXTS)[0].tolist() == expected
    assert (saved.rules, saved.vocabulary_hash) == (tokenizer.rules, tokenizer.vocabulary_hash)
    assert (plain.encode(TEXTS)[0].tolist() != expected) == bool(differs)
    found = " ".join(tokenizer.differences(plain.rules))
    assert differs in found if differs else not found


def test_a_class_with_other_files_and_special_tokens(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "Ġ", "Ġa"]
    write_json(tmp_path / "vocab.json", {piece: n for n, piece in enumerate(pieces)})
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    write_json(tmp_path / "config.json", {"model_type": "roberta"})
    Tokenizer.load(tmp_path).save(tmp_path / "saved")
    tokenizer = Tokenizer.load(tmp_path / "saved")
    assert (tokenizer.cls, tokenizer.sep, tokenizer.mask) == (0, 2, 4)
    assert tokenizer.encode(["a a"])[0].tolist() == [5, 7]


def test_a_class_that_cannot_be_saved_is_named(tmp_path):
    folder = folder_of(tmp_path / "t", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(InputError, match="BertJapaneseTokenizer, which is written in Python"):
        Tokenizer.load(folder)


@pytest.fixture
def cased(tmp_path):
    tokenizer = Tokenizer.load(folder_of(tmp_path / "cased", SPECIALS + WORDS, do_lower_case=False))
    assert tokenizer.vocabulary_hash == TOKENIZER.vocabulary_hash
    return tokenizer


def test_cased_shards_do_not_suit_an_uncased_model(tmp_path, tiny, cased):
    data, message = write_split(tmp_path, "train", tokenizer=cased), "lowercase is true, not false"
    with pytest.raises(InputError, match=message):
        run(Evaluation(checkpoint=(tiny,), data=data, split="train", out=tmp_path / "out"))
    with pytest.raises(InputError, match=f"{message}.*--adapt"):
        make_task(recipe("visdial_base", data, tiny))
    task = make_task(recipe("visdial_base", data, tiny, adapt=True))
    assert task.reader.tokenizer.rules == cased.rules
    words = "encoder.text_embedding.words"
    assert task.model.get_parameter(words).equal(load_checkpoint(tiny).weights[words])


def test_a_checkpoint_notices_a_replaced_tokenizer(tmp_path, tiny, cased):
    cased.save(folder := shutil.copytree(tiny, tmp_path / "model"))
    with pytest.raises(InputError, match="another tokenizer"):
        load_checkpoint(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["tokenizer_rules"]  # as in format 1
    write_json(folder / "config.json", config)
    assert embedding_source(load_checkpoint(folder)) != embedding_source(load_checkpoint(tiny))


def test_the_share_of_unknown_tokens_is_reported(tmp_path, capsys):
    content = small_dialogs()  # with 15 pieces in its questions and answers, and 9 in captions
    content["data"]["dialogs"][0]["caption"] = "a green zebra"
    shard_visdial(write_json(tmp_path / "d.json", content), tmp_path, "val", small_tokenizer())
    assert f"{2 / 24:.2%} of the tokens are unknown" in capsys.readouterr().err
