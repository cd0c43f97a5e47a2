"""Saved scores: their file, ensembles of them, the sweep, and bootstrap intervals."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import helpers
from support.score_files import OPTIONS, made_up, saved

from vlfast.analysis import compare, intervals
from vlfast.analysis.saved import load_scores
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.scores import sample
from vlfast.visdial import sharding
from vlfast.visdial.results import RoundScores


def joined(out, *scores, **settings):
    return run(Evaluation(scores=scores, out=out, **settings))


def probabilities(scores):
    return torch.tensor(scores.arrays["scores"]).double().softmax(1).numpy()


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_joined_by_id_and_weighted(tmp_path, seed):
    rng, members = np.random.default_rng(seed), [made_up(n, labelled=seed > 0) for n in range(3)]
    weights = rng.uniform(0, 5, 3)
    shuffled = [members[0], *(member.take(rng.permutation(90)) for member in members[1:])]
    folders = [saved(tmp_path / str(n), member) for n, member in enumerate(shuffled)]
    joined(tmp_path / "out", folders[0] / "scores.npz", *folders[1:], weights=tuple(weights))

    expected = np.average([probabilities(member) for member in members], 0, weights)
    result = np.load(tmp_path / "out/scores.npz")["scores"]
    np.testing.assert_allclose(np.exp(result), expected, 1e-6)
    ranks = [entry["ranks"] for entry in json.loads((tmp_path / "out/ranks.json").read_text())]
    assert np.array_equal(np.argsort(ranks), np.argsort(-expected))


def test_the_sweep_gives_what_each_weight_would(tmp_path):
    base, dense = (saved(tmp_path / str(n), made_up(n, skill=2 - n)) for n in range(2))
    joined(tmp_path / "out", base, dense, sweep=True)
    rows = json.loads((tmp_path / "out/sweep.json").read_text())
    assert rows[0] == {"weight": 0} | load_scores(base).metrics()
    assert rows[-1] == {"weight": 1} | load_scores(dense).metrics()
    for row in rows:
        weight = row.pop("weight")
        weights = 1 - weight, weight
        assert joined(tmp_path / "out", base, dense, weights=weights, overwrite=True) == row
    assert not (tmp_path / "out/sweep.json").exists()


def test_saved_scores_need_no_torch(tmp_path):
    folders = [saved(tmp_path / str(n), made_up(n)) for n in range(2)]
    flags = "--scores", *folders, "--sweep", "--out", tmp_path / "out"
    command = sys.executable, "-X", "importtime", "-m", "vlfast.evaluate", *flags
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "mrr" in result.stdout
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize(
    ("other", "settings", "message"),
    [
        (made_up(dialogs=29), {}, r"b.scores.npz lacks 3 of the 90 rounds.*image 129 round 1"),
        (made_up(dialogs=31), {}, r"a.scores.npz lacks 3 of the 93 rounds"),
        (made_up(world=1), {}, "different options or labels"),
        (replace(made_up(), only_ranks=True), {}, "came from a ranks file"),
        (made_up().take([0, 0]), {}, "each round once"),
        (made_up(), {"weights": (1,)}, "1 values for 2 models"),
        (made_up(), {"weights": (2, -1)}, "at least 0"),
        (made_up(), {"weights": (1, np.nan)}, "finite"),
        (made_up(), {"weights": (0, 0)}, "above 0"),
    ],
)
def test_what_cannot_be_joined_is_named(tmp_path, other, settings, message):
    folders = saved(tmp_path / "a", made_up()), saved(tmp_path / "b", other)
    with pytest.raises(InputError, match=message):
        joined(tmp_path / "out", *folders, **settings)
    assert not (tmp_path / "out").exists()


def shuffled_copy(shards, folder, split, changed, tokenizer):
    """The split as text alone, with the options of the `changed` dialogs' last rounds swapped."""
    content = json.loads((shards / f"files/{split}/dialogs.json").read_text())
    for number in changed:
        turn, texts = content["data"]["dialogs"][number]["dialog"][-1], content["data"]["answers"]
        options = turn["answer_options"]
        places = {texts[o]: p for p, o in enumerate(options) if p != turn.get("gt_index")}
        one, two, *_ = places.values()
        options[one], options[two] = options[two], options[one]
    folder.mkdir()
    (folder / "dialogs.json").write_text(json.dumps(content))
    sharding.shard_visdial(folder / "dialogs.json", folder, split, tokenizer)
    opened = Split(folder, split)
    count = opened.manifest.items["rounds"]
    logits = np.random.default_rng(0).normal(size=(count, helpers.OPTIONS))
    return saved(folder, RoundScores.of_split(logits, opened, np.arange(count)))


@pytest.mark.parametrize("split", ["val", "test"])
def test_options_in_another_order_are_refused(shards, tmp_path, monkeypatch, split):
    monkeypatch.setattr(sharding, "QUOTED", 2)
    quoted, *_, unquoted = sample(range(100, 106), 6)
    words = helpers.SPECIALS + helpers.WORDS[::-1]
    other = Tokenizer.from_vocabulary({word: number for number, word in enumerate(words)})
    cases = [([], helpers.TOKENIZER), ([], other), ([unquoted], helpers.TOKENIZER)]
    first, retokenised, *reordered = (
        shuffled_copy(shards, tmp_path / str(number), split, *case)
        for number, case in enumerate([*cases, ([quoted], other)])
    )
    joined(tmp_path / "same", first, retokenised)
    for folder, dialog in zip(reordered, (unquoted, quoted), strict=True):
        message = f"different orders, first for image {100 + dialog} round 3"
        with pytest.raises(InputError, match=message):
            joined(tmp_path / "out", retokenised, first, folder)
        with pytest.raises(InputError, match=message):
            compare(first, folder)


def test_scores_that_do_not_record_the_order_still_join_and_say_so(tmp_path, capsys):
    old, new = made_up(labelled=False), made_up(1, labelled=False)
    del old.arrays["text_hash"]
    joined(tmp_path / "out", saved(tmp_path / "old", old), saved(tmp_path / "new", new))
    assert f"not recorded in {tmp_path / 'old/scores.npz'}, and" in capsys.readouterr().err


def test_inputs_are_not_overwritten_and_a_test_split_is_not_swept(tmp_path):
    folders = [saved(tmp_path / str(n), made_up(n, labelled=False)) for n in range(2)]
    with pytest.raises(InputError, match="would be overwritten"):
        joined(folders[1], *folders)
    with pytest.raises(InputError, match="Sweep on val"):
        joined(tmp_path / "out", *folders, sweep=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": None}, "no format version"),
        ({"format_version": 2}, "format version 2"),
        ({"method": "vqa"}, "holds vqa scores"),
        ({"gt_index": None}, "lacks the array gt_index"),
        ({"round_id": np.ones(5, int)}, r"round_id has shape \[5\]"),
        ({"gt_index": np.full(90, OPTIONS)}, "gt_index must be below 8"),
        ({"scores": np.full((90, OPTIONS), np.nan)}, "NaN or infinity for image 100 round 1"),
        ({"scores": np.array([{}])}, "is not a scores file"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, changes, message):
    path = saved(tmp_path, made_up()) / "scores.npz"
    arrays = dict(np.load(path)) | changes
    np.savez(path, **{name: value for name, value in arrays.items() if value is not None})
    with pytest.raises(InputError, match=rf"scores\.npz.*{message}"):
        load_scores(tmp_path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="is not a scores file"):
        load_scores(tmp_path)


def test_an_interval_is_as_wide_as_the_spread_between_dialogs():
    scores = made_up(dialogs=400)
    alike = replace(scores, arrays=dict(scores.arrays))
    for name in "scores", "gt_index":  # a dialog's rounds now all err together
        alike.arrays[name] = np.repeat(scores.arrays[name][1::3], 3, 0)
    for model in scores, alike:
        found, metrics = intervals(model), model.metrics()
        for name, values in model.values().items():
            by_dialog = np.ma.masked_invalid(values.reshape(400, 3)).mean(1).compressed()
            assert found[name].value == pytest.approx(metrics[name], abs=1e-12)
            width = 2 * 1.96 * by_dialog.std() / np.sqrt(len(by_dialog))
            assert found[name].high - found[name].low == pytest.approx(width, rel=0.1)
    assert intervals(scores) == intervals(scores) != intervals(scores, seed=1)


def test_differences_are_paired_by_id(tmp_path):
    weak, strong = made_up(dialogs=200), made_up(dialogs=200, skill=1.1)
    shuffled = strong.take(np.random.default_rng(0).permutation(600))
    gain = compare(saved(tmp_path / "a", weak), str(saved(tmp_path / "b", shuffled)))["mrr"]
    assert gain.value == pytest.approx(strong.metrics()["mrr"] - weak.metrics()["mrr"])
    assert gain.low > 0 and intervals(weak)["mrr"].high > intervals(strong)["mrr"].low
    assert set(compare(strong, shuffled).values()) == {(0, 0, 0)}


def test_seeds_are_averaged_and_may_be_resampled():
    baseline, seeds = made_up(), [made_up(skill=skill) for skill in (0, 1, 3)]
    fixed, drawn = (compare(baseline, seeds, resample_runs=on)["mrr"] for on in (False, True))
    mean = np.mean([scores.metrics()["mrr"] for scores in seeds])
    assert fixed.value == drawn.value == pytest.approx(mean - baseline.metrics()["mrr"])
    assert drawn.low < 0 < fixed.low < fixed.high < drawn.high
    with pytest.raises(InputError, match="No metric"):
        intervals(made_up(labelled=False))
