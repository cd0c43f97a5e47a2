"""Conceptual Captions' and VQA's files, from reading them to their shards."""

import gzip
import pickle

import numpy as np
import pytest
from PIL import Image
from support.helpers import TOKENIZER
from support.pretrain_helpers import (
    ANSWERS,
    CLASSES,
    SAID,
    image_id,
    url,
    vqa_records,
    write_cc,
    write_features,
    write_json,
    write_vqa,
)
from support.vision_helpers import write_detector

from vlfast.data import writer
from vlfast.data.reader import Split
from vlfast.data.summary import summarise
from vlfast.data.verify import verify_splits
from vlfast.errors import InputError
from vlfast.pretrain.answers import common_answers, normalise, read_answers
from vlfast.pretrain.captions import read_captions
from vlfast.pretrain.questions import read_annotations, read_questions
from vlfast.pretrain.sharding import shard_cc, shard_vqa
from vlfast.vision.flags import RegionFlags

TWINS = "https://example.invalid/plumless", "https://example.invalid/buckeroo"  # of one CRC-32


def stored(split):
    """Each item's image id and tokens."""
    table = split.items["sentences"]
    return [
        (split.read_json(sample)["image_id"], split.read(sample, "tokens", start, length).tolist())
        for sample, start, length in zip(
            table["sample"], table["start"], table["length"], strict=True
        )
    ]


def pieces(text):
    return TOKENIZER.encode([text])[0].tolist()


@pytest.mark.parametrize(
    ("said", "normal"),
    [
        (" The  Dog.\n", "dog"),
        ("none", "0"),
        ("Ten", "10"),
        ("eleven", "eleven"),
        ("1,000", "1000"),
        ("red,white", "red white"),
        ("red, white,blue", "red whiteblue"),  # one spaced mark deletes all of its kind
        ("t-shirt", "t shirt"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("2.50", "2.50"),
        ("u.s.a.", "usa"),
        ("12:30", "12:30"),
        ("at&t", "at&t"),
        ("dont walk", "don't walk"),
        ("couldnt've", "couldn't've"),
        ("couldntve", "couldntve"),
        ("im", "im"),
        ("a", ""),
    ],
)
def test_answers_take_the_benchmarks_form(said, normal):
    assert normalise(said) == normal


def test_the_list_counts_normalised_answers():
    assert common_answers(["Two", "2", "two.", "cat", "dog", "a dog", "dog"], 3) == ["2", "dog"]


def test_a_list_of_answers_in_each_form(tmp_path):
    classes = {answer: ANSWERS.index(answer) for answer in sorted(ANSWERS)}
    for content in ANSWERS, classes:
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, 0))
        assert read_answers(tmp_path / "a.pkl") == ANSWERS
        assert read_answers(write_json(tmp_path / "a.json", content)) == ANSWERS
    bad = {"classes 0 and 2": ["2", "x", "two"], "once each": {"a": 0, "b": 2}, "no answers": []}
    for message, content in bad.items():
        with pytest.raises(InputError, match=message):
            read_answers(write_json(tmp_path / "a.json", content))


@pytest.mark.parametrize(
    "text",
    [
        'café , 5" tall\t{0}\n" hi "\t{1}\n',
        '\ufeffcaption\turl\r\ncafé , 5" tall\t{0}\r\n\t\r\n" hi "\t{1}',
        '"café , 5"" tall"\t"{0}"\n""" hi """\t{1}\t\n',
        '{0}\tcafé , 5" tall\n{1}\t" hi "\n',
    ],
    ids=["plain", "windows", "spreadsheet", "url first"],
)
def test_captions_as_people_save_them(tmp_path, text):
    (tmp_path / "c.tsv.gz").write_bytes(gzip.compress(text.format(url(0), url(1)).encode()))
    captions = read_captions(tmp_path / "c.tsv.gz")
    assert captions.texts == ['café , 5" tall', '" hi "']
    assert captions.image_ids.tolist() == [image_id(url(0)), image_id(url(1))]


@pytest.mark.parametrize("line", [b"a dog,http://a/b", b"\thttp://a/b", b"caf\xe9\thttp://a/b"])
def test_a_bad_caption_line_is_named(tmp_path, line):
    (tmp_path / "c.tsv").write_bytes(b"a cat\thttp://a/a\n" + line)
    with pytest.raises(InputError, match=r"c\.tsv, line 2 "):
        read_captions(tmp_path / "c.tsv")


def test_rows_without_an_image_of_their_own_are_skipped_and_counted(tmp_path, capsys):
    rows = [("w1", url(1)), ("w2 w3", url(2)), ("w4", TWINS[0]), ("w5", url(3))]
    rows += [("w6 w7 w8", url(1)), ("w9", TWINS[1]), ("w10", url(4))]
    (tmp_path / "c.tsv").write_text("".join(f"{text}\t{address}\n" for text, address in rows))
    present = map(image_id, [url(2), url(1), TWINS[0], url(99)])
    regions = write_features(tmp_path / "f.tsv", present)
    shard_cc(tmp_path / "c.tsv", tmp_path, "train", TOKENIZER, regions)
    assert "Skipped 2 rows with no image, and 2 whose id" in capsys.readouterr().err
    split = Split(tmp_path, "train")
    assert split.manifest.details == {"rows_without_image": 2, "rows_with_shared_id": 2}
    assert stored(split) == sorted((image_id(rows[at][1]), pieces(rows[at][0])) for at in (0, 1, 4))
    verify_splits(tmp_path)

    others = write_features(tmp_path / "f.tsv", [7])
    for flags, message in (others, "no features"), (RegionFlags(), "needs the images' regions"):
        with pytest.raises(InputError, match=message):
            shard_cc(tmp_path / "c.tsv", tmp_path, "val", TOKENIZER, flags)


def test_failed_downloads_are_skipped_when_extracting(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    (tmp_path / "c.tsv").write_text("".join(f"w{at}\t{url(at)}\n" for at in range(3)))
    Image.new("RGB", (80, 60), "teal").save(folder / f"{image_id(url(1))}.jpg")
    (folder / f"{image_id(url(2))}.jpg").write_text("<html>Not found</html>")
    detector = str(write_detector(tmp_path / "detector"))
    regions = RegionFlags(images=(folder,), detector=detector, boxes=3)
    shard_cc(tmp_path / "c.tsv", tmp_path, "train", TOKENIZER, regions)
    split = Split(tmp_path, "train")
    assert stored(split) == [(image_id(url(1)), pieces("w1"))]
    assert split.manifest.details["rows_without_image"] == 2


def test_a_stopped_conversion_resumes_to_the_same_split(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    whole = Split(write_cc(tmp_path), "train").manifest
    regions = RegionFlags((tmp_path / "train_features.tsv",), "test")
    arguments = tmp_path / "train.tsv", tmp_path, "again", TOKENIZER, regions
    add, room = writer.SplitWriter.append, iter(range(12))

    def until_full(*values):
        if next(room, None) is None:
            raise OSError("No space left on device")
        add(*values)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
        patch.setattr(writer.SplitWriter, "append", until_full)
        shard_cc(*arguments)
    shard_cc(*arguments)
    assert "Resuming after" in capsys.readouterr().err
    assert Split(tmp_path, "again").manifest == whole


def test_questions_keep_their_images_and_votes(tmp_path, capsys):
    records = {record["question_id"]: record for record in vqa_records()}
    split = Split(write_vqa(tmp_path), "train")
    table = split.items["sentences"]
    assert sorted(table["question_id"]) == sorted(records)
    for one, found, votes in zip(table["question_id"], stored(split), table["votes"], strict=True):
        assert found == (records[one]["image_id"], pieces(records[one]["question"]))
        assert votes.tolist() == [CLASSES[SAID.index(v["answer"])] for v in records[one]["answers"]]
    np.testing.assert_array_equal(table["answer_type"], table["question_id"] % 3)
    verify_splits(tmp_path)
    summarise(tmp_path)
    assert '"don\'t know" and 1 more' in capsys.readouterr().out


def test_the_highest_ids_of_the_last_file_are_held_out(tmp_path):
    records = vqa_records(seed=2), vqa_records(seed=1)
    files = [
        write_json(tmp_path / f"{at}.json", {"questions": part, "annotations": part})
        for at, part in enumerate(records)
    ]
    regions = write_features(tmp_path / "f.tsv", range(12))
    shard_vqa(files, tmp_path, "train", TOKENIZER, regions, files, hold_out=3)
    train, val = Split(tmp_path, "train"), Split(tmp_path, "val")
    assert sorted(val.items["sentences"]["question_id"]) == [1021, 1022, 1023]
    assert sorted(train.items["sentences"]["question_id"]) == [
        *range(1000, 1021),
        *range(2000, 2024),
    ]
    shard_vqa(files[:1], tmp_path, "test", TOKENIZER, regions)
    for split in train, val, Split(tmp_path, "test"):
        assert split.manifest.details["answers"] == ["no", "yes"]
    with pytest.raises(InputError, match="below the 24 questions"):
        shard_vqa(files, tmp_path / "other", "train", TOKENIZER, regions, files, hold_out=24)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda records: records.pop(), "1 of 24 questions have no annotation"),
        (lambda records: records.append(records[0]), "repeats question"),
        (lambda records: records[0].update(image_id=99), "is about image 99"),
        (lambda records: records[3]["answers"].pop(), r"annotations\[3\]\.answers"),
        (lambda records: records[0].update(image_id="dog"), "not an image id"),
    ],
)
def test_annotations_that_do_not_fit_are_named(tmp_path, spoil, message):
    records = vqa_records()
    (questions,) = read_questions([write_json(tmp_path / "q.json", {"questions": records})])
    spoil(records)
    with pytest.raises(InputError, match=message):
        read_annotations([write_json(tmp_path / "a.json", {"annotations": records})], questions)
