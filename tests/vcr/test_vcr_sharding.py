"""From files in the released layout to a split, against the released loader's items."""

import codecs
import gzip
import os
import random
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.helpers import TINY, TOKENIZER, write_checkpoint
from support.vcr_released import GOLDEN, Released, number, tsv_row, write_lines

from vlfast.data.reader import Split
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.vcr.annotations import TASKS, Question, read_questions
from vlfast.vcr.prepare.detections import Detections, read_vocabulary
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.samples import Embeddings, write_vcr_split
from vlfast.vcr.words import question_items

ATTRIBUTE, DETECTION = 0, 1


def stored(split, task, row):
    """An item's columns, with its part of each member, and its object table's features."""
    item = {name: column[row] for name, column in split.items[task].items()}
    for member, first, lengths in [
        ("tags", "first_word", item["lengths"]),
        ("embeddings", "first_word", item["lengths"]),
        ("pieces", "first_piece", item["piece_lengths"]),
        ("table", "first_row", item["rows"][None]),
    ]:
        if f"{task}_{member}" in split.manifest.members:
            values = split.read(item["sample"], f"{task}_{member}", item[first], lengths.sum())
            item[member] = [part.tolist() for part in np.split(values, lengths.cumsum()[:-1])]
    if split.manifest.feature_width:
        item["objects"] = split.read(item["sample"], "features")[item["table"][0]].tolist()
    return item


def assert_golden(item, entry, task):
    expected, image = entry[task], number(entry["item"]) % 1000
    assert item["tags"] == [expected["query_tags"]] * 4 + expected["response_tags"]
    assert item["attribute_rows"] == len(expected["attribute_rows"])
    assert item["objects"] == [
        *([image, ATTRIBUTE, row] for row in expected["attribute_rows"]),
        *([image, DETECTION, row] for row in expected["new_tag_rows"]),
    ]
    assert item["embeddings"] == [
        [[item["question"], item["assumed"], sequence, word] for word in range(len(tags))]
        for sequence, tags in enumerate(item["tags"])
    ]


@pytest.fixture
def released(tmp_path):
    return Released(tmp_path, GOLDEN[:2])


@pytest.mark.parametrize("tags", ["pickles", "pickles alone", "found"])
def test_items_are_the_released_loaders(tmp_path, tags, request):
    again = [e | {"item": e["item"] | {"annot_id": f"val-{90 + i}"}} for i, e in enumerate(GOLDEN)]
    entries = random.Random(0).sample(GOLDEN + again, 14)  # not grouped by image
    changes = {"detections": None} if tags == "pickles alone" else {}
    if tags == "found":
        request.getfixturevalue("nltk_data")
        changes = {"tag_pickles": None, "object_vocab": tmp_path / "vocabulary.txt"}
    split = Released(tmp_path, entries).shard(**changes)

    assert split.manifest.samples == len({entry["item"]["img_id"] for entry in GOLDEN})
    for task in TASKS:
        for line, entry in enumerate(entries):
            item = stored(split, task, line)
            assert_golden(item, entry, task)
            assert (item["question"], item["label"]) == (line, entry["item"][f"{task}_label"])
            records = {q["question"]: q for q in split.read_json(item["sample"])["questions"]}
            assert records[line]["annot_id"] == entry["item"]["annot_id"]
            assert records[line]["tokens"] == entry["item"]["question"]
        tagged = [[bool(found) for found in e["new_tags"][f"{task}s"]] for e in entries]
        correct = [t[e["item"][f"{task}_label"]] for t, e in zip(tagged, entries, strict=True)]
        shares = split.manifest.details["new_tag_shares"]
        assert shares[f"{task}s"] == np.mean(tagged)
        assert shares[f"correct_{task}s"] == np.mean(correct)
    assert split.manifest.feature_source == VISUAL_GENOME
    assert split.manifest.details["embedding_source"] == RELEASED_EMBEDDINGS


def test_a_test_split_has_rationales_under_each_answer(tmp_path):
    split = Released(tmp_path, labelled=False).shard()
    rationales = split.items["rationale"]
    assert rationales["assumed"].tolist() == [0, 1, 2, 3] * len(GOLDEN)
    assert rationales["question"].tolist() == np.repeat(range(len(GOLDEN)), 4).tolist()
    assert {*rationales["label"], *split.items["answer"]["label"]} == {-1}
    for line, entry in enumerate(GOLDEN):
        assert_golden(stored(split, "answer", line), entry, "answer")
        row = 4 * line + entry["item"]["answer_label"]
        assert_golden(stored(split, "rationale", row), entry, "rationale")


def test_words_are_the_released():
    for entry in GOLDEN:
        for item in question_items(0, Question(**entry["item"])):
            expected = entry[item.task]
            assert item.words == [expected["query_words"], *expected["response_words"]]


def test_word_pieces_are_the_released(tmp_path, real_data):
    seen = []

    def embed(items, pairs):
        seen.extend(zip([item for item in items for _ in range(4)], pairs, strict=True))
        return [[np.ones((len(counts), 1)) for _, counts in pair] for pair in pairs]

    questions = [Question(**entry["item"]) for entry in GOLDEN]
    tokenizer = Tokenizer.load("google-bert/bert-base-uncased")
    write_vcr_split(tmp_path, "val", questions, tokenizer, embeddings=Embeddings("test", embed))
    assert len(seen) == 8 * len(GOLDEN)
    for place, (item, pair) in enumerate(seen):
        expected, choice = GOLDEN[item.question][item.task], place % 4
        pieces = stored(Split(tmp_path, "val"), item.task, item.question)["pieces"]
        query, response = pieces[choice], pieces[4 + choice]
        assert [ids.tolist() for ids, _ in pair] == [query, response]
        assert [101, *query, 102, *response, 102] == expected["input_ids"][choice]
        first, second = (np.repeat(range(len(counts)), counts) for _, counts in pair)
        assert [-1, *first, -1, *second, -1] == expected["word_index"][choice]


def test_names_restart_in_each_response_unless_distinct():
    responses = [[[1, 0, 1]], [[2]], [[*range(16)]], [[16]]]
    question = Question("a", 0, ["person"] * 16 + ["dining table"], [[0]], responses, responses)
    words = next(question_items(0, question)).words
    assert words[:3] == [["Casey"], ["Casey"] * 3, ["Casey"]]
    assert words[3][-1] == "Quinn" and words[4] == ["dining table"]
    words = next(question_items(0, question, distinct_names=True)).words
    assert words[1:3] == [["Riley", "Casey", "Riley"], ["Riley"]] and words[3][-1] == "Casey"


def test_odd_questions_with_a_bert(tmp_path):
    """No tag, no objects, an empty token, duplicate answers, a repeated object, spaced classes."""
    from vlfast.vcr.bert.embedding import Embedder

    def entry(image, objects, question, response):
        choices = {f"{task}_choices": [response] * 4 for task in TASKS}
        item = GOLDEN[0]["item"] | choices | {"objects": objects, "question": question}
        tags = {"question": {}, "answers": [{}] * 4, "rationales": [{}] * 4}
        ids = {"annot_id": f"val-{7 * image}", "img_id": f"val-{image}"}
        return {"item": item | ids, "labels": [], "new_tags": tags}

    entries = [
        entry(1, ["cup", "person", " Person"], ["why", "", "?"], [""]),
        entry(2, [], ["why"], ["[SEP]"] * 70),
        entry(3, ["person", "dining table"], [[1, 1, 0]], ["no"]),
    ]
    bert = write_checkpoint(tmp_path / "bert", replace(TINY, two_stream=False))
    others = dict.fromkeys(["answer_embeddings", "rationale_embeddings", "text_encoder"])
    split = Released(tmp_path, entries).shard(bert=bert, device="cpu", **others)

    items = [stored(split, "answer", line) for line in range(3)]
    assert [item["table"] for item in items] == [[[0, 2, 3]], [[0]], [[0, 1, 2]]]
    assert [item["tags"][0] for item in items] == [[0, 0, 0], [0], [2, 2, 1]]
    assert items[0]["piece_lengths"].tolist() == [2] * 4 + [0] * 4
    embedder = Embedder(str(bert), "cpu")
    assert split.manifest.details["embedding_source"] == embedder.source
    pair = [(np.int32(items[2]["pieces"][i]), np.int32(n)) for i, n in [(0, [2, 2, 1]), (4, [1])]]
    for sequence, expected in zip([0, 4], embedder.embed([pair])[0], strict=True):
        np.testing.assert_allclose(items[2]["embeddings"][sequence], expected, atol=2e-3)


def test_text_only_and_overwrite(released):
    kept = "annotations", "split", "out", "text-encoder"
    released.flags = {name: released.flags[name] for name in kept}
    manifest = released.shard().manifest
    assert not any("features" in name or "embeddings" in name for name in manifest.members)
    assert manifest.feature_source is manifest.details["embedding_source"] is None
    assert manifest.details["new_tags"] is False
    with pytest.raises(SystemExit, match="--overwrite"):
        released.shard()
    assert released.shard("--overwrite").manifest == manifest


def test_raw_detections_are_averaged_on_request(released):
    split = released.shard("--average-detections", feature_source="mine")
    labels, expected = GOLDEN[0]["labels"], GOLDEN[0]["answer"]
    means = [
        np.float16(np.mean([i for i, label in enumerate(labels) if label == labels[row]]))
        for row in expected["new_tag_rows"]
    ]
    rows = stored(split, "answer", 0)["objects"][len(expected["attribute_rows"]) :]
    assert [row[2] for row in rows] == means != expected["new_tag_rows"]
    assert split.manifest.feature_source == "mine"


class Intruder:
    def __reduce__(self):
        return os.getcwd, ()


IMAGE, ASKED = number(GOLDEN[1]["item"]), GOLDEN[1]["item"]["annot_id"]
FEATURES = f"{IMAGE}/features"
NO_TAGS = {"val-0": {}}


def _rewrite(flag, change):
    return lambda r: r.flags[flag].write_bytes(change(r.flags[flag].read_bytes()))


def _another_image(released):
    with released.open("new-tag-features") as file:
        file["99999/features"] = np.ones((1, 3))


BAD = {
    f"line 2, question {ASKED}: The tag .99.": lambda r: r.edit(1, question=[[99]]),
    f"{ASKED}: One of its sentences is empty": lambda r: r.edit(1, question=[]),
    "line 2: .*answer_choices": lambda r: r.edit(1, answer_choices=[["a"]] * 3),
    "line 2: .*answer_label": lambda r: r.edit(1, answer_label=4),
    f"{ASKED}: Either every question": lambda r: r.edit(1, rationale_label=None),
    "Line 1 has the same annot_id": lambda r: r.edit(1, annot_id="val-0"),
    "train-740 has the same number as val-740": lambda r: r.edit(1, img_id="train-740"),
    "objects differ from those of val-0": lambda r: r.edit(1, img_id="val-740"),
    "line 2: .*truncated": _rewrite("annotations", lambda text: text[:-9]),
    "has no questions": _rewrite("annotations", lambda text: b"\n"),
    "has 2 questions, not 1": lambda r: write_lines(r.flags["annotations"], r.items[:1]),
    f"0/ctx_answer0, but question {ASKED} needs|0/answer_answer., but question {ASKED} needs": (
        lambda r: write_lines(r.flags["annotations"], r.items[::-1])
    ),
    f"no 1/ctx_rationale2 for question {ASKED}": lambda r: r.replace(
        "rationale-embeddings", "1/ctx_rationale2", lambda rows: None
    ),
    f"question {ASKED} needs one embedding a word, without NaN": lambda r: r.replace(
        "answer-embeddings", "1/ctx_answer1", lambda rows: rows * np.nan
    ),
    f"no {FEATURES} for image .* of question {ASKED}": lambda r: r.replace(
        "attribute-features", FEATURES, lambda rows: None
    ),
    f"{ASKED} needs .*: the whole image and": lambda r: r.replace(
        "attribute-features", FEATURES, lambda rows: rows[1:]
    ),
    f"{ASKED} needs .*: as in .*detections.tsv": lambda r: r.replace(
        "new-tag-features", FEATURES, lambda rows: rows[1:]
    ),
    f"no .rows, 3. numbers as {FEATURES}": lambda r: r.replace(
        "new-tag-features", FEATURES, lambda rows: rows[:, :2]
    ),
    f"{ASKED}, must be .* beyond float16": lambda r: r.replace(
        "attribute-features", FEATURES, lambda rows: rows - 1e5
    ),
    "new_tags.h5 has 3 images, but": _another_image,
    "attributes.h5 is not a complete H5": _rewrite("attribute-features", lambda data: data[:900]),
    f"no row for image .* {ASKED}": _rewrite("detections", lambda text: text.splitlines()[0]),
    "line 1, .* not an image id": _rewrite("detections", lambda text: b"id\tn\tobjects\n" + text),
    "counts 30 detections but lists 31": _rewrite("detections", lambda t: t.replace(b"31", b"30")),
    "line 3: image 740 comes twice": _rewrite("detections", lambda t: t + b"740\t0\t\n"),
    "refers to .*getcwd": lambda r: r.pickle("question", Intruder()),
    f"has no question {ASKED}": lambda r: r.pickle("question", NO_TAGS),
    f"{ASKED}: token 99": lambda r: r.pickle("question", NO_TAGS | {ASKED: {99: [0]}}),
    "has no detection 99": lambda r: r.pickle("question", NO_TAGS | {ASKED: {0: [99]}}),
    "not of one class": lambda r: r.pickle("question", NO_TAGS | {ASKED: {0: [0, 1, 2]}}),
}


@pytest.mark.parametrize("message", BAD)
def test_files_that_do_not_fit_are_refused(released, message):
    BAD[message](released)
    with pytest.raises(SystemExit, match=message):
        released.shard()
    assert not Split.exists(released.flags["out"], "val")


def test_h5_files_name_the_extra(released, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(SystemExit, match=r"\.\[formats\]"):
        released.shard()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("object_vocab", "--object-vocab needs --detections"),
        ("answer_embeddings", "needs --rationale-embeddings"),
        ("attribute_features new_tag_features", "--object-vocab to find them, or --tag-pickles"),
        ("bert answer_embeddings rationale_embeddings", "not both"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        VcrInputs(Path("val.jsonl"), "val", Path("out"), **dict.fromkeys(flags.split(), "given"))


def test_files_as_users_save_them(released, tmp_path):
    clean = released.flags["annotations"]
    saved = codecs.BOM_UTF8 + clean.read_bytes().replace(b"\n", b" \r\n\r\n")
    (tmp_path / "saved.jsonl.gz").write_bytes(gzip.compress(saved))
    questions = read_questions(clean)
    assert read_questions(tmp_path / "saved.jsonl.gz") == questions

    rows = codecs.BOM_UTF8 + f"{tsv_row(IMAGE, [2, 0])}\r\n{tsv_row(740, []) * 2}".encode()
    (tmp_path / "new_tag_features_light_weight_test_.tsv").write_bytes(rows)
    detections = Detections(tmp_path / "new_tag_features_light_weight_test.tsv", questions)
    vocabulary = tmp_path / "vocabulary.txt"
    vocabulary.write_bytes(codecs.BOM_UTF8 + b'Cup \r\nhat\r\n"stop sign,stopsign"\r\n\r\n')
    assert detections.labels(vocabulary, False) == {740: [], IMAGE: ["stop sign", "cup"]}
    with pytest.raises(InputError, match="has 3 lines, but the released"):
        detections.labels(vocabulary, True)
    for content, message in [(b"a\nb", "has class 2"), (b"a\n\nb", "line 2 is blank")]:
        vocabulary.write_bytes(content)
        with pytest.raises(InputError, match=message):
            detections.labels(vocabulary, False)


def test_real_detections_give_the_released_labels(real_data):
    folder = real_data.parent / "golden" / "vcr"
    if not (folder / "objects_vocab.tsv").exists():
        pytest.skip("no released detections beside the real data")
    questions = [Question(**entry["item"]) for entry in GOLDEN]
    detections = Detections(folder / "detections_val_sample.tsv", questions)
    labels = detections.labels(folder / "objects_vocab.tsv", True)
    assert [labels[question.image] for question in questions] == [e["labels"] for e in GOLDEN]
    assert sum(" " in label for label in read_vocabulary(folder / "objects_vocab.tsv")) == 280


def test_real_questions_stream(real_data, tmp_path):
    def embed(items, pairs):
        return [[np.ones((len(n), 768), np.float16) for _, n in pair] for pair in pairs]

    questions = read_questions(real_data / "vcr" / "gd_vcr.jsonl")
    write_vcr_split(tmp_path, "first", questions[:1], TOKENIZER)  # imports what it needs
    tracemalloc.start()
    manifest = write_vcr_split(
        tmp_path, "val", questions, TOKENIZER, embeddings=Embeddings("test", embed)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert manifest.items == {"answer": 700, "rationale": 700}
    assert peak < sum(shard.size for shard in manifest.shards) / 2


def test_a_range_beyond_the_member_is_refused(released):
    split = released.shard()
    rows = split.read(0, "features")
    assert split.read(0, "features", 2).tolist() == rows[2:].tolist()
    assert split.read(0, "features", len(rows)).shape == (0, 3)
    for start, count in (-1, 1), (1, len(rows)), (len(rows) + 1, None):
        with pytest.raises(IndexError):
            split.read(0, "features", start, count)
