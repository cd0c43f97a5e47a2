"""docs/reproducing.md: every command reads what an earlier one wrote, and serves a row."""

import re
import subprocess
from pathlib import Path

import pytest

from vlfast.arguments import parse_recipe

PAGE = (Path(__file__).parents[2] / "docs" / "reproducing.md").read_text("utf-8")


@pytest.fixture(scope="module")
def commands():
    """As the shell expands them: the module's name, and its flags."""
    script = 'python() { echo "$*"; }\n' + "".join(re.findall(r"```bash\n(.*?)```", PAGE, re.S))
    lines = subprocess.check_output(["bash", "-euc", script], text=True).splitlines()
    return [(words[1].removeprefix("vlfast."), words[2:]) for words in map(str.split, lines)]


def test_the_dense_rows_have_a_start_and_the_papers_80_options(commands):
    recipes = [parse_recipe(flags)[1] for name, flags in commands if name == "train"]
    dense = [recipe for recipe in recipes if recipe.earlier_stage()]
    assert dense
    assert all(recipe.init and recipe.options == 80 for recipe in dense)


def test_commands_read_what_earlier_ones_wrote_and_every_row_has_its_run(commands):
    written = set()
    for name, flags in commands:
        out = flags[flags.index("--out") + 1]
        assert {flag for flag in flags if flag.startswith(("data/", "runs/"))} - {out} <= written
        assert name == "shard" or out not in written
        written.add(out)
    runs = {out.split("/")[1] for out in written if out.startswith("runs/")}
    assert runs == {*re.findall(r"\| `(\S+)` \|", PAGE), "cc", "vqa"}
