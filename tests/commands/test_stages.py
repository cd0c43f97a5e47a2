"""What holds for every method alike: a user's own code, `--init`, export and saved settings."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import helpers, vcr_helpers
from support.pretrain_helpers import vqa_records, write_cc, write_vqa

from vlfast import evaluate, export
from vlfast.arguments import parse_recipe
from vlfast.engine.run_folder import RunFolder
from vlfast.errors import InputError
from vlfast.methods import make_task
from vlfast.models.model import Model
from vlfast.pretrain.settings import CcRecipe, VqaRecipe
from vlfast.train import train
from vlfast.vcr.settings import VcrRecipe
from vlfast.visdial import Ranker
from vlfast.visdial.settings import VisDialRecipe

# A recipe of each method, and the loss that its `loss` gives.
LOSSES = {
    "visdial_base": "nsp",
    "cc_pretrain": "alignment",
    "vqa_pretrain": "answers",
    "vcr_bert": "nsp",
    "tabvcr_answer": "choice",
}
TEXT = replace(helpers.TINY, two_stream=False)


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((), 2.0))

    def forward(self, values):
        return self.gain * values


class Gained:
    def change_model(self, model):
        name = "text_pooler" if isinstance(model, Model) else "output"
        setattr(model, name, torch.nn.Sequential(getattr(model, name), Gain()))


class GainedDialogs(Gained, VisDialRecipe): ...


class GainedCc(Gained, CcRecipe): ...


class GainedVqa(Gained, VqaRecipe): ...


class GainedVcr(Gained, VcrRecipe): ...


def changed(recipe):
    (kind,) = (kind for kind in Gained.__subclasses__() if type(recipe) in kind.__bases__)
    return kind(**vars(recipe))


@pytest.fixture(scope="module")
def data(tmp_path_factory, shards):
    cc, vqa, vcr = map(tmp_path_factory.mktemp, ["cc", "vqa", "vcr"])
    for seed, split in enumerate(["train", "val"]):
        write_cc(cc, split, seed=seed)
        write_vqa(vqa, split, vqa_records(seed=seed))
        vcr_helpers.World(split, 12, seed).write(vcr)
    return {"visdial": shards, "cc": cc, "vqa": vqa, "vcr": vcr, "tabvcr": vcr}


@pytest.fixture
def settings(data, tiny, tmp_path):
    def make(name, **changes):
        folder = changes.pop("data", data[name.partition("_")[0]])
        changes = {"steps": 2, "epochs": None, "out": tmp_path / name} | changes
        if name.startswith("tabvcr"):
            return vcr_helpers.recipe(name, folder, **changes)
        text = name == "vcr_bert" and helpers.write_checkpoint(tmp_path / "text", TEXT)
        return helpers.recipe(name, folder, changes.pop("init", text or tiny), **changes)

    return make


def first_losses(recipe):
    trainer = helpers.updates(recipe)
    batch = trainer.batch(1)
    return dict(zip(batch.names, trainer.accumulate(batch).tolist(), strict=True))


def with_loss(recipe, change):
    class Own(type(recipe)):
        def loss(self, *arguments):
            return change(super().loss(*arguments))

    return Own(**vars(recipe))


def evaluated(run, data, out, **more):
    given = {"checkpoint": (run,), "data": data, "out": out, "device": "cpu"}
    return evaluate.run(evaluate.Evaluation(**given, **more, overwrite=True))


@pytest.mark.parametrize(("name", "loss"), LOSSES.items())
def test_an_own_loss_counts_and_must_be_one_value_an_item(settings, name, loss):
    plain = settings(name)
    before, after = first_losses(plain), first_losses(with_loss(plain, lambda each: 2 * each))
    assert after.pop("own" if "own" in after else loss) == pytest.approx(2 * before.pop(loss))
    assert after == before
    with pytest.raises(InputError, match=r"Own\.loss returned \[\] for"):
        first_losses(with_loss(plain, torch.mean))


@pytest.mark.parametrize("name", LOSSES)
def test_own_code_is_not_captured_unasked(settings, monkeypatch, name):
    monkeypatch.setattr(Model, "capturable", lambda *_: True)
    monkeypatch.setattr("vlfast.vcr.task.use_kernel", lambda *_: True)
    plain = settings(name)
    assert [make_task(one).graphed for one in (plain, with_loss(plain, abs))] == [True, False]


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "vcr_bert"])
def test_a_changed_model_resumes_and_scores_only_with_its_code(settings, tmp_path, name):
    whole = changed(settings(name))
    metrics, parts = train(name, whole), replace(whole, out=tmp_path / "parts")
    train(name, replace(parts, max_steps=1))
    train(name, parts)
    one, two = (load_file(recipe.out / "last/model.safetensors") for recipe in (whole, parts))
    torch.testing.assert_close(two, one, rtol=0, atol=0)
    assert [value != 2 for key, value in one.items() if key.endswith(".1.gain")] == [True]

    out = tmp_path / "scores"
    assert evaluated(whole.out, whole.data, out, recipe=__file__) == pytest.approx(metrics)
    with pytest.raises(InputError, match=f"Gained in {Path(__file__).name}"):
        evaluated(whole.out, whole.data, out)
    with pytest.raises(InputError, match="Gained changed, so the authors' code"):
        export.run(export.Export(checkpoint=whole.out, out=tmp_path / "exported"))


def test_a_changed_model_goes_through_the_stages(settings):
    before = None
    for name in "cc_pretrain", "vqa_pretrain", "visdial_base":
        recipe = changed(settings(name, **{"init": before} if before else {}))
        if before:
            start, saved = make_task(recipe).model, load_file(before / "best/model.safetensors")
            kept = {key: t for key, t in saved.items() if not key.startswith("answer_head.")}
            torch.testing.assert_close({key: start.state_dict()[key] for key in kept}, kept)
            assert hasattr(start, "answer_head") == (name == "vqa_pretrain")
        train(name, recipe)
        before = recipe.out


def test_a_changed_model_is_not_adapted_in_part(settings, tmp_path):
    dialogs = helpers.write_split(tmp_path / "dialogs", "train", source="other")
    questions = vcr_helpers.World("train").write(tmp_path / "questions", features="other")
    for name, other in ("visdial_base", dialogs), ("tabvcr_answer", questions):
        train(name, recipe := changed(settings(name, max_steps=0)))
        with pytest.raises(InputError, match="only as a whole"):
            make_task(replace(recipe, init=recipe.out, data=other, adapt=True))


@pytest.mark.parametrize("name", ["cc_pretrain", "vqa_pretrain", "vcr_bert"])
def test_other_methods_convert_a_shared_model_and_drop_its_head(settings, tmp_path, capsys, name):
    config = replace(TEXT if name == "vcr_bert" else helpers.TINY, inconsistency_head=True)
    init = helpers.write_checkpoint(tmp_path / "shared", config, attention="shared")
    make_task(settings(name, init=init))
    said = capsys.readouterr().err
    assert "from shared to joint attention" in said
    assert "Dropped: inconsistency_head." in said


def test_every_pair_of_stages_chains_and_scores_or_is_refused(settings, data, tmp_path):
    def works(action, *arguments):
        try:
            action(*arguments)
        except InputError:
            return False
        return True

    names = [*LOSSES, "visdial_text_fast", "visdial_dense"]
    two_stream = {"visdial_base", "visdial_dense", "cc_pretrain", "vqa_pretrain"}
    for name in names:
        task = make_task(settings(name))
        task.save(task.model.state_dict(), saved := tmp_path / f"{name}_saved")
        started = {later for later in names if works(make_task, settings(later, init=saved))}
        methods = "visdial", "cc", "vqa", "vcr"
        scored = {one for one in methods if works(evaluated, saved, data[one], tmp_path / one)}
        if name == "tabvcr_answer":
            assert (started, scored) == ({name}, {"vcr"})
            continue
        assert set(names) - started == {"tabvcr_answer", *["vcr_bert"] * (name in two_stream)}
        assert scored == {"visdial", *["cc"] * (name in two_stream), *["vqa"] * ("vqa" in name)}


def test_a_shared_model_is_not_scored_as_joint(data, tmp_path):
    init = helpers.write_checkpoint(tmp_path / "shared", attention="shared")
    with pytest.raises(InputError, match="has shared attention"):
        evaluated(init, data["cc"], tmp_path / "scores")


@pytest.mark.parametrize("name", LOSSES)
def test_another_methods_shards_name_the_command(settings, data, name):
    recipe = settings(name, data=data["vqa" if name == "cc_pretrain" else "cc"])
    with pytest.raises(InputError, match=r"holds (cc|vqa) shards, .* -m vlfast\.shard"):
        make_task(recipe)


@pytest.mark.parametrize("name", ["cc_pretrain", "vqa_pretrain", "vcr_bert"])
def test_every_encoder_is_exported_with_its_tokenizer(settings, tmp_path, name):
    train(name, recipe := settings(name, max_steps=0))
    export.run(export.Export(checkpoint=recipe.out, out=(out := tmp_path / "exported")))
    files = out / "model.pt", out / "model_config.json"
    image = torch.randn(3, 8), torch.rand(3, 5).sort().values
    question = "w1", [], "w2", ["w3", "w4 w5"], image
    ours = Ranker.from_checkpoint(recipe.out, device="cpu")
    theirs = Ranker.from_checkpoint(*files, device="cpu", text_encoder=out)
    assert theirs.rank(*question) == ours.rank(*question)


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe cc_pretrain --clip-norm None",
        "--recipe tabvcr_answer --patience None",
        "--recipe visdial_base --options None --horizon None --images None --data shards",
        "--recipe visdial_text_zero_shot --max-steps None",
    ],
)
def test_a_runs_config_restores_settings_that_were_none(tmp_path, flags):
    name, recipe = parse_recipe(flags.split())
    with RunFolder.open(tmp_path, name, recipe):
        assert parse_recipe(["--config", str(tmp_path / "config.toml")]) == (name, recipe)
