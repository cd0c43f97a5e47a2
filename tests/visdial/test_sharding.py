import json
import sys

import numpy as np
import pytest
from benchmarks.fake_features import random_regions, tsv_line
from support.data_files import VOCABULARY, pieces, small_dialogs, small_tokenizer, write_json

from vlfast import scores, shard
from vlfast.data.features.regions import region_rows
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.ops.dispatch import extension
from vlfast.visdial import sharding
from vlfast.visdial.results import RoundScores
from vlfast.visdial.sharding import shard_visdial


def utterances(split, sample):
    return pieces(split.read(sample, "tokens"), split.read(sample, "offsets"))


def item_rows(split):
    columns = split.items["rounds"]
    return [
        dict(zip(columns, row, strict=True)) for row in np.stack([*columns.values()], 1).tolist()
    ]


def check_against_the_files(split, tokenizer, dialogs_path, dense_path=None):
    """Compares every member and column with its definition."""
    data = json.loads(dialogs_path.read_bytes())["data"]
    dense = {e["image_id"]: e for e in json.loads(dense_path.read_bytes())} if dense_path else {}
    questions, answers = (pieces(*tokenizer.encode(data[key])) for key in ("questions", "answers"))
    rows = []
    for sample, dialog in enumerate(data["dialogs"]):
        turns, entry = dialog["dialog"], dense.get(dialog["image_id"], {})
        expected = pieces(*tokenizer.encode([dialog["caption"]]))
        for turn in turns:
            expected += [
                questions[turn["question"]],
                answers[turn["answer"]] if "answer" in turn else [],
            ]
        record = split.read_json(sample)
        assert (record["image_id"], record["caption"]) == (dialog["image_id"], dialog["caption"])
        for t, (turn, stored) in enumerate(zip(turns, record["dialog"], strict=True)):
            assert stored["question"] == data["questions"][turn["question"]]
            assert stored["answer"] == (
                data["answers"][turn["answer"]] if "answer" in turn else None
            )
            if "answer_options" not in turn:
                continue
            assert stored["options"] == [data["answers"][i] for i in turn["answer_options"]]
            options = [answers[i] for i in turn["answer_options"]]
            rows.append(
                {
                    "sample": sample,
                    "image_id": dialog["image_id"],
                    "round": t,
                    "round_id": t + 1,
                    "first_option": len(expected),
                    "gt_index": turn.get("gt_index", -1),
                    "dense": int(entry.get("round_id") == t + 1),
                    "context_length": 1 + sum(len(ids) + 1 for ids in expected[: 2 * t + 2]),
                    "answer_length": len(expected[2 * t + 2]),
                    "longest_option": max(map(len, options)),
                    "option_tokens": sum(map(len, options)),
                    "regions": 0,
                }
            )
            expected += options
        assert utterances(split, sample) == expected
        relevance = np.array(entry.get("gt_relevance", []), np.float32)
        np.testing.assert_array_equal(split.read(sample, "relevance"), relevance, strict=True)
    assert item_rows(split) == rows


@pytest.mark.parametrize("name", ["val", "test"])
def test_golden_dialogs(golden, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sharding, "CHUNK", 4)
    sequences = json.loads((golden / "sequences.json").read_bytes())
    tokenizer = Tokenizer.from_vocabulary(sequences["vocab_subset"])
    dialogs, dense = (
        golden / f"dialogs_{name}.json",
        golden / "dense_val.json" if name == "val" else None,
    )
    shard_visdial(dialogs, tmp_path, name, tokenizer, dense)
    split = Split(tmp_path, name)
    check_against_the_files(split, tokenizer, dialogs, dense)
    manifest = split.manifest
    assert manifest.details == {"options": 100, "built_options": False}
    assert (manifest.feature_source, manifest.feature_width, manifest.classes) == (None, None, None)
    assert split.read(0, "tokens").dtype == np.uint16

    rows = {(row["image_id"], row["round_id"]): row for row in item_rows(split)}
    uncut = [
        case
        for case in sequences["cases"]
        if case["split"] == name
        and case["round_id"] < case["max_rounds"]
        and not sequences["test_rounds_dropped"].get(str(case["image_id"]))
    ]
    assert uncut
    for case in uncut:
        row = rows[case["image_id"], case["round_id"]]
        stored = utterances(split, row["sample"])
        parts = [
            *stored[: 2 * row["round"] + 2],
            stored[row["first_option"] + case["option_index"]],
        ]
        assert [101, *(i for part in parts for i in (*part, 102))] == case["token_ids"]


def test_real_dialogs(real_data, tmp_path):
    tokenizer = Tokenizer.load("google-bert/bert-base-uncased")
    dialogs, dense = real_data / "visdial" / "val.json", real_data / "visdial" / "val_dense.json"
    shard_visdial(dialogs, tmp_path, "val", tokenizer, dense)
    check_against_the_files(Split(tmp_path, "val"), tokenizer, dialogs, dense)


def test_large_vocabulary_and_dense_rounds_beside_built_options(tmp_path):
    content = small_dialogs()
    content["data"]["dialogs"][0]["dialog"] = [{"question": 0, "answer": 3}]
    dense = [{"image_id": 12, "round_id": 2, "relevance": [0, 0, 1, 0]}]
    tokenizer = Tokenizer.from_vocabulary(VOCABULARY | {"cat": 2**16})
    files = write_json(tmp_path / "d.json", content), write_json(tmp_path / "dense.json", dense)
    shard_visdial(files[0], tmp_path, "train", tokenizer, files[1])
    split = Split(tmp_path, "train")
    assert split.manifest.details == {"options": 4, "built_options": True}
    assert split.items["rounds"]["dense"].tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert [len(split.read(sample, "relevance")) for sample in range(3)] == [0, 4, 0]
    assert utterances(split, 0)[0][-1] == 2**16


def test_the_command(tmp_path, monkeypatch):
    def run(flags):
        common = "shard visdial --dialogs d.json --text-encoder tokenizer --split val --out data"
        monkeypatch.setattr(sys, "argv", f"{common} {flags}".split())
        shard.main()

    monkeypatch.chdir(tmp_path)
    small_tokenizer().save(tmp_path / "tokenizer")
    write_json(tmp_path / "d.json", small_dialogs())
    images = {i: random_regions(i, count=i * 3, classes=5) for i in (11, 12, 13)}
    (tmp_path / "a.tsv").write_text(tsv_line(13, images[13]) + tsv_line(11, images[11]))
    (tmp_path / "b.tsv").write_text(tsv_line(12, images[12]))

    with pytest.raises(SystemExit, match=r"error: 1 of 3 images.*ids: 12"):
        run("--features a.tsv")
    with pytest.raises(SystemExit, match="both or neither"):
        run("--feature-source mine")
    assert not Split.exists("data", "val")
    run("--features a.tsv b.tsv --feature-source mine")
    split = Split("data", "val")
    manifest = split.manifest
    assert (manifest.feature_source, manifest.feature_width, manifest.classes) == ("mine", 8, 5)
    assert split.items["rounds"]["regions"].tolist() == [34] * 3 + [37] * 3 + [40] * 3
    for sample, regions in enumerate(images.values()):
        for name, dtype in ("features", "f2"), ("boxes", "f4"), ("classes", "f2"):
            expected = getattr(region_rows(regions), name).astype(dtype)
            np.testing.assert_array_equal(split.read(sample, name), expected, strict=True)

    with pytest.raises(SystemExit, match="--overwrite"):
        run("")
    run("--features a.tsv b.tsv --feature-source mine --overwrite")
    assert Split("data", "val").manifest.feature_source == "mine"


def test_option_text_is_kept_for_all_that_a_report_quotes(golden, tmp_path, monkeypatch):
    content = json.loads((golden / "dialogs_val.json").read_text())
    first = content["data"]["dialogs"][0]
    content["data"]["dialogs"] = [first | {"image_id": image} for image in range(30)]
    dialogs = write_json(tmp_path / "dialogs.json", content)
    last = max(set(range(30)) - set(scores.sample(range(30), 12)))
    dense = [{"image_id": last, "round_id": 2, "relevance": [1] * 100}]
    dense = write_json(tmp_path / "dense.json", dense)
    for name, quoted in ("all", 30), ("few", 12):
        monkeypatch.setattr(sharding, "QUOTED", quoted)
        shard_visdial(dialogs, tmp_path, name, small_tokenizer(), dense)
    full, few = (Split(tmp_path, name) for name in ("all", "few"))
    kept = [sample for sample in range(30) if few.read_json(sample) == full.read_json(sample)]
    assert len(kept) == 13 and last in kept

    def text(split, items):
        return RoundScores.of_split(np.zeros((len(items), 100)), split, items).text

    samples = few.items["rounds"]["sample"]
    assert text(few, np.arange(len(samples))) == text(full, np.arange(len(samples)))
    assert text(few, np.flatnonzero(~np.isin(samples, kept)))["dialogs"] == []


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_take_texts_is_slicing(dtype):
    rng = np.random.default_rng(0)
    bounds = np.append(0, rng.integers(20, size=50).cumsum()).astype(np.int32)
    ids = rng.integers(np.iinfo(dtype).max, size=bounds[-1], dtype=dtype)
    chosen, texts = rng.integers(50, size=200, dtype=np.int32), pieces(ids, bounds)
    taken, offsets = extension.take_texts(ids, bounds, chosen)
    assert taken.dtype == dtype and pieces(taken, offsets) == [texts[i] for i in chosen]
    for some, wrong in (ids, [50]), (ids, [-1]), (ids[:1], chosen):
        with pytest.raises(IndexError):
            extension.take_texts(some, bounds, np.int32(wrong))
