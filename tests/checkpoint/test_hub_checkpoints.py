"""Checkpoints by their names on the hub, from a cache with no network, and their model cards."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from support.asking import TEXT_ONLY
from support.helpers import TINY, random_model, write_checkpoint

import vlfast
from vlfast import evaluate, export
from vlfast.checkpoint.description import find_checkpoint, is_on_hub
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_any
from vlfast.visdial import Ranker

COMMITS = {"main": "a" * 40, "v1.0": "b" * 40, "text": "c" * 40, "empty": "d" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = tmp_path / "cache/models--someone--model"
    (model / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        (model / "refs" / revision).write_text(commit)
        config = TEXT_ONLY if revision == "text" else TINY
        write_checkpoint(model / "snapshots" / commit, config, seed=seed)
    (model / "snapshots" / COMMITS["empty"] / "config.json").write_text("{}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("ending", "seed"), [("", 0), ("@v1.0", 1), (f"@{'b' * 40}", 1)])
def test_a_name_gives_that_revisions_weights(hub, ending, seed):
    ranker = Ranker.from_checkpoint(f"someone/model{ending}", device="cpu")
    torch.testing.assert_close(ranker.model.state_dict(), random_model(seed=seed).state_dict())


def test_every_command_takes_a_name(hub, shards, tmp_path):
    name = "someone/model@v1.0"
    run = vlfast.fit("visdial_base", data=shards, init=name, out="run", max_steps=0, device="cpu")
    given = {"checkpoint": (Path(name),), "data": shards, "device": "cpu"}
    metrics = evaluate.run(evaluate.Evaluation(out=tmp_path / "scores", **given))
    assert metrics["mrr"] == pytest.approx(run.metrics["mrr"])
    export.run(export.Export(checkpoint=given["checkpoint"][0], out=tmp_path / "released"))
    assert (tmp_path / "released/model.pt").is_file()
    assert load_any("someone/model@text", "--bert").source.endswith(COMMITS["text"])


def test_what_is_no_checkpoint_is_refused(hub):
    with pytest.raises(InputError, match="someone/model@v2 is not a folder, and could not be"):
        Ranker.from_checkpoint("someone/model@v2")
    with pytest.raises(InputError, match="hub is not a vlfast checkpoint"):
        Ranker.from_checkpoint("someone/model@empty")


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    for path in "runs/a", "a/best", "a/b/c", "/a/b", "../a", "a", "a/model.pt", "cache/typo":
        assert not is_on_hub(path), path
    write_checkpoint(tmp_path / "someone/model")
    assert find_checkpoint(Path("someone/model")) == Path("someone/model")


def test_a_card_names_no_path_and_an_edited_one_is_kept(shards, tiny, tmp_path):
    given = {"data": shards, "init": tiny, "out": tmp_path, "steps": 3, "batch_size": 2}
    given |= {"device": "cpu", "validate_every": 3, "validate_start": False}
    vlfast.fit("visdial_base", max_steps=1, **given)
    card = ModelCard.load(path := (tmp_path / "last/README.md").resolve())
    assert card.data.library_name == "vlfast"
    assert "| Attention mode | `joint` |" in card.text
    assert str(tmp_path.parent) not in card.text

    path.write_text("My model.")
    vlfast.fit("visdial_base", max_steps=2, **given)
    vlfast.fit("visdial_base", **given)
    assert [one.read_text() for one in path.parent.iterdir()] == ["My model."]
    assert sorted(one.name for one in path.parents[1].iterdir()) == ["step-1", "step-3"]
