"""Annotation and settings files as editors and other programs save them."""

import json
import re

import pytest
from support.data_files import VOCABULARY, small_dialogs, small_tokenizer, vcr_line, write_json

from vlfast.arguments import parse_recipe
from vlfast.data.files.documents import read_entries
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.models.checkpoint import read_config
from vlfast.vcr.annotations import read_questions
from vlfast.vcr.prepare.detections import read_vocabulary

LINES = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "spaces": lambda text: text.replace("\n", " \t\n"),
    "blank-end": lambda text: text + "\n \n",
    "unended": str.rstrip,
}
CR = {
    "cr": lambda text: text.replace("\n", "\r"),
    "cr-cr-lf": lambda text: text.replace("\n", "\r\r\n"),
}
BLANK = {"blank": lambda text: "\n" + text.replace("\n", "\n\n")}
NUMBER = r"(?<=[ \[])\d+(?=[,\]}\n])"
NUMBERS = {
    "strings": lambda text: re.sub(NUMBER, r'"\g<0>"', text),
    "floats": lambda text: re.sub(NUMBER, r"\g<0>.0", text),
}


def each(forms):
    return pytest.mark.parametrize("resave", forms.values(), ids=forms)


@pytest.fixture
def save(tmp_path):
    (folder := tmp_path / "données 数据").mkdir()

    def save(name, text):
        (folder / name).write_bytes(text.encode())
        return folder / name

    return save


@each(LINES | CR | BLANK | NUMBERS)
def test_ranks_and_dense_annotations(save, tmp_path, resave):
    dialogs = write_json(tmp_path / "dialogs.json", small_dialogs())
    images = 13, 11, 12
    ranks = [
        {"ranks": [4, 3, 2, 1], "round_id": r, "image_id": i} for r in (3, 1, 2) for i in images
    ]
    dense = [{"gt_relevance": [0, 0, 0, 1], "round_id": 2, "image_id": i} for i in images]
    ranks, dense = (resave(json.dumps(content, indent=1) + "\n") for content in (ranks, dense))
    ranks, dense = save("ranks.json", ranks), save("dense.json", dense)
    metrics = run(Evaluation(ranks=ranks, dialogs=dialogs, dense=dense, out=ranks.parent / "out"))
    assert (metrics["mean_rank"], metrics["ndcg"]) == (2, 1)


@each(LINES | CR | BLANK | NUMBERS)
def test_vcr_questions(save, resave):
    text = vcr_line("val-0", "val-7") + vcr_line("val-1", "val-7")
    questions = read_questions(save("val.jsonl", resave(text)))
    assert questions == read_questions(save("clean.jsonl", text))
    assert [(q.question, q.answer_label) for q in questions] == [(["谁", [0]], 2)] * 2


def test_vcr_ids_may_be_numbers_or_text(save):
    questions = read_questions(save("val.jsonl", vcr_line(0, 7) + vcr_line("1", "007")))
    assert [(q.annot_id, q.image) for q in questions] == [("0", 7), ("1", 7)]
    with pytest.raises(InputError, match=r"line 2.*same annot_id"):
        read_questions(save("val.jsonl", vcr_line(0, 7) + vcr_line("0", 7)))
    with pytest.raises(InputError, match=r"line 2.*same number as train-7"):
        read_questions(save("val.jsonl", vcr_line(0, "train-7") + vcr_line(1, "val-7")))


@each(LINES | CR)
def test_vocabularies(save, resave):
    pieces = save("vocab.txt", resave("\n".join(VOCABULARY) + "\n"))
    assert Tokenizer.load(pieces.parent).vocabulary_hash == small_tokenizer().vocabulary_hash
    objects = save("objects.txt", resave("café,bar\nstop sign\n"))
    assert read_vocabulary(objects) == ["café", "stop sign"]


def test_a_blank_line_within_a_vocabulary_is_ambiguous(save):
    with pytest.raises(InputError, match=r"vocab\.txt, line 2 is blank"):
        read_entries(save("vocab.txt", "a\n\nb\n"))


def test_a_tokenizer_file_with_a_byte_order_mark(tmp_path):
    small_tokenizer().save(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Tokenizer.load(tmp_path).vocabulary_hash == small_tokenizer().vocabulary_hash


@each(LINES | BLANK | NUMBERS)
def test_settings(save, resave):
    text = 'batch-size = 12\nout = "runs/été"\nrecipe = "visdial_fast"\n'
    name, recipe = parse_recipe(["--config", str(save("run.toml", resave(text)))])
    assert (name, recipe.batch_size, recipe.out.name) == ("visdial_fast", 12, "été")


def test_settings_may_name_the_home_folder(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = save("run.toml", 'recipe = "visdial_fast"\nout = "~/run"\ndata = "~/data"')
    _, recipe = parse_recipe(["--config", str(path)])
    assert (recipe.out, recipe.data) == (tmp_path / "run", tmp_path / "data")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch-size = 1\nbatch_size = 2", "batch_size twice"),
        (r'out = "runs\new"', "backslash in out"),
    ],
)
def test_ambiguous_settings(save, text, message):
    with pytest.raises(InputError, match=rf"run\.toml.*{message}"):
        parse_recipe(["--recipe=visdial_fast", "--config", str(save("run.toml", text))])


@each(LINES | CR | BLANK | NUMBERS)
def test_a_vilbert_config(save, golden, resave):
    clean = golden / "vilbert_config.json"
    text = json.dumps(dict(reversed(json.loads(clean.read_text()).items())), indent=1) + "\n"
    assert read_config(save("config.json", resave(text))) == read_config(clean)
