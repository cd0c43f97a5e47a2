"""`vlfast.evaluate` on VCR shards, against the public API on the same questions."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.vcr_helpers import SMALL, World, recipe, write_released

from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.train import train
from vlfast.vcr import breakdowns as analysis
from vlfast.vcr import load_model

TASKS = "answer", "rationale"


@pytest.fixture(scope="module")
def worlds():
    return {"train": World("train"), "val": World("val", 40, 1), "test": World("test", 5, 2)}


@pytest.fixture(scope="module")
def data(worlds, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vcr")
    for world in worlds.values():
        world.write(folder)
    return folder


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folders = []
    for name in "tabvcr_answer", "tabvcr_rationale":
        folders.append(tmp_path_factory.mktemp(name))
        train(name, recipe(name, data, out=folders[-1], epochs=1))
    return tuple(folders)


def evaluate(checkpoints, data, out, **changes):
    return run(
        Evaluation(checkpoint=tuple(checkpoints), data=data, out=out, device="cpu", **changes)
    )


def leaderboard(out):
    with (out / "leaderboard.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    return header, [row[0] for row in rows], np.array([row[1:] for row in rows], float)


def test_val(worlds, data, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(analysis, "LEAST_QUESTIONS", 2)
    metrics = evaluate(runs[::-1], data, tmp_path, max_rows=200)
    world, saved = worlds["val"], np.load(tmp_path / "scores.npz")
    assert saved["annot_id"].tolist() == [question.annot_id for question in world.questions]
    tables, right = json.loads((tmp_path / "analysis.json").read_text()), {}
    for task, folder in zip(TASKS, runs, strict=True):
        model = load_model(folder, "cpu")
        expected = torch.stack([world.score(model, task, n) for n in range(40)])
        np.testing.assert_allclose(saved[task], expected, atol=1e-5)
        labels = [getattr(question, f"{task}_label") for question in world.questions]
        right[task] = expected.argmax(1).numpy() == labels

        original, new = np.zeros((2, 40))
        first = 1 if task == "answer" else 5
        for n, (question, found) in enumerate(zip(world.questions, world.new_tags, strict=True)):
            for s in [0, first + labels[n]] + [1 + question.answer_label] * (task == "rationale"):
                original[n] += sum(len(t) for t in question.sentences[s] if isinstance(t, list))
                new[n] += len(found[s])
        flags, table = right[task], tables[task]
        for kind, counts in ("original", original), ("new", new):
            means = counts.mean(), counts[flags].mean(), counts[~flags].mean()
            assert list(table["mean_tags"][kind].values()) == pytest.approx(means)
        assert table["tag_counts"]["2"]["accuracy"] == flags[original + new == 2].mean()
        tagged = np.array([[bool(f) for f in found[first:][:4]] for found in world.new_tags])
        shares = {"all": tagged.mean(), "correct": tagged[range(40), labels].mean()}
        assert table["responses_with_new_tags"] == shares
        of_tag = [isinstance(question.question[0], list) for question in world.questions]
        row = {"questions": sum(of_tag), "accuracy": flags[of_tag].mean()}
        assert table["question_types"]["[tag]"] == row
        assert sum(row["questions"] for row in table["question_types"].values()) == 40

    both = right["answer"] & right["rationale"]
    expected = {
        "q_a": right["answer"].mean(),
        "qa_r": right["rationale"].mean(),
        "q_ar": both.mean(),
    }
    assert metrics == expected == json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["q_a"] == json.loads((runs[0] / "metrics.json").read_text())["q_a"]
    assert "rationale: question types" in capsys.readouterr().out

    rationales = leaderboard(tmp_path)[2].reshape(40, 5, 4)[:, 1:]
    true = np.eye(4, dtype=bool)[[question.answer_label for question in world.questions]]
    np.testing.assert_allclose(rationales[true], torch.tensor(saved["rationale"]).softmax(1), 1e-5)
    assert (rationales[~true] == 0.25).all()


def test_the_leaderboard_assumes_each_answer(worlds, data, runs, tmp_path):
    assert evaluate(runs, data, tmp_path, split="test") == {}
    header, ids, values = leaderboard(tmp_path)
    assert header[:3] == ["annot_id", "answer_0", "answer_1"]
    assert header[8:10] == ["rationale_conditioned_on_a0_3", "rationale_conditioned_on_a1_0"]
    world, (answer, rationale) = worlds["test"], (load_model(folder, "cpu") for folder in runs)
    assert ids == [question.annot_id for question in world.questions]
    for number, row in enumerate(values):
        logits = [world.score(rationale, "rationale", number, assumed) for assumed in range(4)]
        logits = torch.stack([world.score(answer, "answer", number), *logits])
        np.testing.assert_allclose(row, logits.softmax(1).flatten(), atol=1e-5)


def test_choices_in_another_order_are_refused(data, runs, tmp_path):
    world = World("test", 5, 2)
    world.questions[3].rationale_choices.reverse()
    world.new_tags[3][5:] = world.new_tags[3][:4:-1]
    folders = tmp_path / "a", tmp_path / "b"
    for shards, out in zip((data, world.write(tmp_path / "data")), folders, strict=True):
        evaluate(runs[1:], shards, out, split="test")
    with pytest.raises(InputError, match='different orders, first for test,"3"'):
        run(Evaluation(scores=folders, out=tmp_path / "both"))


def test_no_id_reaches_the_leaderboard_as_a_formula(runs, tmp_path, capsys):
    formulas = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", "\uff1d1"]
    harmless = ["test-0", "-5", "007", "a=b", "a;=1", "a\r=1", "'é"]
    world = World("test", len(formulas + harmless), 2)
    for question, name in zip(world.questions, formulas + harmless, strict=True):
        question.annot_id = name
    evaluate(runs, world.write(tmp_path / "data"), tmp_path, split="test")
    assert leaderboard(tmp_path)[1] == [f"'{name}" for name in formulas] + harmless
    assert np.load(tmp_path / "scores.npz")["annot_id"].tolist() == formulas + harmless
    assert "apostrophe: =1+1" in capsys.readouterr().err
    content = (tmp_path / "leaderboard.csv").read_bytes()
    assert b"\ntest-0,0." in content and b'\n"a;=1",0.' in content


def test_one_checkpoint_gives_one_accuracy(data, runs, tmp_path):
    assert list(evaluate(runs[1:], data, tmp_path)) == ["qa_r"]
    assert not (tmp_path / "leaderboard.csv").exists()


@pytest.mark.parametrize("split", ["val", "test"])
def test_each_task_averages_its_own_models(data, runs, tmp_path, split):
    other = write_released(tmp_path / "other.th")
    evaluate(runs, data, tmp_path / "ours", split=split)
    evaluate([other], data, tmp_path / "other", split=split, subtask="rationale")
    folders = tmp_path / "ours", tmp_path / "other"
    run(Evaluation(scores=folders, weights=(3, 1), out=tmp_path / "both"))
    ours, its, both = (np.load(tmp_path / n / "scores.npz") for n in ("ours", "other", "both"))
    one, two = (torch.tensor(saved["rationale"]).softmax(-1) for saved in (ours, its))
    np.testing.assert_allclose(np.exp(both["rationale"]), 0.75 * one + 0.25 * two, 1e-5)
    assert np.array_equal(both["answer"], ours["answer"])

    evaluate([runs[0], *runs], data, tmp_path / "twice", split=split)
    twice, once = (leaderboard(tmp_path / name)[2] for name in ("twice", "ours"))
    np.testing.assert_allclose(twice, once, 1e-5)
    with pytest.raises(InputError, match="every answer model 0"):
        run(Evaluation(scores=folders, weights=(0, 1), out=tmp_path / "both"))


def test_released_files_go_by_position(worlds, data, runs, tmp_path, capsys):
    tab = write_released(tmp_path / "tab.th")
    r2c = write_released(tmp_path / "r2c.th", replace(SMALL, head="r2c"))
    for paths, flags, path, task, tagged in [
        ((tab, r2c), {}, tab, "answer", True),
        ((tab, r2c), {}, r2c, "rationale", False),
        ((tab, runs[0]), {}, tab, "rationale", True),
        ((tab,), {"subtask": "rationale", "new_tags": False}, tab, "rationale", False),
    ]:
        evaluate(paths, data, tmp_path / "out", overwrite=True, **flags)
        assert f"{path} does not record its task" in capsys.readouterr().err
        model = load_model(path, "cpu")
        expected = [worlds["val"].score(model, task, n, new_tags=tagged) for n in range(10)]
        scores = np.load(tmp_path / "out/scores.npz")[task][:10]
        np.testing.assert_allclose(scores, torch.stack(expected), atol=1e-5)


def test_bad_checkpoints(data, runs, shards, tmp_path):
    state = torch.load(write_released(tmp_path / "nan.th"))
    state["final_mlp.0.bias"][0] = torch.nan
    torch.save(state, tmp_path / "nan.th")
    for paths, folder, flags, message in [
        ([tmp_path / "nan.th"], data, {}, 'NaN .* first for question val,"0"'),
        ([*runs, tmp_path / "nan.th"], data, {}, "both have a model already"),
        (runs[:1], data, {"subtask": "rationale"}, "is the answer model"),
        (runs[:1], data, {"new_tags": False}, "is the answer model, with new_tags True"),
        (runs, shards, {}, "holds a vcr model, not a BERT"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(paths, folder, tmp_path / "out", **flags)
    assert not (tmp_path / "out/metrics.json").exists()


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["What's", "that"], "what"),
        (["What", "'", "s"], "what"),
        (["Isn", "'", "t", [0]], "is/are/was/were"),
        (["Wouldn\u2019t", "it"], "will/would"),
        (["Won", "'t"], "will/would"),
        (["Can't", "he"], "can"),
        (["", "Whose"], "who/whom/whose"),
        ([""], "other"),
    ],
)
def test_question_types(tokens, expected):
    assert analysis.question_type(tokens) == expected
