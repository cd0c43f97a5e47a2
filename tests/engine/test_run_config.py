"""config.toml says what a run trained with, and a resumed run keeps that."""

import tomllib
from dataclasses import replace

import pytest
from support.helpers import TINY, read_log, write_checkpoint

from vlfast.arguments import parse_recipe
from vlfast.errors import InputError
from vlfast.recipes import RECIPES, visdial_fast
from vlfast.train import train

OWN = """
from dataclasses import replace
from vlfast.recipes import RECIPES

def mine():
    return replace(RECIPES["visdial_fast"](), weight_decay={})
"""


@pytest.fixture
def launch(shards, tiny, tmp_path):
    def run(more, name="visdial_fast"):
        common = f"--data {shards} --init {tiny} --out {tmp_path}/run --batch-size 1 --steps 4"
        train(*parse_recipe(f"--recipe {name} {common} --val-dialogs 1 {more}".split()))
        return tomllib.loads((tmp_path / "run/config.toml").read_text())

    return run


@pytest.mark.parametrize("own", [False, True])
def test_a_changed_default_leaves_a_run_as_it_was(launch, tmp_path, monkeypatch, capsys, own):
    (file := tmp_path / "mine.py").write_text(OWN.format(0.5))
    name = f"{file}:mine" if own else "visdial_fast"
    launch("--max-steps 1", name)
    newer = replace(visdial_fast(), lr=0.25, warmup="75%", clip_norm=2.0)
    monkeypatch.setitem(RECIPES, "visdial_fast", lambda: newer)
    with pytest.raises(InputError, match=r"settings: lr was 0\.0001 and is now 0\.25\. Repeat"):
        launch("--lr 0.25", name)
    config = launch("", name)
    assert (config["lr"], config["warmup"], config.get("clip_norm")) == (1e-4, "10%", None)
    rates = [record["lr"] for record in read_log(tmp_path / "run")]
    assert rates == pytest.approx([1e-4, 2e-4 / 3, 1e-4 / 3, 1e-4 / 6])
    assert "its own settings: clip_norm = None, lr = 0.0001" in capsys.readouterr().err
    if own:
        file.write_text(OWN.format(0.75))
        with pytest.raises(InputError, match=r"weight_decay was 0\.5 and is now 0\.75"):
            launch("", name)


def test_a_flag_need_not_be_repeated_but_may_not_differ(launch, tmp_path):
    launch("--max-steps 1 --seed 3 --heads-only")
    (tmp_path / "mine.toml").write_text("seed = 0")
    for more in "--seed 0", "--seed 4", f"--config {tmp_path}/mine.toml":
        with pytest.raises(InputError, match="seed was 3"):
            launch(more)
    with pytest.raises(InputError, match="recipe was visdial_fast and is now visdial_base"):
        launch("", "visdial_base")
    with pytest.raises(InputError, match="is no demo"):
        train(*parse_recipe(["--recipe", "visdial_fast", "--out", str(tmp_path / "run")]))
    config = launch("--max-steps 2")
    assert (config["seed"], config["heads_only"]) == (3, True)


def test_the_config_names_what_init_decided(launch, tmp_path):
    text = replace(TINY, two_stream=False)
    init = write_checkpoint(tmp_path / "init", text, attention="shared", history_rounds=2)
    for more in "--images None --text-encoder other", "--attention shared", "":
        config = launch(f"--init {init} --max-steps 1 {more}", "visdial_dense")
        assert "text_encoder" not in config
        decided = config["attention"], config["images"], config["history_rounds"]
        assert decided == ("shared", False, 2)
    with pytest.raises(InputError, match="attention was shared and is now joint"):
        launch(f"--init {init} --attention joint", "visdial_dense")

    # A new run from this file follows its own --init, except where the file was edited.
    path = tmp_path / "next.toml"
    saved = (tmp_path / "run/config.toml").read_text()
    path.write_text(saved.replace("history_rounds = 2", "history_rounds = 5", 1))
    _, recipe = parse_recipe(["--config", str(path), "--out", str(tmp_path / "next")])
    assert (recipe.max_length, recipe.history_rounds) == (None, 5)


@pytest.mark.parametrize("more", ["", "--text-encoder other"])
def test_a_demo_resumes_though_its_config_names_no_text_encoder(tmp_path, monkeypatch, more):
    monkeypatch.setattr("vlfast.visdial.demo.DIALOGS", {"train": 4, "val": 1})
    for steps in 1, 2:
        flags = f"--recipe visdial_fast --out {tmp_path} --max-steps {steps} {more}"
        train(*parse_recipe(flags.split()))
    assert [record["step"] for record in read_log(tmp_path)] == [1, 2]
    assert "text_encoder" not in tomllib.loads((tmp_path / "config.toml").read_text())
