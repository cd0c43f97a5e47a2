"""What all commands promise: quick help, and errors without a traceback."""

import subprocess
import sys

import pytest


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
