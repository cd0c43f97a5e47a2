"""What all commands promise: quick help, and errors without a traceback."""

import subprocess
import sys

import pytest

from vlfast.arguments import parse_recipe
from vlfast.console import run_command
from vlfast.train import train


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("command", ["train", "evaluate", "export", "report", "shard"])
def test_help_imports_no_torch(command):
    result = python("-X", "importtime", "-m", f"vlfast.{command}", "--help")
    assert result.returncode == 0
    assert "usage" in result.stdout
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --recipe visdial_dense --data shards", "--init RUN/best"),
        ("train --recipe visdial_base --config absent.toml", "absent.toml"),
        ("train --recipe visdial_base --max-stpes 3", "--max-stpes"),
        ("train --recipe visdial_base --epochs -1", "--epochs must be at least 1"),
        ("train --recipe visdial_base --lr nan", "--lr must be"),
        ("evaluate --ranks absent.json --dialogs absent.json --out unused", "absent.json"),
        ("evaluate --out unused", "either --checkpoint"),
    ],
)
def test_bad_input_ends_in_a_message(arguments, message):
    command, *flags = arguments.split()
    result = python("-m", f"vlfast.{command}", *flags)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "train --recipe visdial_base --dta https://user:hunter2@127.0.0.1/a",
        "train --recipe visdial_base --seed http://127.0.0.1/a?signature=hunter2",
        "train --recipe visdial_base --data --dta=https://user:hunter2@127.0.0.1/a",
        "evaluate --out unused --dat=https://user:hunter2@127.0.0.1/a",
        "evaluate --out unused --scores https://user:hunter2@127.0.0.1/a",
        "export --checkpoint a --out unused --data https://user:hunter2@127.0.0.1/a",
        "report a --out unused.html --data=https://user:hunter2@127.0.0.1/a",
        "shard cc --data https://user:hunter2@127.0.0.1/a",
    ],
)
def test_a_misplaced_address_is_not_repeated(arguments):
    command, *flags = arguments.split()
    result = python("-m", f"vlfast.{command}", *flags)
    assert result.returncode != 0
    assert f"Argument {len(flags)} is an address" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize("joint", [" ", "="])
def test_data_takes_an_address_with_credentials(joint, monkeypatch):
    data = f"--data{joint}https://user:hunter2@127.0.0.1/a".split()
    monkeypatch.setattr(sys, "argv", ["train", "--recipe", "visdial_dense", *data])
    with pytest.raises(SystemExit, match="--init RUN/best"):  # a later check, which needs no server
        run_command(lambda: train(*parse_recipe(sys.argv[1:])))


def test_sharding_imports_no_torch(golden, tmp_path):
    (tmp_path / "vocab.txt").write_text("[CLS]\n[SEP]\n[MASK]\n[UNK]\n")
    flags = "--dialogs", golden / "dialogs_val.json", "--text-encoder", tmp_path, "--split", "val"
    result = python("-X", "importtime", "-m", "vlfast.shard", "visdial", *flags, "--out", tmp_path)
    assert result.returncode == 0
    assert " torch\n" not in result.stderr
