"""What the first release wrote still opens, gives the same scores and resumes."""

import json
import tomllib
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from support.helpers import read_log

from vlfast import report
from vlfast.analysis.saved import load_scores
from vlfast.arguments import parse_recipe
from vlfast.data.verify import verify_splits
from vlfast.engine.run_config import as_meant
from vlfast.evaluate import Evaluation, run
from vlfast.train import train

RANKING = {"visdial_base": "visdial", "visdial_fast": "visdial", "visdial_dense": "visdial"}
RANKING |= {"tabvcr_answer": "vcr"}
SCORED = RANKING | {"cc_pretrain": "cc", "vqa_pretrain": "vqa"}

pytestmark = pytest.mark.usefixtures("format_1")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("method", ["visdial", "vcr", "cc", "vqa"])
def test_shards_verify(method):
    verify_splits(Path("data", method))


@pytest.mark.parametrize(("name", "method"), SCORED.items())
def test_checkpoints_give_the_same_scores(name, method):
    old, new = Path("scores", name), Path("again")
    given = {"checkpoint": (Path("runs", name, "last"),), "data": Path("data", method)}
    metrics = run(Evaluation(**given, out=new, device="cpu", precision="float32"))
    expected = read(old / "metrics.json")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    if name in RANKING:
        before, after = load_scores(old), load_scores(new)
        assert before.ids() == after.ids()
        for task in before.tasks:
            np.testing.assert_allclose(after.arrays[task], before.arrays[task], atol=1e-5)


@pytest.mark.parametrize("name", RANKING)
def test_saved_scores_give_the_same_metrics_and_a_report(name, monkeypatch):
    for folder in Path("scores", name), Path("runs", name):
        metrics, expected = load_scores(folder).metrics(), read(folder / "metrics.json")
        assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    both = Path("scores", name), Path("runs", name, "last")
    joined, expected = (
        run(Evaluation(scores=both, out=Path("both"))),
        read(both[0] / "metrics.json"),
    )
    assert {key: joined[key] for key in expected} == pytest.approx(expected)

    monkeypatch.setattr("sys.argv", ["report", f"runs/{name}", f"scores/{name}", "--out=a.html"])
    report.main()
    assert name in Path("a.html").read_text()


@pytest.mark.parametrize("name", [*SCORED, "vcr_bert"])
def test_a_stopped_run_ends_as_it_would_have(name):
    flags, out = read("commands.json")[name], Path("runs", name)
    train(*parse_recipe([*flags, "--max-steps", "4"]))  # which saves the settings in today's form
    train(*parse_recipe(flags))
    logs = [read_log(folder) for folder in (out, Path("unbroken", name))]
    assert [r["lr"] for r in logs[0]] == [r["lr"] for r in logs[1]]
    assert [r["loss"] for r in logs[0]] == pytest.approx([r["loss"] for r in logs[1]], rel=1e-4)
    steps = [
        {r["step"] for r in read_log(folder, "validation.jsonl")} | {3, 4}
        for folder in (out, Path("unbroken", name))
    ]
    assert steps[0] == steps[1]


@pytest.mark.parametrize("name", [*SCORED, "vcr_bert"])
def test_every_newer_setting_says_what_older_runs_meant(name):
    """A new setting needs `added`, unless older runs meant None by it."""
    _, recipe = parse_recipe(read("commands.json")[name])
    saved = as_meant(tomllib.loads(Path("runs", name, "config.toml").read_text()), type(recipe))
    assert {field.name for field in fields(recipe)} - set(recipe.may_change) <= saved.keys()
