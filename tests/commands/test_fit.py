"""`vlfast.fit`, what a run says of itself, and the dry run."""

import json
import re
import time
import tomllib
from pathlib import Path
from signal import SIGINT, raise_signal

import numpy as np
import pytest
import torch
from support.helpers import read_log

import vlfast
from vlfast import train
from vlfast.arguments import parse_recipe
from vlfast.engine import loop, outline
from vlfast.engine.scoring import estimate_seconds, score_groups
from vlfast.engine.updates import Updates
from vlfast.errors import InputError


@pytest.fixture
def settings(shards, tiny, tmp_path):
    paths = {"data": str(shards), "init": str(tiny), "out": str(tmp_path / "run")}
    return paths | {"steps": 4, "validate_every": 2, "batch_size": 4, "device": "cpu"}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_fit_trains_as_the_command_does(settings, tmp_path, capsys):
    run = vlfast.fit("visdial_base", lr=np.float64(1e-3), **settings)
    said = capsys.readouterr().err
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    flags += ["--recipe=visdial_base", "--lr=1e-3", f"--out={tmp_path / 'command'}"]
    assert run.metrics == train.train(*parse_recipe(flags))
    assert run.metrics == json.loads((run.path / "metrics.json").read_text())
    ours, theirs = (tomllib.loads((p / "config.toml").read_text()) for p in tmp_path.iterdir())
    assert ours | {"out": ""} == theirs | {"out": ""}
    regions = np.ones((1, 8)), [[0, 0, 1, 1, 1]]
    assert len(run.ranker().rank("w1", [], "w2", ["w3", "w4"], regions)) == 2

    count = sum(parameter.numel() for parameter in run.ranker().model.parameters())
    validations = len(read_log(run.path, "validation.jsonl"))
    for line in (
        r"Device: cpu \(\d+ threads?\), computing in float32\.",
        rf"Parameters: {count:,}\.",
        r"Items: 18, in batches of 4, for (0\.8|1) epochs\.",
        r"Updates: 4 in all, \d of warm-up, 2 between validations\.",
        r"Schedule: linear, with a peak rate of 0\.001",
        rf"Validations: {validations}, which choose best/ by",
    ):
        assert re.search(line, said), line


def test_fit_starts_its_ranks(settings, capfd):
    run = vlfast.fit("visdial_base", gpus=2, **settings)
    assert "the first of 2 ranks" in capfd.readouterr().err
    assert run.metrics == json.loads((run.path / "best/metrics.json").read_text())


def test_an_interrupted_fit_saves_its_step_and_resumes(settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        apply = Updates.apply
        patch.setattr(Updates, "apply", lambda *one: raise_signal(SIGINT) or apply(*one))
        vlfast.fit("visdial_base", **settings)
    assert json.loads(Path(settings["out"], "last/training.json").read_text())["step"] == 1
    assert [one["step"] for one in read_log(vlfast.fit("visdial_base", **settings).path)] == [
        1,
        2,
        3,
        4,
    ]


def test_the_progress_line_has_the_main_loss_and_the_rate(settings, monkeypatch, capsys):
    monkeypatch.setattr(loop, "LOG_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", "120")
    last = read_log(vlfast.fit("visdial_base", **settings).path)[-1]
    assert last["loss"] > last["nsp_loss"] + 0.1
    assert f"nsp loss {last['nsp_loss']:.3f} lr {last['lr']:.2g}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batchsize": 2}, "Did you mean batch_size"),
        ({"lr": "fast"}, "lr = 'fast' is not valid"),
        ({"batch_size": 0}, "must be at least 1"),
        ({"init": "https://me:secret@example.com/x"}, "^(?!.*secret).*may hold credentials"),
    ],
)
def test_bad_settings_raise_input_errors(settings, change, message):
    with pytest.raises(InputError, match=message):
        vlfast.fit("visdial_base", **settings | change)


def test_a_dry_run_changes_no_file(settings, tmp_path, monkeypatch, capsys):
    found = vlfast.fit("visdial_base", dry_run=True, **settings).metrics
    assert not any(tmp_path.iterdir())
    validations = int(re.search(r"Validations: (\d+)", capsys.readouterr().err)[1])
    total = 4 * found["update_seconds"] + validations * found["validation_seconds"]
    assert found["total_seconds"] == pytest.approx(total)
    assert min(found.values()) > 0

    vlfast.fit("visdial_base", max_steps=1, **settings)
    before = files(tmp_path)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    monkeypatch.setattr("sys.argv", ["train", "--dry-run", "--recipe=visdial_base", *flags])
    train.main()
    assert "The 3 to come would take about" in capsys.readouterr().err
    assert files(tmp_path) == before


def test_a_dry_run_of_the_demo_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(outline, "TRIAL_SECONDS", 0.0)
    assert vlfast.fit("visdial_text_fast", dry_run=True, device="cpu").metrics["total_seconds"]
    assert not any(tmp_path.iterdir())


def test_a_long_validation_is_estimated_from_its_start(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def score(group):
        clock[0] += len(group)
        return torch.zeros(len(group))

    def validate():
        return score_groups([range(2)] * 50, list, score, torch.device("cpu"), 1, "score", "items")

    assert estimate_seconds(validate, 5) == 100
    assert clock == [6]
    assert len(validate()) == 100
