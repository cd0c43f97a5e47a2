"""Flat rows with different numbers of options, from sharding to the report."""

import json
import sys
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pytest
import torch
from support.helpers import TOKENIZER, gradients, recipe, updates, write_checkpoint
from support.row_files import random_rows, write_rows
from support.streaming_helpers import serve

from vlfast import report
from vlfast.analysis.saved import load_scores
from vlfast.data.reader import Split
from vlfast.engine.loader import tensors_in
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.metrics import option_ranks, round_metrics
from vlfast.scores import softmax
from vlfast.train import train
from vlfast.visdial.choices import shard_choices
from vlfast.visdial.settings import VisDialRecipe
from vlfast.vision.flags import RegionFlags

ROWS = random_rows()


@pytest.fixture(scope="module")
def regions(shards):
    return RegionFlags((shards / "files" / "val" / "features.tsv",), "test")


def shard(folder, rows, regions, split="val", suffix=".jsonl", **more):
    folder.mkdir(exist_ok=True)
    path = write_rows(folder / f"{split}{suffix}", rows)
    shard_choices(path, folder, split, TOKENIZER, regions, **more)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory, regions):
    folder = tmp_path_factory.mktemp("rows")
    return shard(shard(folder, ROWS, regions, "train"), ROWS, regions)


def evaluate(out, **given):
    return run(Evaluation(out=out, device="cpu", precision="float32", **given))


def stored_ids(data, name):
    split = Split(data, name)
    records = map(split.read_json, range(split.manifest.samples))
    return {(row["id"], row["image"]) for one in records for row in one.get("dialogs", [one])}


def test_every_format_gives_the_same_shards(data, regions, tmp_path):
    for suffix in ".json", ".csv", ".parquet":
        folder = shard(tmp_path / suffix[1:], ROWS, regions, suffix=suffix)
        assert Split(folder, "val").manifest == Split(data, "val").manifest
    assert Split(data, "val").manifest.samples == len({row["image"] for row in ROWS}) < len(ROWS)


@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_each_row_scores_as_it_does_alone(data, regions, tmp_path, attention):
    model = write_checkpoint(tmp_path / "model", attention=attention)
    metrics = evaluate(tmp_path / "all", checkpoint=(model,), data=data, max_rows=200)
    saved, each = load_scores(tmp_path / "all"), []
    ranks = json.loads((tmp_path / "all" / "ranks.json").read_text())
    assert saved.ids() == [entry["id"] for entry in ranks] == [row["id"] for row in ROWS]
    for number, (row, scores) in enumerate(zip(ROWS, saved.arrays["scores"], strict=True)):
        alone, count = shard(tmp_path / str(number), [row], regions), len(row["options"])
        each.append(evaluate(alone / "out", checkpoint=(model,), data=alone))
        (expected,) = load_scores(alone / "out").arrays["scores"]
        np.testing.assert_allclose(scores[:count], expected, atol=1e-5)
        assert (scores[count:] == -np.inf).all()
        assert ranks[number]["ranks"] == option_ranks(expected).tolist()
    assert metrics == pytest.approx({n: np.mean([one[n] for one in each]) for n in each[0]})


def test_an_ensemble_averages_over_real_options_and_is_reported(data, tmp_path, monkeypatch):
    outs = tmp_path / "a", tmp_path / "b"
    for seed, out in enumerate(outs):
        evaluate(out, checkpoint=(write_checkpoint(tmp_path / f"m{seed}", seed=seed),), data=data)
    metrics = evaluate(tmp_path / "both", scores=outs, sweep=True)
    members = [load_scores(out).arrays["scores"] for out in outs]
    mixed, each = load_scores(tmp_path / "both").arrays["scores"], []
    for number, row in enumerate(ROWS):
        count = len(row["options"])
        mean = sum(softmax(scores[number, :count]) for scores in members) / 2
        np.testing.assert_allclose(np.exp(mixed[number]), np.pad(mean, (0, 7 - count)), atol=1e-6)
        each.append(round_metrics([mean], [row["label"]], [0], [row["relevance"]]))
    assert metrics == pytest.approx({n: np.mean([one[n] for one in each]) for n in each[0]})
    swept = json.loads((tmp_path / "both" / "sweep.json").read_text())
    assert next(row for row in swept if row["weight"] == 0.5) == {"weight": 0.5} | metrics

    page = tmp_path / "page.html"
    monkeypatch.setattr(sys, "argv", ["report", *map(str, outs), "--out", str(page)])
    report.main()
    assert page.read_text().count("Row ") >= 5 and "&lt;b&gt;" in page.read_text()


def test_streamed_rows_score_as_local_ones(data, tiny, tmp_path):
    evaluate(tmp_path / "local", checkpoint=(tiny,), data=data)
    with serve(data) as server:
        evaluate(
            tmp_path / "far", checkpoint=(tiny,), data=server.url, cache_dir=tmp_path / "cache"
        )
    np.testing.assert_equal(*(load_scores(tmp_path / name).arrays for name in ("local", "far")))


def test_saved_scores_hold_infinity_only_beyond_the_options(data, tiny, tmp_path):
    evaluate(tmp_path, checkpoint=(tiny,), data=data)
    for column, value in (0, -np.inf), (6, 0.0):  # the first row has two options
        scores = load_scores(tmp_path)
        scores.arrays["scores"][0, column] = value
        with pytest.raises(InputError, match="infinity for 000"):
            scores.check()


@dataclass(frozen=True, kw_only=True)
class ByLength(VisDialRecipe):
    def loss(self, rounds):
        assert rounds.absent is None and rounds.logits.isfinite().all()
        return super().loss(rounds)


OBJECTIVES = [
    ("visdial_fast", {"nsp_weight": 0.5}),
    ("visdial_fast", {"options": 4, "attention": "joint"}),
    ("visdial_base", {"options": None}),
    ("visdial_dense", {"attention": "shared"}),
    ("visdial_dense", {"dense_target": "normalised", "dense_score": "difference"}),
    ("visdial_dense_fast", {"attention": "shared", "options": 5}),
]


def step(settings, graphed=False):
    trainer = updates(settings, torch.float64)
    trainer.task.graphed = graphed
    batch = trainer.batch(1)
    batch.passes[:] = [replace(part, capturable=False) for part in batch.passes]
    losses = trainer.accumulate(batch)
    return losses.sum(), trainer.optimizer.gradients(), batch.passes


@pytest.mark.parametrize(("name", "changes"), OBJECTIVES)
def test_no_filler_reaches_a_loss(data, tiny, name, changes):
    """An experiment's loss gets each round with just its own options, so it is the oracle."""
    settings = recipe(name, data, tiny, batch_size=14, dropout=0.0, precision="float32", **changes)
    loss, grads, passes = step(ByLength(**vars(settings)))
    assert len(passes) == (changes.get("options") or 7) - 1
    whole, filled = step(settings), step(settings, graphed=True)
    cut = step(replace(settings, max_rows=48))
    assert len(whole[2]) == 1 and any(part.pieces for part in cut[2])
    for found in whole, filled, cut:
        torch.testing.assert_close(found[:2], (loss, grads), rtol=1e-6, atol=1e-8)


def test_the_softmax_is_over_a_rows_own_options(data, tmp_path):
    model = write_checkpoint(tmp_path / "model", attention="shared")
    evaluate(tmp_path / "out", checkpoint=(model,), data=data)
    pairs = zip(ROWS, load_scores(tmp_path / "out").arrays["scores"], strict=True)
    expected = np.mean([-np.log(softmax(s[: len(r["options"])])[r["label"]]) for r, s in pairs])
    plain = {"dropout": 0.0, "token_mask_rate": 0.0, "region_mask_rate": 0.0, "nsp_weight": 0.0}
    settings = recipe("visdial_fast", data, model, batch_size=14, precision="float32", **plain)
    assert gradients(updates(settings))[0].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["visdial_text_fast", "visdial_text"])
def test_batches_take_few_shapes(regions, tmp_path, name):
    data = shard(tmp_path, random_rows(800, seed=1), RegionFlags(), "train")
    model = write_checkpoint(tmp_path / "model")
    trainer = updates(recipe(name, data, model, batch_size=8, options=None, max_rows=10_000))
    shapes = []
    for graphed in False, True:
        trainer.task.graphed = graphed
        batches = (trainer.batch(number).passes[0].batch for number in range(1, 101))
        shapes.append({tuple(tensor.shape for tensor in tensors_in(one)) for one in batches})
    assert len(shapes[0]) > 90 and len(shapes[1]) < 35


def test_a_run_trains_on_corrupted_rows_and_keeps_their_scores(data, tiny, tmp_path):
    settings = recipe("visdial_fast", data, tiny, steps=3, out=tmp_path, inconsistency="random")
    train("visdial_fast", replace(settings, val_dialogs=9))
    assert len(ids := load_scores(tmp_path).ids()) == 9
    assert ids == [row["id"] for row in ROWS if row["id"] in ids]


def test_corruption_draws_on_the_row_itself(data, tiny, tmp_path):
    def corrupted(folder):
        task = updates(recipe("visdial_text_fast", folder, tiny, inconsistency="jumbled")).task
        long = np.flatnonzero(task.reader.table["round"] >= 5)
        assert set(np.flatnonzero(task.corruption.chosen(0))) <= set(long)
        examples = task.reader.read_corrupted(long, True, 1, 0, 0)
        return [one.round.context.tolist() for one in examples]

    stored = [ROWS[place] for place in Split(data, "train").items["rounds"]["place"]]
    apart = shard(tmp_path, [row | {"image": None} for row in stored], RegionFlags(), "train")
    assert corrupted(data) == corrupted(apart) != []


def test_held_out_images_are_in_val_alone(regions, tmp_path):
    rows = random_rows(40)
    folders = [
        shard(tmp_path / name, own, flags, "train", hold_out=0.3)
        for name, own, flags in [("a", rows, regions), ("b", rows[::-1], RegionFlags())]
    ]
    (kept, held), text_only = ([stored_ids(f, n) for n in ("train", "val")] for f in folders)
    assert kept | held == {(row["id"], row["image"]) for row in rows}
    images = [{image for _, image in part} for part in (kept, held)]
    assert len(images[1]) == 2 and not images[0] & images[1]
    assert text_only == [kept, held]


@pytest.mark.parametrize("kind", ["npy", "h5"])
def test_features_may_have_names_without_numbers(tmp_path, kind):
    names, values = ["kitchen", "n161313", "7"], np.arange(1.0, 25).reshape(3, 1, 8)
    (folder := tmp_path / "features").mkdir()
    if kind == "h5":
        with h5py.File(folder / "all.h5", "w") as file:
            file["image_id"], file["features"] = names, values
    for name, own in zip(names * (kind == "npy"), values, strict=False):
        np.save(folder / name, own)
    regions, given = RegionFlags((folder,), "own"), ["7", "kitchen.jpg", "n161313", "kitchen"]
    rows = [row | {"image": name} for row, name in zip(ROWS, given, strict=False)]
    split = Split(shard(tmp_path, rows, regions), "val")
    assert [split.read(n, "features")[1, 0] for n in range(split.manifest.samples)] == [17, 1, 9]
    with pytest.raises(InputError, match=r"1 of 1 images have no features.*ids: attic\.jpg"):
        shard(tmp_path, [ROWS[0] | {"image": "attic.jpg"}], regions, "train")


def test_rows_without_labels_are_ranked_but_not_measured(tiny, regions, tmp_path):
    rows = [row | {"label": None, "relevance": None} for row in ROWS[:3]]
    rows[1]["relevance"] = [0, 0.5, 1, 1, 0, 0, 0]
    evaluate(tmp_path / "out", checkpoint=(tiny,), data=shard(tmp_path, rows, regions))
    saved = load_scores(tmp_path / "out")
    assert saved.arrays["gt_index"].tolist() == [-1, 2, -1]
    assert saved.metrics()["mean_rank"] == option_ranks(saved.arrays["scores"][1])[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "000"}, r"id '000' is also that of .*line 1"),
        ({"options": ["a|b"], "label": 0, "relevance": None}, "only option"),
        ({"image": None}, "no image.*image=THEIRS"),
        ({"image": "dogs/101.jpg"}, "cats/101.jpg and dogs/101.jpg"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(regions, tmp_path, change, message):
    rows = [ROWS[0] | {"image": "cats/101.jpg"}, ROWS[1] | change]
    with pytest.raises(InputError, match=rf"train.jsonl, line 2: .*{message}"):
        shard(tmp_path, rows, regions, "train", hold_out=0.5)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == []
