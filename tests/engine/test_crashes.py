"""Runs that are killed, or whose saves fail, lose nothing."""

import json
import os
import random
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from support.helpers import read_log, recipe
from support.processes import CONTEXT

from vlfast.engine import run_folder
from vlfast.errors import InputError
from vlfast.train import train
from vlfast.visdial.task import VisDialTask


def settings(shards, tiny, out, steps=12):
    changes = {"lr": 1e-2, "warmup": 2, "validate_every": 3, "save_minutes": 0, "val_dialogs": 2}
    return recipe("visdial_base", shards, tiny, out=out, steps=steps, **changes)


def train_until(run, moment, links):
    """Dies by SIGKILL at the given line that the engine executes in a save, or outside one."""
    torch.set_num_threads(1)
    in_save, remaining = moment
    if not links:
        patch.object(Path, "symlink_to", side_effect=PermissionError).start()

    def trace(frame, event, _):
        nonlocal remaining
        if "vlfast/engine" not in frame.f_code.co_filename:
            return None
        if event == "line" and threading.current_thread().name.startswith("vlfast-save") == in_save:
            remaining -= 1
            if remaining == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return trace

    if remaining:
        threading.settrace(trace)
        sys.settrace(trace)
    train("visdial_base", run)


@pytest.mark.parametrize(("links", "kills"), [(True, 16), (False, 8)])
def test_kill_9_at_any_moment_changes_no_bit(shards, tiny, tmp_path, links, kills):
    def launch(out, moment=(False, 0)):
        process = CONTEXT.Process(
            target=train_until, args=(settings(shards, tiny, out, 4 * kills), moment, links)
        )
        process.start()
        process.join()
        return process.exitcode

    whole, parts = tmp_path / "whole", tmp_path / "parts"
    rng, steps = random.Random(0), set()
    for kill in range(kills):
        moment = (True, rng.randint(1, 1200)) if kill % 2 else (False, rng.randint(1, 8000))
        assert launch(parts, moment) == -signal.SIGKILL
        if (parts / "last").exists():
            steps.add(json.loads((parts / "last/training.json").read_text())["step"])
    assert len(steps) > kills // 3  # the kills were spread over the run
    assert launch(parts) == launch(whole) == 0

    for file in "last/model.safetensors", "last/optimizer.safetensors", "best/model.safetensors":
        torch.testing.assert_close(load_file(parts / file), load_file(whole / file), rtol=0, atol=0)
    for name in "log.jsonl", "validation.jsonl":
        logs = [
            [record | {"seconds": 0} for record in read_log(run, name)] for run in (parts, whole)
        ]
        assert logs[0] == logs[1]
    assert (parts / "metrics.json").read_text() == (whole / "metrics.json").read_text()


def test_training_goes_on_during_a_save_and_does_not_alter_it(shards, tiny, tmp_path, monkeypatch):
    stepped, saved = threading.Event(), {}
    losses, save = VisDialTask.losses, VisDialTask.save
    calls = []

    def counted_losses(task, batch):
        calls.append(None)
        if len(calls) == 2:
            stepped.set()
        return losses(task, batch)

    def late_save(task, weights, folder):
        assert folder.name == "step-0" or stepped.wait(60)
        save(task, weights, folder)
        saved[folder.name] = weights

    train("visdial_base", settings(shards, tiny, tmp_path / "one", steps=1))
    monkeypatch.setattr(VisDialTask, "losses", counted_losses)
    monkeypatch.setattr(VisDialTask, "save", late_save)
    train("visdial_base", settings(shards, tiny, tmp_path / "three", steps=3))
    expected = load_file(tmp_path / "one/last/model.safetensors")
    torch.testing.assert_close(saved["step-1"], expected, rtol=0, atol=0)


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(
    shards, tiny, tmp_path, monkeypatch
):
    save_file = run_folder.save_file

    def fill_up(tensors, path):
        if path.parent.name == "step-5":
            raise OSError(28, "No space left on device")
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"step-5.*No space"):
        patch.setattr(run_folder, "save_file", fill_up)
        train("visdial_base", settings(shards, tiny, tmp_path))
    assert (tmp_path / "last").resolve().name == "step-4"
    train("visdial_base", settings(shards, tiny, tmp_path))
    assert [record["step"] for record in read_log(tmp_path)] == list(range(1, 13))


def test_a_signal_during_validation_waits_for_the_save(shards, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(VisDialTask, "validate", lambda task: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train("visdial_base", replace(settings(shards, tiny, tmp_path), validate_start=False))
    assert (tmp_path / "last").resolve().name == "step-3"
