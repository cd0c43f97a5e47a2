"""A run loses nothing when it is copied, stopped or refused, and deletes only its own files."""

import errno
import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support.helpers import read_log, recipe, write_split

from vlfast.analysis.saved import load_scores
from vlfast.arguments import parse_recipe
from vlfast.checkpoint.description import find_checkpoint
from vlfast.engine.loop import Trainer
from vlfast.errors import InputError
from vlfast.train import train
from vlfast.visdial.task import VisDialTask

MERITS = [0.1, 0.3, 0.5, 0.9, 0.2, 0.8, 0.4]  # by step; the run validates the even ones


@pytest.fixture
def launch(shards, tiny, monkeypatch):
    """Trains six steps, whose validations give `merits`."""

    def run(out, merits=MERITS, **changes):
        def start(trainer, task, *arguments):
            begin(trainer, task, *arguments)
            task.validate = lambda: {"mrr": merits[trainer.step], "r1": trainer.step / 10}

        settings = {"data": shards, "steps": 6, "validate_every": 2, "batch_size": 1} | changes
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "__init__", start)
            return train("visdial_base", recipe("visdial_base", init=tiny, out=out, **settings))

    begin = Trainer.__init__
    return run


@pytest.fixture
def no_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    return lambda: monkeypatch.setattr(Path, "symlink_to", refuse)


def step_of(checkpoint):
    return json.loads((checkpoint / "training.json").read_text())["step"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_ends_alike(run, whole):
    for name in "best/model.safetensors", "last/optimizer.safetensors", "metrics.json":
        assert (run / name).read_bytes() == (whole / name).read_bytes()
    assert [r["loss"] for r in read_log(run)] == [r["loss"] for r in read_log(whole)]
    assert names(run / "checkpoints") == names(whole / "checkpoints")


def damage(run, how):
    """What copying does to `last` and `best`."""
    for link in [run / "best"] + [run / "last"] * (how != "no best"):
        target = link.readlink()
        link.unlink()
        if how in ("followed", "only followed"):
            shutil.copytree(run / target, link)
        elif how == "text":
            link.write_text(str(target))
    if how == "only followed":
        shutil.rmtree(run / "checkpoints")


@pytest.mark.parametrize("how", ["no links", "no best", "followed", "only followed", "text"])
def test_a_copied_run_resumes_whole(launch, tmp_path, capsys, how):
    whole, run = tmp_path / "whole", tmp_path / "run"
    launch(whole)
    launch(run, max_steps=4)
    damage(run, how)
    meant = [step_of(find_checkpoint(path)) for path in (run, run / "best", run / "last")]
    assert meant == [2, 2, 4]
    launch(run)
    assert "after step 4 of 6" in capsys.readouterr().err
    assert_ends_alike(run, whole)
    assert step_of(run / "best") == 2 and names(run) == names(whole)


@pytest.mark.parametrize("how", ["no links", "followed"])
def test_a_copied_run_of_format_1_resumes_whole(format_1, how):
    run = Path("runs/visdial_dense")
    best = (run / "best/model.safetensors").read_bytes()
    damage(run, how)
    assert load_scores(run).metrics() == pytest.approx(
        json.loads((run / "metrics.json").read_text())
    )
    flags = json.loads(Path("commands.json").read_text())["visdial_dense"]
    train(*parse_recipe([*flags, "--max-steps", "3"]))
    assert (step_of(run / "last"), step_of(run / "best")) == (3, 1)
    assert (run / "best/model.safetensors").read_bytes() == best


def test_a_run_needs_no_links(launch, no_links, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    launch(whole)
    no_links()
    launch(run, max_steps=3)
    assert step_of(run / "best") == 3 and (run / "last/metrics.json").exists()
    (run / "last/notes.txt").write_text("mine")
    launch(run)
    (notes,) = run.rglob("notes.txt")
    shutil.rmtree(notes.parent)
    assert_ends_alike(run, whole)
    assert contents(run / "last") == contents(whole / "last")


@pytest.mark.parametrize("lost", ["checkpoints", "last/optimizer.safetensors"])
def test_a_run_without_its_last_checkpoint_is_left_alone(launch, tmp_path, lost):
    launch(tmp_path, max_steps=4)
    shutil.rmtree(tmp_path / lost) if lost == "checkpoints" else (tmp_path / lost).unlink()
    before = contents(tmp_path)
    with pytest.raises(InputError, match="not its last checkpoint"):
        launch(tmp_path)
    assert contents(tmp_path) == before


def test_a_refused_resume_changes_no_file(launch, tmp_path):
    run, other = tmp_path / "run", write_split(tmp_path / "other", "train", seed=9)
    launch(run, max_steps=3)
    before = contents(run)
    for changes in {"data": other}, {"lr": 0.5}, {"data": tmp_path / "absent"}, {"device": "tpu"}:
        with pytest.raises(InputError):
            launch(run, workers=1, **changes)
        assert contents(run) == before
    os.truncate(run / "last/optimizer.safetensors", 100)
    with pytest.raises(InputError, match=r"optimizer\.safetensors is cut short"):
        launch(run)


def test_a_users_files_stay(launch, tmp_path):
    launch(tmp_path, max_steps=1)
    kept = shutil.copytree(tmp_path / "last", tmp_path / "checkpoints/step-1-keep")
    before = contents(kept)
    places = "last/scores/metrics.json", "best/notes.txt", "checkpoints/step-4/model.safetensors"
    places += "tensorboard/events.out.tfevents.1.theirs", "checkpoints/step-9", "last.new"
    for place in places:
        (tmp_path / place).parent.mkdir(exist_ok=True)
        (tmp_path / place).write_text(place)
    launch(tmp_path, tensorboard=True)
    assert contents(kept) == before
    assert {place.encode() for place in places} <= set(contents(tmp_path).values())
    assert names(tmp_path / "checkpoints/step-1") == ["notes.txt", "scores"]


@pytest.mark.parametrize("seed", range(4))
def test_stopping_never_changes_how_a_run_ends(launch, tmp_path, seed):
    rng, whole, run = random.Random(seed), tmp_path / "whole", tmp_path / "run"
    merits = [rng.choice([0.1, 0.2, 0.3]) + step % 2 for step in range(7)]
    changes = {"merits": merits, "validate_start": seed % 2 == 0}
    launch(whole, **changes)
    for stop in sorted(rng.sample(range(6), 4)):
        metrics = launch(run, max_steps=stop, **changes)
        if stop % 2:  # while it is stopped, its last step counts
            assert step_of(run / "best") == stop and metrics["mrr"] == merits[stop]
    launch(run, **changes)
    assert_ends_alike(run, whole)


def test_a_finetuning_run_says_what_it_gained(launch, tmp_path, capsys):
    launch(tmp_path / "gains")
    said = capsys.readouterr().err
    assert "best/ is step 2 of 6: mrr 0.5000, from 0.1000 at the start (+0.4000)." in said
    assert "r1 +0.2000" in said

    assert launch(tmp_path / "loses", merits=[1.0, *MERITS[1:]])["mrr"] == 1
    assert "step 0 of 6: mrr 1.0000. That is the starting model" in capsys.readouterr().err


def test_a_run_that_saved_no_update_may_start_again(launch, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    launch(whole)
    with pytest.raises(InputError, match="not finite"):
        launch(run, lr=1e30, weight_decay=0.0, validate_every=6)
    launch(run)
    assert_ends_alike(run, whole)

    launch(tmp_path / "validated", max_steps=0)  # whose result is the validation
    with pytest.raises(InputError, match="other settings"):
        launch(tmp_path / "validated", lr=0.5)


def test_a_terminal_that_hangs_up_leaves_the_run_saved(shards, tiny, tmp_path):
    flags = f"--recipe visdial_base --batch-size 1 --data {shards} --init {tiny} --out {tmp_path}"
    command = [sys.executable, "-m", "vlfast.train", *flags.split(), "--no-validate-start"]
    terminal, inside = pty.openpty()
    heeded = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=inside, stderr=inside, preexec_fn=heeded) as process:
        os.close(inside)
        log = tmp_path / "log.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
    assert process.returncode and step_of(tmp_path / "last") == read_log(tmp_path)[-1]["step"]


def test_under_nohup_a_hang_up_is_ignored(launch, tmp_path, monkeypatch):
    losses = VisDialTask.losses
    monkeypatch.setattr(
        VisDialTask, "losses", lambda *given: signal.raise_signal(signal.SIGHUP) or losses(*given)
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        launch(tmp_path)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert step_of(tmp_path / "last") == 6
