"""docs/reproducing.md: every command parses, reads what an earlier one wrote, and serves a row."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tyro

from vlfast import evaluate, report, shard
from vlfast.arguments import parse_recipe

PAGE = (Path(__file__).parents[1] / "docs" / "reproducing.md").read_text("utf-8")


@pytest.fixture(scope="module")
def commands():
    """As the shell expands them: the module's name, and its flags."""
    script = 'python() { echo "$*"; }\n' + "".join(re.findall(r"```bash\n(.*?)```", PAGE, re.S))
    lines = subprocess.check_output(["bash", "-euc", script], text=True).splitlines()
    return [(words[1].removeprefix("vlfast."), words[2:]) for words in map(str.split, lines)]


def test_every_command_parses(commands, monkeypatch):
    for name in "visdial", "vcr", "cc", "vqa":
        monkeypatch.setattr(shard, name, functools.wraps(getattr(shard, name))(lambda *_, **__: 0))
    assert {name for name, _ in commands} == {"shard", "train", "evaluate", "report"}
    for name, flags in commands:
        if name == "train":
            recipe = parse_recipe(flags)[1]
            assert recipe.init or not recipe.earlier_stage()
            assert getattr(recipe, "objective", None) != "dense" or recipe.options == 80
        elif name == "shard":
            monkeypatch.setattr(sys, "argv", [name, *flags])
            shard.main()
        else:
            tyro.cli(evaluate.Evaluation if name == "evaluate" else report.Report, args=flags)


def test_commands_read_what_earlier_ones_wrote_and_every_row_has_its_run(commands):
    written = set()
    for name, flags in commands:
        out = flags[flags.index("--out") + 1]
        assert {flag for flag in flags if flag.startswith(("data/", "runs/"))} - {out} <= written
        assert name == "shard" or out not in written
        written.add(out)
    runs = {out.split("/")[1] for out in written if out.startswith("runs/")}
    assert runs == {*re.findall(r"\| `(\S+)` \|", PAGE), "cc", "vqa"}
