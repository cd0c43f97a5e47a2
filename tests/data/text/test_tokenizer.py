import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from support.data_files import VOCABULARY, pieces, small_tokenizer

from vlfast.data.text import tokenizer as module
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError

TEXTS = ["Is it a CAFÉ", "", " two\u00a0dogs ", "a [SEP] cat"]
PIECES = [["is", "it", "a", "cafe"], [], ["two", "dog", "##s"], ["a", "[", "[UNK]", "]", "cat"]]
EXPECTED = [[VOCABULARY[piece] for piece in text] for text in PIECES]


def encode(tokenizer, texts=TEXTS):
    ids, offsets = tokenizer.encode(texts)
    assert ids.dtype == offsets.dtype == np.int32
    return pieces(ids, offsets)


def test_text_stays_text_across_chunks(monkeypatch):
    monkeypatch.setattr(module, "CHUNK", 3)
    tokenizer = small_tokenizer()
    assert encode(tokenizer) == EXPECTED
    assert encode(tokenizer, []) == []
    assert (tokenizer.cls, tokenizer.sep, tokenizer.mask, tokenizer.size) == (2, 3, 4, 19)
    with pytest.raises(InputError, match="Expected text"):
        tokenizer.encode([("a", "cat")])


def test_saved_padding_truncation_and_special_tokens_are_ignored(tmp_path):
    small_tokenizer().save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens(["[SEP]"])
    backend.enable_padding(length=8)
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert encode(Tokenizer.load(tmp_path)) == EXPECTED


def test_transformers_reads_what_is_saved(tmp_path):
    from transformers import AutoTokenizer

    small_tokenizer().save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0]).input_ids == [2, *EXPECTED[0], 3]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_folder_with_only_a_vocabulary(tmp_path, newline):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", newline=newline)
    tokenizer = Tokenizer.load(tmp_path)
    assert encode(tokenizer) == EXPECTED
    assert tokenizer.vocabulary_hash == small_tokenizer().vocabulary_hash


def test_case_follows_the_vocabulary_unless_the_settings_say(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCABULARY, "A"]))
    cased = Tokenizer.load(tmp_path)
    assert encode(cased, ["A"]) == [[len(VOCABULARY)]]
    assert cased.vocabulary_hash != small_tokenizer().vocabulary_hash
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    Tokenizer.load(tmp_path).save(tmp_path / "saved")
    assert encode(Tokenizer.load(tmp_path / "saved"), ["A"]) == [[VOCABULARY["a"]]]


def test_bad_folders_and_vocabularies(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        Tokenizer.load(tmp_path / "absent")
    with pytest.raises(InputError, match=r"neither tokenizer\.json nor vocab\.txt"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        Tokenizer.load(tmp_path)
    with pytest.raises(InputError, match=r"no \[MASK\]"):
        Tokenizer.from_vocabulary({"[CLS]": 0, "[SEP]": 1, "[UNK]": 2})


def test_loading_is_light_and_explains_being_offline(tmp_path):
    small_tokenizer().save(tmp_path)
    script = f"""
import sys
import vlfast.data.order, vlfast.data.reader, vlfast.shard, vlfast.visdial.sharding
from vlfast.data.text.tokenizer import Tokenizer
Tokenizer.load({str(tmp_path)!r})
print(sorted({{"torch", "transformers"}} & set(sys.modules)))
Tokenizer.load("google-bert/bert-base-uncased")
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    run = subprocess.run(
        [sys.executable, "-c", script], env=offline, capture_output=True, text=True
    )
    assert run.stdout == "[]\n"
    assert "InputError: google-bert/bert-base-uncased is not a folder, and could" in run.stderr


def test_minilm_tokenises_as_bert_does(real_data):
    bert = Tokenizer.load("google-bert/bert-base-uncased")
    minilm = Tokenizer.load("sentence-transformers/all-MiniLM-L6-v2")
    assert bert.vocabulary_hash == minilm.vocabulary_hash
    assert (bert.cls, bert.sep, bert.mask, bert.size) == (101, 102, 103, 30522)
    answers = json.loads((real_data / "visdial" / "val.json").read_bytes())["data"]["answers"]
    texts = [*answers[:500], "cat " * 200, "[SEP]"]
    assert encode(minilm, texts) == encode(bert, texts)
    assert encode(minilm, texts[-2:]) == [[4937] * 200, [1031, 19802, 1033]]
