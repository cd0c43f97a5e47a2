"""Commands replace only what vlfast wrote, and a folder holds one evaluation."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.score_files import made_up, saved

from vlfast import export, report
from vlfast.analysis.folder import NAMES, RECORD
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run

RUNS = {"visdial": "visdial_base", "vcr": "tabvcr_answer"}
RUNS |= {"cc": "cc_pretrain", "vqa": "vqa_pretrain"}
FOREIGN, OTHER = "is not a file that vlfast can tell it wrote", "other models, data or settings"
OUT = Path("out")

pytestmark = pytest.mark.usefixtures("format_1")


def evaluate(method, out=OUT, **changes):
    given = {"checkpoint": (Path("runs", RUNS[method], "last"),), "data": Path("data", method)}
    return run(Evaluation(**given | changes, out=out, device="cpu"))


def joined(*seeds, out=OUT, **settings):
    folders = (saved(Path(f"model{seed}"), made_up(seed)) for seed in seeds)
    return run(Evaluation(scores=tuple(folders), out=out, **settings))


def content(folder=OUT):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def refused(message, command, folder=OUT):
    before = content(folder)
    with pytest.raises(InputError, match=message):
        command()
    assert content(folder) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("method", RUNS)
def test_a_users_metrics_are_never_replaced(method, overwrite):
    OUT.mkdir()
    (OUT / "metrics.json").write_text('{"mrr": 0.5}')
    refused(f"metrics.json {FOREIGN}", lambda: evaluate(method, overwrite=overwrite))


def test_a_refusal_comes_before_the_scoring(monkeypatch):
    joined(0)
    monkeypatch.delattr("vlfast.visdial.evaluation.score_rounds")
    refused(OTHER, lambda: evaluate("visdial"))


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_the_user_changed_or_added_stays(name, recorded):
    joined(0, 1, sweep=True)
    if not recorded:
        (OUT / RECORD).unlink()
    (OUT / name).write_text('{"mine": 1}')
    refused(FOREIGN, lambda: joined(0, 1, sweep=True, overwrite=True))


def test_other_files_are_left_alone():
    OUT.mkdir()
    mine = dict.fromkeys(("sweep.json", "scores.npz.new", "notes.txt"), b'{"method": "grid"}')
    for name, text in mine.items():
        (OUT / name).write_bytes(text)
    joined(0)
    joined(1, overwrite=True)
    report.run(report.Report(runs=(OUT,), out=OUT / "page.html"))
    assert mine.items() <= content().items()


@pytest.mark.parametrize("recorded", [True, False])
def test_a_submission_outlives_an_evaluation_on_val(shards, tiny, recorded):
    given = {"checkpoint": (tiny,), "data": shards}
    evaluate("visdial", **given, split="test")
    if not recorded:
        (OUT / RECORD).unlink()
    refused(OTHER, lambda: evaluate("visdial", **given))
    assert evaluate("visdial", **given, split="test") == {}


def test_the_same_folders_with_another_splits_scores_are_another_evaluation():
    settings = Evaluation(scores=(saved(Path("a"), made_up(labelled=False)),), out=OUT)
    run(settings)
    saved(Path("a"), made_up(dialogs=20))
    refused(OTHER, lambda: run(settings))


def test_overwrite_leaves_nothing_of_the_earlier_evaluation():
    joined(0, 1, sweep=True)
    for method in "vcr", "vqa", "cc", "visdial":
        refused(OTHER, lambda method=method: evaluate(method))
        evaluate(method, overwrite=True)
        evaluate(method, Path(method))
        assert content() == content(Path(method))


def test_a_command_may_be_repeated_once_its_model_has_changed_or_its_files_have_moved(monkeypatch):
    joined(0, 1, sweep=True)
    before = content()
    joined(0, 1)
    assert content() == before
    saved(Path("model1"), made_up(5))
    again = {"scores": (Path("model0/scores.npz").absolute(), Path("model1"))}
    run(Evaluation(**again, out=OUT))
    assert "sweep.json" not in content() and content()["ranks.json"] != before["ranks.json"]

    joined(0, 1, out=shutil.copytree(OUT, Path("deeper/out")))
    monkeypatch.chdir(shutil.copytree(".", "../moved", symlinks=True))
    joined(0, 1)
    refused(OTHER, lambda: joined(0, 1, weights=(1, 3)))
    refused(OTHER, lambda: joined(0, 2))


@pytest.mark.parametrize("method", RUNS)
def test_the_first_releases_evaluation_may_be_repeated_and_no_other_replaces_it(method):
    out = Path("scores", RUNS[method])
    refused(f"{OTHER}|{FOREIGN}", lambda: evaluate(method, out, split="train"), out)
    if method == "visdial":
        refused(OTHER, lambda: evaluate(method, out, checkpoint=(Path("runs/visdial_fast"),)), out)
    metrics = evaluate(method, out)
    assert json.loads((out / "metrics.json").read_text()) == metrics and (out / RECORD).exists()


@pytest.mark.parametrize("step", range(9))
def test_a_failure_at_any_step_leaves_one_evaluation_and_can_be_repeated(monkeypatch, step):
    joined(0, 1, sweep=True)
    joined(2, out=Path("expected"))
    old, new, calls = content(), content(Path("expected")), itertools.count()

    def failing(call):
        def wrapper(path, *arguments):
            if Path(path).parent == OUT and next(calls) == step:
                raise OSError(errno.EIO, "failed")
            return call(path, *arguments)

        return wrapper

    with monkeypatch.context() as patch, pytest.raises(OSError, match="failed"):
        for name in "replace", "unlink":
            patch.setattr(os, name, failing(getattr(os, name)))
        joined(2, overwrite=True)
    assert content().items() <= old.items() or content().items() <= new.items()
    joined(2, overwrite=True)
    assert content() == new


def test_ranks_in_the_folder_are_scored_and_kept(shards, tiny):
    metrics = evaluate("visdial", checkpoint=(tiny,), data=shards)
    before, mine = content(), Path("mine")
    mine.mkdir()
    shutil.copy(OUT / "ranks.json", mine)
    for out in OUT, mine, mine:
        given = {"ranks": out / "ranks.json", "dialogs": shards / "files/val/dialogs.json"}
        assert run(Evaluation(**given, out=out))["mrr"] == pytest.approx(metrics["mrr"])
    assert content() == before and content(mine)["ranks.json"] == before["ranks.json"]
    assert np.load(mine / "scores.npz")["only_ranks"]


def test_a_report_replaces_only_a_report_and_only_when_complete(monkeypatch):
    def write():
        report.run(report.Report(runs=(Path("runs/cc_pretrain"),), out=page))

    def full(_):
        raise OSError(errno.ENOSPC, "full")

    page = OUT / "index.html"
    write()
    whole = page.read_bytes()
    for mine in b"<html>mine</html>", whole.replace(b"</h1>", b", with my notes</h1>"):
        page.write_bytes(mine)
        refused("not a report of vlfast's", write)
    for ours in whole.partition(report.SEAL)[0], whole:  # as the first release wrote it, and now
        page.write_bytes(ours)
        write()
    before = page.stat().st_ino, content()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="full"):
        write()
    assert (page.stat().st_ino, content()) == before and len(list(OUT.iterdir())) == 1


@pytest.mark.parametrize("name", ["model_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_an_export_replaces_no_file(tiny, name):
    OUT.mkdir()
    (OUT / name).write_text("{}")
    settings = export.Export(checkpoint=tiny, out=OUT)
    refused(f"{name} would be replaced", lambda: export.run(settings))
    (OUT / name).unlink()
    export.run(settings)
    (OUT / "model.pt").unlink()  # as after a failure
    export.run(settings)
    assert (OUT / "model.pt").exists()
