"""The evaluate command and Ranker."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import OPTIONS, TINY, write_checkpoint, write_split

from vlfast.data.features.regions import region_rows
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.visdial import Ranker, Regions

REGIONS = Regions(np.eye(3, 8), [[0, 0, 5, 5], [1, 2, 3, 4], [5, 5, 9, 9]], width=10, height=10)


def evaluate(out, data, *checkpoints, **settings):
    metrics = run(Evaluation(checkpoint=checkpoints, data=data, out=out, device="cpu", **settings))
    assert json.loads((out / "metrics.json").read_text()) == metrics
    return metrics, dict(np.load(out / "scores.npz")), json.loads((out / "ranks.json").read_text())


def score_ranks(entries, shards, folder):
    (folder / "given.json").write_text(json.dumps(entries))
    files = {name: shards / "files" / "val" / f"{name}.json" for name in ("dialogs", "dense")}
    return run(Evaluation(ranks=folder / "given.json", out=folder / "again", **files))


@pytest.mark.parametrize("max_rows", [None, 40])
@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_shards_score_as_the_ranker_does_on_the_text(shards, tmp_path, attention, max_rows):
    limits = {"history_rounds": 2, "max_length": 24, "context_length": 18, "max_regions": 4}
    checkpoint = write_checkpoint(tmp_path / "model", attention=attention, **limits)
    metrics, saved, ranks = evaluate(tmp_path, shards, checkpoint, max_rows=max_rows)
    assert saved["scores"].dtype == np.float32

    ranker, split = Ranker.from_checkpoint(checkpoint, device="cpu"), Split(shards, "val")
    data = json.loads((shards / "files/val/dialogs.json").read_text())["data"]
    rows = iter(zip(saved["scores"], saved["image_id"], saved["round_id"], ranks, strict=True))
    for sample, dialog in enumerate(data["dialogs"]):
        image, history = (split.read(sample, "features"), split.read(sample, "boxes")), []
        for number, turn in enumerate(dialog["dialog"], 1):
            scores, *ids, entry = next(rows)
            question = data["questions"][turn["question"]]
            options = [data["answers"][option] for option in turn["answer_options"]]
            ranked = dict(ranker.rank(dialog["caption"], history, question, options, image))
            assert scores == pytest.approx([ranked[option] for option in options], abs=1e-5)
            assert ids == [entry["image_id"], entry["round_id"]] == [dialog["image_id"], number]
            assert np.array_equal(np.argsort(entry["ranks"]), np.argsort(-scores, kind="stable"))
            history.append((question, data["answers"][turn["answer"]]))
    assert next(rows, None) is None
    assert score_ranks(ranks[::-1], shards, tmp_path) == pytest.approx(metrics)


def test_a_test_split_gives_one_entry_a_dialog(shards, tiny, tmp_path):
    metrics, _, ranks = evaluate(tmp_path, shards, tiny, split="test")
    assert metrics == {}
    assert [(e["image_id"], e["round_id"]) for e in ranks] == [(100 + i, 3) for i in range(6)]
    assert all(sorted(entry["ranks"]) == list(range(1, OPTIONS + 1)) for entry in ranks)


def test_an_ensemble_averages_probabilities(shards, tiny, tmp_path):
    other = write_checkpoint(tmp_path / "model", seed=1, attention="shared")
    one, two, both = (
        torch.tensor(evaluate(tmp_path, shards, *models, overwrite=True)[1]["scores"])
        for models in ([tiny], [other], [tiny, other])
    )
    torch.testing.assert_close(both.exp(), (one.softmax(1) + two.softmax(1)) / 2)


def test_a_nan_score_is_an_error_and_no_rank(shards, tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(tiny / "model.safetensors") | {"match_head.bias": torch.tensor([np.nan, 0])}
    save_file(weights, broken / "model.safetensors")
    with pytest.raises(InputError, match=r"NaN.*image 100, round 1"):
        evaluate(tmp_path, shards, broken)
    assert not (tmp_path / "ranks.json").exists()
    with pytest.raises(InputError, match="NaN"):
        Ranker.from_checkpoint(broken).rank("", [], "w1", ["w2"], REGIONS)


def test_other_features_are_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="other features"):
        evaluate(tmp_path, write_split(tmp_path / "data", "val", source="other"), tiny)


def test_a_runs_metrics_are_not_overwritten(shards, tiny, tmp_path):
    (tmp_path / "log.jsonl").touch()
    with pytest.raises(InputError, match="another --out"):
        evaluate(tmp_path, shards, tiny)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entries: entries[1:], "lacks 1 of the 18 rounds.*image 100 round 1"),
        (lambda entries: [*entries, entries[0]], "entry 18.*earlier entry"),
        (lambda entries: [entries[0] | {"ranks": list(range(OPTIONS))}], "entry 0.*from 1 to 12"),
        (lambda entries: {"ranks": entries}, "A ranks file is"),
    ],
)
def test_a_bad_ranks_file_is_named(shards, tiny, tmp_path, damage, message):
    with pytest.raises(InputError, match=rf"given\.json.*{message}"):
        score_ranks(damage(evaluate(tmp_path, shards, tiny)[2]), shards, tmp_path)


def test_rank_agrees_with_score_tokens(tiny):
    ranker, rows = Ranker.from_checkpoint(str(tiny), device="cpu"), region_rows(REGIONS)
    ranked = ranker.rank("W0", [("w1", "")], " w2 ", ["w3 w4", "", "w5"], REGIONS)
    context, segments = [2, 5, 3, 6, 3, 3, 7, 3], [1, 1, 1, 0, 0, 1, 0, 0]
    image = torch.tensor(rows.features), torch.tensor(rows.boxes)
    scores = ranker.score_tokens(context, segments, [[8, 9, 3], [3], [10, 3]], *image).tolist()
    assert ranked == sorted(zip(["w3 w4", "", "w5"], scores, strict=True), key=lambda r: -r[1])


@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_rank_takes_text_of_any_length(tmp_path, attention):
    folder = write_checkpoint(tmp_path, replace(TINY, two_stream=False), attention=attention)
    long = "w1 " * 500
    ranked = Ranker.from_checkpoint(folder).rank(long, [(long, long)] * 20, long, [long, "é [SEP]"])
    assert {option for option, _ in ranked} == {long, "é [SEP]"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.rank("", [], "w1", ["w2"]), "give the image's regions"),
        (lambda r: r.rank("", [], "w1", [], REGIONS), "at least one"),
        (lambda r: r.rank("", [], "w1", "w2", REGIONS), "list"),
        (lambda r: r.rank("", ["ab", "cd"], "w1", ["w2"], REGIONS), "pairs"),
        (lambda r: r.rank("", [], "w1", [None], REGIONS), "Expected text"),
        (lambda r: r.rank("", [], "", [""], (np.ones((2, 8)), np.ones((2, 4)))), r"\[n, 5\]"),
        (lambda r: r.score_tokens([2, 99], [0, 0], [[3]]), "between 0 and 44"),
        (lambda r: r.score_tokens([2, 3], [0], [[3]]), "one segment"),
        (lambda r: r.score_tokens([2] * 128, [0] * 128, [[3]]), "128 positions"),
    ],
)
def test_bad_ranker_input(tiny, call, message):
    with pytest.raises(InputError, match=message):
        call(Ranker.from_checkpoint(tiny))
