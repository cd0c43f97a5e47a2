"""What the first release wrote still opens, gives the same scores and resumes."""

import json
from pathlib import Path

import numpy as np
import pytest

from vlfast import report
from vlfast.analysis.saved import load_scores
from vlfast.data.verify import verify_splits
from vlfast.evaluate import Evaluation, run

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
