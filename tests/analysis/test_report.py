"""The report's page, and the mirror of the logs in TensorBoard."""

import itertools
import json
import re
import shutil
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support import vcr_helpers
from support.helpers import read_log, recipe
from support.score_files import OPTIONS, made_up, saved

from vlfast import evaluate, report
from vlfast.analysis import compare
from vlfast.analysis.bootstrap import chances
from vlfast.analysis.page import sections
from vlfast.analysis.saved import load_scores
from vlfast.analysis.subjects import read_subjects
from vlfast.errors import InputError
from vlfast.scores import EXAMPLES, sample
from vlfast.sections import Charts, Question
from vlfast.train import train
from vlfast.vcr import published as vcr_published
from vlfast.visdial import published
from vlfast.visdial.report import relevance_steps
from vlfast.visdial.task import VisDialTask

ODD = '<b a="1">$\\x$ {{ 1 }} &amp; 狗'


class Page(HTMLParser):
    def __init__(self, *runs, out):
        super().__init__()
        report.run(report.Report(runs=runs, out=out))
        self.tags, self.links, self.text = Counter(), [], ""
        self.feed(out.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def blocks(*runs):
    """By title: the sections' tables, their charts, and lists of their questions."""
    found = defaultdict(list)
    for section in sections(read_subjects(runs), 0):
        for block in section.blocks:
            if isinstance(block, Charts):
                found |= {f"{section.title}: {chart.title}": chart for chart in block.charts}
            elif isinstance(block, Question):
                found[section.title].append(block)
            else:
                found.setdefault(block.title or section.title, block)
    return dict(found)


def write_log(folder, records):
    folder.mkdir(exist_ok=True)
    (folder / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    runs = [saved(tmp_path / name, made_up(n, text=ODD)) for n, name in enumerate([ODD, "plain"])]
    write_log(runs[0], [{"step": 1, ODD: 1.0}])
    page = Page(*runs, out=tmp_path / "new/page.html")
    for text in f"plain minus {ODD}", f"{ODD} 3", f"1. {ODD}?", "the sweep from ":
        assert text in page.text
    assert page.tags["svg"] == 10 and not page.tags["b"] and not page.tags["script"]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"://|url\([^#]", (tmp_path / "new/page.html").read_text("utf-8"))


def test_the_analyses_follow_their_definitions(tmp_path):
    scores = made_up(dialogs=60)
    found, arrays = blocks(saved(tmp_path / "model", scores)), scores.arrays
    ranks = (-arrays["scores"]).argsort(1).argsort(1) + 1
    true_ranks = ranks[np.arange(180), arrays["gt_index"]]
    by_round = 100 * (1 / true_ranks).reshape(60, 3).mean(0)
    assert found["By round: MRR (%)"].series[0].y == pytest.approx(by_round)

    relevance = arrays["relevance"][np.arange(60), arrays["gt_index"][1::3]].round(1)
    shares = [100 * np.isclose(relevance, step / 5).mean() for step in range(6)]
    assert found["Relevance: Share of dense rounds (%)"].series[0].y == pytest.approx(shares)
    low, middle, high = (
        f"{true_ranks[1::3][chosen].mean():.2f}"
        for chosen in (relevance < 0.3, np.isclose(relevance, 0.6), relevance == 1)
    )
    assert found["Mean rank by the true answer's relevance"].rows[1][1:] == [
        low,
        "",
        middle,
        "",
        high,
    ]

    means, mean_ranks = arrays["relevance"].astype(float).mean(0), ranks[1::3].mean(0)
    assert found[f"The {OPTIONS} most relevant answers"].rows == [
        [f"answer {n}", "60", f"{means[n]:.2f}", f"{mean_ranks[n]:.1f}"]
        for n in np.argsort(-means.round(6), kind="stable")
    ]
    examples = {title: table for title, table in found.items() if title.startswith("Image")}
    assert len(examples) == EXAMPLES
    for title, table in examples.items():
        tops = arrays["scores"][arrays["image_id"] == int(title[6:9])].argmax(1)
        assert [row[2].text for row in table.rows] == [f"answer {top}" for top in tops]
    assert not blocks(saved(tmp_path / "few", made_up(dialogs=9)))["The most relevant answers"].rows


def test_buckets_hold_their_upper_edge_despite_rounding():
    values = np.array([0, 0.01, 0.2, 0.21, 0.4, 0.6, 0.8, 0.81, 1], np.float32)
    assert relevance_steps(values).tolist() == [0, 1, 1, 2, 2, 3, 4, 5, 5]


def test_examples_are_drawn_uniformly():
    draws = [place for start in range(0, 20_000, 50) for place in sample(range(start, start + 50))]
    counts = np.bincount(draws, minlength=50)
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 75  # chi-squared at 1%


def test_models_are_compared_on_the_dialogs_that_they_share(tmp_path):
    models = made_up(0), made_up(0, 12, skill=3), made_up(0, skill=-1), made_up(world=1)
    found = blocks(*(saved(tmp_path / f"{n}/run", model) for n, model in enumerate(models)))
    assert [row[-1] for row in found["VisDial metrics"].rows] == ["30", "12", "30", "30"]
    better, worse = found["Paired differences"].rows
    gain = models[1].metrics()["mrr"] - made_up(0, 12).metrics()["mrr"]
    assert (better[0].name, better[2].text) == ("1/run minus 0/run", f"{100 * gain:+.2f}")
    assert [better[2].style, better[6].style, better[-1]] == ["good", "good", "12"]
    assert [worse[2].style, worse[6].style, worse[-1]] == ["bad", "bad", "30"]
    assert len(found["By round: 3/run: MRR (%)"].series) == 1


def test_a_difference_on_four_dialogs_is_never_coloured(tmp_path):
    runs = [saved(tmp_path / str(n), made_up(0, 4, skill=n)) for n in (-3, 3)]
    found = blocks(*runs)
    assert compare(*runs)["mrr"].low > 0
    assert {cell.style for cell in found["Paired differences"].rows[0][1:-1]} == {""}
    assert "under 30 images" in found["VisDial metrics"].note


@pytest.mark.parametrize("dialogs", [4, 7, 30])
def test_equal_models_seldom_differ_significantly(dialogs):
    pairs = ([made_up(2 * n + side, dialogs) for side in (0, 1)] for n in range(60))
    rare = np.array([[p < 0.05 for p in chances(*pair).values()] for pair in pairs])
    assert rare.mean() <= (0.07 if dialogs > 5 else 0)


def test_the_permutation_test_is_the_exact_one():
    one, other = made_up(0, 8), made_up(1, 8, skill=2)
    gains = (other.values()["mrr"] - one.values()["mrr"]).reshape(8, 3).sum(1)
    swapped = np.array(list(itertools.product((1, -1), repeat=8))) @ gains
    exact = (abs(swapped) >= abs(gains.sum()) - 1e-9).mean()
    assert chances(one, other)["mrr"] == pytest.approx(exact, abs=3 * np.sqrt(exact / 2000))


def test_published_figures_stand_only_beside_their_split(tmp_path, monkeypatch):
    monkeypatch.setattr("support.score_files.ROUNDS", 10)
    monkeypatch.setattr("support.score_files.OPTIONS", 100)
    held_out = made_up(dialogs=2064)
    ids = held_out.arrays["image_id"] - 100 + published.VAL_IMAGES[0]
    val = replace(held_out, arrays=held_out.arrays | {"image_id": ids})
    val.text["dialogs"].clear()
    part, built = val.take(np.arange(400)), replace(val, text=val.text | {"built_options": True})
    assert [*map(published.on_published_split, (val, held_out, part, built))] == [1, 0, 0, 0]

    folders = saved(tmp_path / "val", val), saved(tmp_path / "part", part)
    both, ranks = blocks(*folders), "Mean rank by the true answer's relevance"
    assert [row[0].name for row in both["VisDial metrics"].rows] == ["val"]
    assert [row[0].name for row in both["On other data"].rows] == ["part"]
    assert both["VisDial metrics"].published and not both[ranks].published
    assert blocks(folders[0])[ranks].published
    text = Page(folders[1], out=tmp_path / "page.html").text
    assert "Published:" not in text and "No published figures are shown" in text


@pytest.mark.usefixtures("format_1")
def test_settings_are_those_that_a_run_was_trained_with():
    run = Path("runs/visdial_dense")
    about, config = json.loads((run / "last/config.json").read_text()), run / "config.toml"
    assert "attention" not in config.read_text() and "bert-base" in config.read_text()
    config.write_text(config.read_text().replace('data = "', 'data = "user:hunter2@host/'))
    shown = dict(blocks(run)["As resolved"].rows)
    assert (shown["attention"], shown["text_encoder"]) == (about["attention"], "that of init")
    assert f"width {about['model']['hidden_size']}," in shown["text model"]
    assert shown["data"] == "(not shown)"


def test_any_run_has_curves_however_long_and_while_it_writes(tmp_path):
    steps = range(1, 20_001)
    run = write_log(tmp_path / "run", ({"step": n, "loss": n, "seconds": 0.5} for n in steps))
    with (run / "log.jsonl").open("a") as file:
        file.write('{"step": 20001, "lo')
    (run / "config.toml").write_text('batch_size = 8\nselect = "accuracy"')
    (run / "validation.jsonl").write_text('{"step": 1200, "accuracy": 0.25}\n')
    (run / "metrics.json").write_text('{"accuracy": 0.25}')
    found = blocks(run)
    assert np.array_equal(found["Training: Loss"].series[0].y, np.arange(200) * 100 + 50.5)
    assert set(found["Training: Throughput, items a second"].series[0].y) == {16}
    assert found["Training: accuracy by training time"].series[0].x == [10]
    assert found["Other metrics"].rows[0][1] == "0.2500"


def test_folders_without_usable_scores_keep_what_they_have(tmp_path):
    old, test = tmp_path / "old", saved(tmp_path / "test", made_up(labelled=False))
    write_log(old, [])
    np.savez(old / "scores.npz", scores=np.ones((2, 2)))
    (old / "metrics.json").write_text('{"mrr": 0.4321}')
    text = Page(old, test, out=tmp_path / "page.html").text
    assert "43.21" in text and "no format version" in text and "without labels" in text


@pytest.mark.parametrize(
    ("log", "out", "message"),
    [
        (None, "page.html", "run has no log.jsonl"),
        ('{"step": 1}\n{"step": \n{"step": 3}\n', "page.html", "log.jsonl, line 2"),
        ('{"loss": 1}\n', "page.html", "a line without a step"),
        ('{"step": 1}\n', "run/log.jsonl", "ends in .html"),
    ],
)
def test_bad_input_is_named(tmp_path, log, out, message):
    (tmp_path / "run").mkdir()
    if log:
        (tmp_path / "run/log.jsonl").write_text(log)
    with pytest.raises(InputError, match=message):
        Page(tmp_path / "run", out=tmp_path / out)


def test_a_run_keeps_the_scores_of_its_best_checkpoint(shards, tiny, tmp_path):
    data, run, out = shutil.copytree(shards, tmp_path / "data"), tmp_path / "run", tmp_path / "out"
    settings = recipe("visdial_base", data, tiny, out=run, steps=4, validate_every=1, min_lr=0.1)
    train("visdial_base", settings)
    evaluate.run(evaluate.Evaluation(checkpoint=(run,), data=data, out=out, device="cpu"))
    files = {name: data / f"files/val/{name}.json" for name in ("dialogs", "dense")}
    for folder in tmp_path / "ranks", out:
        evaluate.run(evaluate.Evaluation(ranks=out / "ranks.json", out=folder, **files))
    assert not np.load(out / "scores.npz")["only_ranks"]
    shutil.rmtree(data)

    alone = blocks(run)
    assert len(alone["Training: MRR (%)"].series[0].y) == 1 + 4  # the start, and each step
    for other in out, tmp_path / "ranks":
        differences = blocks(run, other)["Paired differences"].rows[0][1:-1]
        assert {cell.detail for cell in differences} == {"+0.00 to +0.00"}
        examples = {name: table for name, table in blocks(other).items() if "Image" in name}
        assert len(examples) == 6
        assert all(table.rows == alone[name].rows for name, table in examples.items())


def test_vcr_runs_give_q_ar_and_examples_with_new_tags(tmp_path, monkeypatch):
    vcr_helpers.World("train").write(tmp_path)
    world = vcr_helpers.World("val", 30, 1)
    world.write(tmp_path)
    runs = tuple(tmp_path / name for name in ("tabvcr_answer", "tabvcr_rationale"))
    for run in runs:
        train(run.name, vcr_helpers.recipe(run.name, tmp_path, out=run, epochs=1))
    metrics = evaluate.run(evaluate.Evaluation(checkpoint=runs, data=tmp_path, out=tmp_path / "a"))
    assert evaluate.run(evaluate.Evaluation(scores=runs, out=tmp_path / "b")) == metrics

    found = blocks(*runs)
    both = found["VCR metrics"].rows[2]
    assert [cell.text for cell in both[1:4]] == [f"{100 * value:.2f}" for value in metrics.values()]
    numbers, marked = {q.annot_id: n for n, q in enumerate(world.questions)}, 0
    for example in found["QA→R examples"]:
        question, new = (part[numbers[example.title]] for part in (world.questions, world.new_tags))
        shown = [example.query, *(choice.words for choice in example.choices)]
        sources = [[0, 1 + question.answer_label], [5], [6], [7], [8]]
        for words, group in zip(shown, sources, strict=True):
            expected = [question.sentences[s][place] for s in group for place in new[s]]
            assert [word for word, kind in words if kind == "new"] == expected
            marked += len(expected)
        assert [choice.right for choice in example.choices].index(True) == question.rationale_label
        (chosen,) = (pair for choice in example.choices for pair in choice.chosen_by)
        assert chosen[0].name == "tabvcr_rationale"
    page = Page(*runs, out=tmp_path / "page.html")
    assert page.tags["mark"] > marked > 0 and "Published:" not in page.text

    monkeypatch.setattr(vcr_published, "VAL_QUESTIONS", 30)
    scores = load_scores(tmp_path / "a")
    assert not vcr_published.on_published_split(scores)
    scores.arrays["annot_id"] = np.array([f"val-{number}" for number in range(30)])
    text = Page(saved(tmp_path / "official", scores), out=tmp_path / "page.html").text
    assert all(figure in text for figure in ("69.89", "2.673", "32.26"))


def test_tensorboard_mirrors_the_logs_across_resumes(shards, tiny, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def launch(**changes):
        settings = {"steps": 8, "validate_every": 2, "val_dialogs": 1, "tensorboard": True}
        train(
            "visdial_base", recipe("visdial_base", shards, tiny, out=tmp_path, **settings | changes)
        )

    def die_unsaved(task, weights, folder):
        raise OSError(28, "No space left on device")

    launch(max_steps=1)
    launch(max_steps=2, tensorboard=False)
    launch(max_steps=4)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="step-6"):
        patch.setattr(VisDialTask, "save", die_unsaved)
        launch()
    launch()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name, tag in ("log.jsonl", "train/seconds"), ("validation.jsonl", "validation/mrr"):
        logged = [(r["step"], np.float32(r[tag.split("/")[1]])) for r in read_log(tmp_path, name)]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == logged

    monkeypatch.delitem(sys.modules, "torch.utils.tensorboard")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"pip install '\.\[tensorboard\]'"):
        launch()
