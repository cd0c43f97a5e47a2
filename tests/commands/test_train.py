"""The train command: settings, the run folder, stopping and resuming."""

import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from safetensors.torch import load_file
from support.helpers import VISDIAL_RECIPES, read_log, write_split
from support.training import assert_same_run, launch
from support.training import flags as flags

from vlfast.arguments import parse_recipe
from vlfast.engine.run_folder import RunFolder
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.recipes import RECIPES
from vlfast.visdial import Ranker
from vlfast.visdial.task import VisDialTask


@pytest.mark.parametrize("name", VISDIAL_RECIPES)
def test_every_recipe_leaves_a_run_folder(flags, shards, tmp_path, name):
    out = tmp_path / "run"
    metrics = launch(flags(out, name=name))
    assert [record["step"] for record in read_log(out)] == list(range(1, 9))
    assert json.loads((out / "metrics.json").read_text()) == metrics

    select = RECIPES[name]().select
    validations = read_log(out, "validation.jsonl")
    assert [record["step"] for record in validations] == [0, 3, 6, 8]
    assert metrics[select] == max(record[select] for record in validations)
    for checkpoint, expected in ("best", metrics), ("last", validations[-1]):
        again = run(
            Evaluation(
                checkpoint=(out / checkpoint,), data=shards, out=tmp_path / checkpoint, device="cpu"
            )
        )
        assert again == pytest.approx({key: expected[key] for key in again})
    assert len(list((out / "checkpoints").iterdir())) <= 2
    assert parse_recipe(["--config", str(out / "config.toml")]) == parse_recipe(
        flags(out, name=name)
    )


def test_stopping_and_resuming_changes_no_bit(flags, shards, tmp_path):
    launch(flags(tmp_path / "whole"))
    launch(flags(tmp_path / "parts", "--max-steps", 0))
    launch(flags(tmp_path / "parts", "--max-steps", 4))
    with (tmp_path / "parts" / "log.jsonl").open("a") as log:
        log.write('{"step": 5, "loss": 1.0}\n{"step": 6, "lo')  # as if killed
    moved = shutil.copytree(tmp_path / "parts", tmp_path / "moved")  # follows the links
    data = shutil.copytree(shards, tmp_path / "data")
    for _ in range(2):
        launch(flags(moved, "--workers", 1, "--data", data))
        assert_same_run(moved, tmp_path / "whole")


def test_a_crash_in_validation_loses_no_step(flags, tmp_path, monkeypatch):
    launch(flags(tmp_path / "whole", "--no-validate-start"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(VisDialTask, "validate", lambda self: 1 / 0)
        launch(flags(tmp_path / "parts", "--no-validate-start"))
    assert json.loads((tmp_path / "parts/last/training.json").read_text())["step"] == 3
    launch(flags(tmp_path / "parts"))
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert read_log(tmp_path / "parts", "validation.jsonl") == read_log(
        tmp_path / "whole", "validation.jsonl"
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_exits_with_a_failure(flags, tmp_path, number):
    arguments = flags(tmp_path, "--steps", 100_000, "--validate-every", 100_000)
    command = [sys.executable, "-m", "vlfast.train", *arguments]
    heeded = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # even if pytest has nohup
    with subprocess.Popen(command, preexec_fn=heeded) as process:
        log = tmp_path / "log.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        process.send_signal(number)
    assert process.returncode == 128 + number
    step = json.loads((tmp_path / "last/training.json").read_text())["step"]
    assert step == read_log(tmp_path)[-1]["step"]


def test_another_run_is_refused(flags, tmp_path):
    out = tmp_path / "run"
    launch(flags(out, "--max-steps", 1))
    with pytest.raises(InputError, match=r"lr was 0\.01 and is now 0\.5"):
        launch(flags(out, "--lr", 0.5))
    with pytest.raises(InputError, match="other data"):
        launch(flags(out, "--data", write_split(tmp_path / "other", "train", seed=9)))
    with RunFolder.open(out, *parse_recipe(flags(out))), pytest.raises(InputError, match="Another"):
        launch(flags(out))
    assert len(read_log(out)) == 1


def test_a_users_folder_is_not_overwritten(flags, tmp_path):
    (tmp_path / "config.toml").write_text("lr = 0.1  # mine\n")
    with pytest.raises(InputError, match=r"overwrite its config\.toml"):
        launch(flags(tmp_path))
    assert "mine" in (tmp_path / "config.toml").read_text()


def test_a_diverging_run_stops_and_keeps_finite_checkpoints(flags, tmp_path):
    with pytest.raises(InputError, match="not finite at step 2"):
        launch(flags(tmp_path, "--lr", 1e30, "--weight-decay", 0, "--save-minutes", 0))
    assert [record["step"] for record in read_log(tmp_path)] == [1]
    assert all(w.isfinite().all() for w in load_file(tmp_path / "last/model.safetensors").values())


def test_dense_tuning_follows_its_init(flags, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    launch(flags(first, "--max-steps", 1, "--history-rounds", 1, name="visdial_text_fast"))
    launch(flags(second, "--max-steps", 1, "--init", first / "best", name="visdial_dense"))
    ranker = Ranker.from_checkpoint(second / "best", device="cpu")
    assert (ranker.inputs.attention, ranker.inputs.history_rounds) == ("shared", 1)
    assert not ranker.model.config.two_stream


def test_without_val_best_follows_last(flags, tmp_path, capsys):
    data, out = write_split(tmp_path / "data", "train"), tmp_path / "run"
    assert launch(flags(out, "--data", data)) == {}
    assert (out / "best").resolve() == (out / "last").resolve()
    assert "no val split" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--recipe", "visdial_dense", "--init", "None"], "--init RUN/best"),
        (["--recipe", "visdail"], "no recipe 'visdail'.*visdial_base"),
        (["--train-split", "test"], "no true answers"),
        (["--val-split", "dev"], "no split 'dev'"),
        (["--init", "absent"], "no checkpoint at absent"),
        (["--device", "tpu"], "cpu, cuda or cuda:N"),
    ],
)
def test_bad_settings_name_the_remedy(flags, tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        launch(flags(tmp_path, *more))


def test_flags_override_a_file_which_overrides_the_recipe(tmp_path):
    path = tmp_path / "mine.toml"
    text = (
        'data = "données"\r\n\r\nlr = 3e-4\r\nbatch-size = 7\r\nepochs = 2\r\noptions = "None"\r\n'
    )
    path.write_text(text, "utf-8-sig", newline="")
    _, recipe = parse_recipe(["--recipe", "visdial_base", "--config", str(path), "--lr", "1"])
    assert (recipe.lr, recipe.batch_size, recipe.data.name) == (1, 7, "données")
    assert (recipe.steps, recipe.epochs, recipe.options, recipe.warmup) == (None, 2, None, "5%")

    for text, message in ("batch_sise = 1", "Did you mean batch_size"), ('lr = "x"', "lr = 'x'"):
        path.write_text(text)
        with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
            parse_recipe(["--recipe", "visdial_base", "--config", str(path)])
