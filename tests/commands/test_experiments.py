"""Users' own recipes: their losses and models, resuming, reloading and refusals."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file
from support import processes
from support.fused import Rerun, sized
from support.helpers import OPTIONS, gradients, read_log, updates, write_checkpoint

from vlfast import evaluate
from vlfast.arguments import parse_recipe
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.model import Model
from vlfast.train import train
from vlfast.visdial import Ranker
from vlfast.visdial.losses import Rounds

EXAMPLES = Path(__file__).parents[2] / "examples"
LISTWISE, DEEP_HEAD = f"{EXAMPLES}/listwise.py:listwise", f"{EXAMPLES}/deep_head.py:deep_head"

HEADER = """
from __future__ import annotations
from dataclasses import dataclass, replace
from pathlib import Path
import torch
from vlfast import recipes
from vlfast.visdial.settings import VisDialRecipe
"""

# It wraps a trained module, freezes another, and has a buffer and a setting that no shape reveals.
WRAPPED = """
Path(__file__).with_suffix(".ran").touch()

class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.randn(2))

    def forward(self, logits):
        return self.factor * self.gain * logits + self.shift

@dataclass(frozen=True, kw_only=True)
class Wrapped(VisDialRecipe):
    factor: float = 1.0

    def change_model(self, model):
        model.match_head = torch.nn.Sequential(model.match_head, Scale(self.factor))
        model.encoder.text_layers[0].requires_grad_(False)

def mine():
    return Wrapped(**vars(recipes.visdial_base()))

def dense():
    return Wrapped(**vars(recipes.visdial_dense()))
"""


@pytest.fixture
def flags(shards, tiny):
    def make(recipe, out, *more):
        common = "--batch-size 4 --steps 4 --lr 1e-2 --warmup 0 --device cpu --workers 1".split()  # noqa: SIM905
        paths = "--recipe", recipe, "--data", shards, "--init", tiny, "--out", out
        return [*common, *map(str, (*paths, *more))]

    return make


def launch(arguments):
    return train(*parse_recipe(arguments))


def write(folder, code, name="mine.py"):
    (folder / name).write_text(HEADER + code)
    return f"{folder / name}:mine"


def weights(run):
    return load_file(run / "last/model.safetensors")


def test_the_listwise_loss_tends_to_one_minus_ndcg():
    _, recipe = parse_recipe(["--recipe", LISTWISE, "--temperature", "1e-6"])
    torch.manual_seed(0)
    rounds = Rounds(torch.randn(5, 9, 2), torch.rand(5, 9) * (torch.arange(5) > 0)[:, None])

    def gain(by):
        ranked = rounds.relevance.gather(1, by.argsort(1, descending=True))
        return ranked @ (1 / torch.arange(2, 11).log2())

    expected = (1 - gain(rounds.scores) / gain(rounds.relevance)).nan_to_num()
    torch.testing.assert_close(recipe.loss(rounds), expected)


def test_the_listwise_example_learns_and_needs_no_file_to_score(flags, tmp_path):
    launch(flags(LISTWISE, tmp_path, "--steps", 12, "--batch-size", 6, "--dropout", 0))
    log = read_log(tmp_path)
    assert [record["loss"] for record in log] == [record["own_loss"] for record in log]
    assert log[-1]["loss"] < 0.8 * log[0]["loss"]
    assert Ranker.from_checkpoint(tmp_path, device="cpu").inputs.attention == "joint"


def test_an_own_loss_is_the_same_however_the_batch_is_split(flags, tmp_path):
    _, recipe = parse_recipe(flags(LISTWISE, tmp_path, "--dropout", 0))
    whole, split = (
        gradients(updates(replace(recipe, max_rows=rows), torch.float64)) for rows in (10_000, 100)
    )
    torch.testing.assert_close(split, whole, atol=1e-10, rtol=1e-8)


@pytest.mark.parametrize("graphs", [False, True])
def test_own_code_sees_no_filler_unless_it_opts_in(flags, tmp_path, monkeypatch, graphs):
    code = f"""
seen = {{}}

class Watch(VisDialRecipe):
    {"graphs = True" if graphs else ""}
    def change_model(self, model):
        model.register_forward_pre_hook(lambda _, inputs: seen.update(text=inputs[0].text))

    def loss(self, rounds):
        seen["logits"] = rounds.logits
        return 2 * super().loss(rounds)

def mine():
    return Watch(**vars(recipes.visdial_fast()))
"""
    monkeypatch.setattr(Model, "capturable", lambda *_: True)
    _, recipe = parse_recipe(flags(write(tmp_path, code), tmp_path, "--dropout", 0))
    task = updates(recipe).task
    (part,) = task.passes(0, task.items[:4])
    own = task.losses(part.batch)["own"]
    seen = recipe.loss.__globals__["seen"]
    assert part.capturable == graphs
    assert (seen["text"].tokens == 0).any() == graphs
    assert seen["logits"].shape == (4, OPTIONS, 2)

    plain = updates(parse_recipe(flags("visdial_fast", tmp_path, "--dropout", 0))[1]).task
    assert plain.graphed
    torch.testing.assert_close(own, 2 * plain.losses(part.batch)["softmax"])


def test_the_listwise_loss_runs_in_graphs(kernel_device, flags, tmp_path, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("vlfast.engine.graphs.Recorder", Rerun)
    init = write_checkpoint(tmp_path, replace(sized(64), two_stream=False), deviation=0.08)
    more = "--init", init, "--device", kernel_device, "--precision", "bf16", "--dropout", 0
    trainer = updates(parse_recipe(flags(LISTWISE, tmp_path, *more, "--batch-size", 1))[1])
    eager, replayed = (gradients(trainer)[1]["match_head.weight"] for _ in range(2))
    assert len(trainer._graphs) == 1
    assert eager.any()
    torch.testing.assert_close(replayed, eager)


def test_a_changed_model_resumes_and_reloads(flags, shards, tiny, tmp_path, monkeypatch, capsys):
    name, whole, parts = write(tmp_path, WRAPPED), tmp_path / "whole", tmp_path / "parts"
    metrics = launch(flags(name, whole, "--factor", 3))
    launch(flags(name, parts, "--factor", 3, "--max-steps", 2))
    with pytest.raises(InputError, match=r"factor was 3\.0 and is now 1\.0"):
        launch(flags(name, parts))
    monkeypatch.chdir(tmp_path)
    launch(flags("mine.py:mine", parts, "--factor", 3))
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)

    before, after = load_file(tiny / "model.safetensors"), weights(whole)
    for key in before.keys() & after.keys():
        assert torch.equal(before[key], after[key]) == key.startswith("encoder.text_layers.0."), key
    assert after["match_head.1.gain"] != 1

    model = load_checkpoint(whole / "last", recipe="mine.py").scoring_model()
    assert model.match_head[1].factor == 3
    torch.testing.assert_close(model.state_dict(), after, rtol=0, atol=0)
    given = {"data": shards, "out": tmp_path / "scores", "recipe": name, "device": "cpu"}
    assert evaluate.run(evaluate.Evaluation(checkpoint=(whole,), **given)) == pytest.approx(metrics)
    assert Ranker.from_checkpoint(whole, recipe="mine.py").model.match_head[1].factor == 3
    assert "differs" not in capsys.readouterr().err

    launch(flags("mine.py:dense", tmp_path / "dense", "--init", whole / "last", "--max-steps", 0))
    torch.testing.assert_close(weights(tmp_path / "dense"), after, rtol=0, atol=0)

    write(tmp_path, WRAPPED + "# edited\n")
    load_checkpoint(whole, recipe=name)
    assert "mine.py differs" in capsys.readouterr().err


def test_a_changed_model_is_refused_without_its_file(flags, tmp_path, monkeypatch):
    (theirs := tmp_path / "theirs").mkdir()
    launch(flags(write(theirs, WRAPPED), tmp_path / "run", "--max-steps", 0))
    run = shutil.copytree(tmp_path / "run", tmp_path / "download")
    for folder in run, run / "best":
        write(folder, WRAPPED)
    monkeypatch.chdir(run)

    with pytest.raises(InputError, match=r"Wrapped in mine\.py.*--recipe mine\.py"):
        Ranker.from_checkpoint(run)
    for other in "visdial_dense", DEEP_HEAD:
        with pytest.raises(InputError, match="a recipe of that class"):
            launch(flags(other, tmp_path / "next", "--init", run))
    with pytest.raises(InputError, match="only --recipe runs a file"):
        parse_recipe(["--config", str(run / "config.toml")])
    assert not list(run.rglob("*.ran"))

    with pytest.raises(InputError, match="no recipe class Wrapped"):
        load_checkpoint(run, recipe=DEEP_HEAD)
    edited = write(tmp_path, WRAPPED.replace("torch.ones(())", "torch.ones(2)"))
    with pytest.raises(InputError, match=r"\n  match_head\.1\.gain "):
        load_checkpoint(run, recipe=edited).scoring_model()
    with pytest.raises(InputError, match="only as a whole"):
        launch(flags(f"{theirs}/mine.py:mine", tmp_path / "next", "--init", run, "--images", False))


def test_added_parameters_have_a_rate_a_decay_and_float32(flags, tmp_path):
    arguments = flags(DEEP_HEAD, tmp_path, "--image-lr", 2, "--precision", "bf16")
    trainer = updates(parse_recipe(arguments)[1])
    assert trainer.task.group("match_head.0.weight") == (2, 0.01)
    assert trainer.task.group("match_head.0.bias") == (2, 0)
    assert trainer.task.model.match_head[0].weight.dtype == torch.float32
    assert gradients(trainer)[1]["match_head.0.weight"].any()


def test_two_ranks_train_what_one_does(flags, tmp_path):
    name = write(tmp_path, WRAPPED)
    launch(flags(name, tmp_path / "one", "--dropout", 0))
    arguments = flags(name, tmp_path / "two", "--dropout", 0)
    processes.succeed(2, tmp_path, processes.command, "train", arguments)
    one, two = ([r["loss"] for r in read_log(tmp_path / run)] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)


def test_settings_of_any_type_are_saved_and_resume(flags, tmp_path):
    code = """
@dataclass(frozen=True, kw_only=True)
class Typed(VisDialRecipe):
    widths: tuple[int | None, ...] = (1, None)
    files: tuple[Path, ...] = (Path("a"),)

def mine():
    return Typed(**vars(recipes.visdial_base()))
"""
    arguments = flags(name := write(tmp_path, code), run := tmp_path / "run", "--max-steps", 0)
    for _ in range(2):
        launch(arguments)
    saved = ["--recipe", name, "--config", str(run / "config.toml")]
    assert vars(parse_recipe(saved)[1]) == vars(parse_recipe(arguments)[1])
    with pytest.raises(InputError, match=r"widths was \[1, 'None'\] and is now \[2\]"):
        launch([*arguments, "--widths", "2"])


def test_a_file_may_only_change_settings(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "capturable", lambda *_: True)
    (tmp_path / "neighbour_of_mine.py").write_text("OPTIONS = 3")
    code = "import neighbour_of_mine as n\ndef mine(): return replace(recipes.visdial_base(), "
    arguments = flags(write(tmp_path, code + "options=n.OPTIONS)"), tmp_path / "run")
    task = updates(parse_recipe(arguments)[1]).task
    assert (task.sampling.options, task.graphed) == (3, True)
    launch([*arguments, "--max-steps", "0"])
    assert "experiment" not in json.loads((tmp_path / "run/best/config.json").read_text())


MINE = "\ndef mine(): return A(**vars(recipes.visdial_base()))"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mine(:", r"not valid Python.*mine\.py, line 8"),
        ("def other(): pass", "functions: other"),
        ("def mine(x): pass", "takes the argument x"),
        ("def mine(): pass", "returned a NoneType"),
        ("class A(VisDialRecipe):\n width: int = 3" + MINE, "needs @dataclass"),
        (
            "class A(VisDialRecipe):\n loss = lambda _, r: r.scores.sum()" + MINE,
            r"\[\] for 4 rounds",
        ),
        (
            "def mine():\n class A(VisDialRecipe): pass\n return A(**vars(recipes.visdial_base()))",
            "top level",
        ),
        (
            "class A(type(recipes.vcr_bert())):\n def change_model(self): pass\n"
            "def mine(): return A(**vars(recipes.vcr_bert()))",
            "never calls",
        ),
    ],
)
def test_mistakes_name_the_remedy(flags, tmp_path, code, message):
    with pytest.raises(InputError, match=message):
        launch(flags(write(tmp_path, code), tmp_path / "run"))


def test_a_missing_file_or_name_is_refused():
    with pytest.raises(InputError, match=r"no Python file absent\.py"):
        parse_recipe(["--recipe", "absent.py:mine"])
    with pytest.raises(InputError, match="functions: listwise"):
        parse_recipe(["--recipe", str(EXAMPLES / "listwise.py")])


def test_a_class_typed_at_a_prompt_is_refused(flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    name, recipe = parse_recipe(flags("visdial_base", tmp_path / "run"))
    typed = type("Typed", (type(recipe),), {"__module__": "__main__"})
    with pytest.raises(InputError, match="Typed is in no file"):
        train(name, typed(**vars(recipe)))
