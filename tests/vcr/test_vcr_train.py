"""VCR's batches, recipes, checkpoints and demo."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.fused import Rerun
from support.helpers import gradients, read_log, updates
from support.helpers import recipe as visdial_recipe
from support.vcr_helpers import SMALL, World, recipe, write_released

from vlfast.arguments import parse_recipe
from vlfast.engine import graphs
from vlfast.engine.loader import to_device
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.ops import dispatch
from vlfast.train import train
from vlfast.vcr.checkpoint import load_checkpoint

VARIANTS = [
    ("tabvcr_answer", {}),
    ("tabvcr_rationale", {"new_tags": False, "shared_encoder": False, "downsample": False}),
    ("r2c_rationale", {"new_tags": True}),
]
EXACT = {"dropout": 0.0, "object_dropout": 0.0}


@pytest.fixture(scope="module")
def world():
    return World("train")


@pytest.fixture(scope="module")
def data(world, tmp_path_factory):
    folder = world.write(tmp_path_factory.mktemp("vcr"))
    World("val", seed=1).write(folder)
    return World("test", 2, seed=2).write(folder)


@pytest.fixture
def graphed(monkeypatch):
    """Makes tasks bucket their batches as they do for CUDA graphs."""
    return lambda: monkeypatch.setattr("vlfast.vcr.task.use_kernel", lambda *_: True)


def fit(name, data, out, **changes):
    return train(name, recipe(name, data, out=out, **changes))


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
@pytest.mark.parametrize("bucketed", [False, True])
def test_resident_and_streamed_batches_are_the_questions(
    world, data, graphed, name, variant, bucketed
):
    if bucketed:
        graphed()
    items, seen = np.array([20, 3, 3, 11, 0]), []
    for resident in "always", "never":
        task = make_task(recipe(name, data, resident=resident, **variant))
        (part,) = task.passes(0, items)
        assert (part.batch.embeddings is None) == (resident == "always")
        assert part.capturable == bucketed
        inputs = task.reader.inputs(part.batch)
        words = [(inputs.embeddings[t.words], inputs.objects[t.tags]) for t in inputs.texts]
        seen.append((words, task.model.eval()(inputs)))
    torch.testing.assert_close(*seen, atol=0, rtol=0)

    subtask, tagged = task.recipe.subtask, task.recipe.new_tags
    expected = [world.score(task.model, subtask, item, new_tags=tagged) for item in items]
    torch.testing.assert_close(seen[0][1], torch.cat(expected))
    labels = [getattr(world.questions[item], f"{subtask}_label") for item in items]
    assert part.batch.labels.tolist() == labels


def test_shards_stay_resident_only_if_they_fit(data, monkeypatch, capsys):
    reader = make_task(recipe("tabvcr_answer", data)).reader
    assert reader.resident_bytes == sum(flat.nbytes for flat in reader._resident)
    monkeypatch.setattr("vlfast.vcr.task.spare_bytes", lambda _: reader.resident_bytes - 1)
    assert not make_task(recipe("tabvcr_answer", data)).reader.resident
    assert "each batch is read" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_a_step_reads_nothing_from_the_device(data, graphed, monkeypatch, name, variant):
    graphed()
    monkeypatch.setattr(dispatch, "use_kernel", lambda op, *_: op == "lstm")
    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
    task, meta = make_task(recipe(name, data, resident="never", **variant)), torch.device("meta")
    task.model.to(meta)
    loss = task.losses(to_device(task.passes(0, np.arange(6))[0].batch, meta))["choice"]
    assert all(grad.is_meta for grad in torch.autograd.grad(loss, list(task.model.parameters())))


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_graphs_follow_the_eager_steps(data, graphed, monkeypatch, name, variant, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    resident = "never" if variant else "always"

    def steps(device):
        how = {"device": device, "precision": "float32", "resident": resident}
        trainer = updates(recipe(name, data, **EXACT | variant | how))
        results = [gradients(trainer, step) for step in range(1, 11)]
        return (results, dict(trainer.task.model.cpu().named_buffers())), len(trainer._graphs)

    eager, captured = steps("cpu")
    assert captured == 0
    graphed()
    if device == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)
    with dispatch.kernels("fused"):
        replayed, captured = steps(device)
    assert 0 < captured < 9  # some graph was replayed on a new batch
    torch.testing.assert_close(replayed, eager, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["tabvcr_rationale", "r2c_rationale"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bf16_stays_near_float32(data, name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    exact = gradients(updates(recipe(name, data, **EXACT)))[0]
    trainer = updates(recipe(name, data, precision="bf16", device=device, **EXACT))
    with dispatch.kernels("fused"):
        loss, grads = gradients(trainer)
    assert 0 < (loss - exact).abs() < 2**-7 * exact
    assert all(grad.isfinite().all() for grad in grads.values())


def test_a_batch_is_never_split(data):
    whole, small = (updates(recipe("tabvcr_answer", data, max_rows=n)) for n in (None, 1))
    torch.testing.assert_close(gradients(small), gradients(whole), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["tabvcr_answer", "r2c_rationale"])
def test_resuming_is_exact_with_dropout(data, tmp_path, name):
    how = {"epochs": 5, "patience": None}
    fit(name, data, tmp_path / "whole", **how)
    fit(name, data, tmp_path / "parts", max_steps=7, **how)
    fit(name, data, tmp_path / "parts", resident="never", **how)

    def results(run):
        log = [(line["loss"], line["lr"]) for line in read_log(run)]
        files = (run / "last" / f"{part}.safetensors" for part in ("model", "optimizer"))
        return log, *map(load_file, files)

    whole = results(tmp_path / "whole")
    torch.testing.assert_close(results(tmp_path / "parts"), whole, atol=0, rtol=0)
    assert len(whole[0]) == 20
    if name == "tabvcr_answer":
        assert whole[1]["query_BN.0.num_batches_tracked"] == 20


def test_a_stalled_run_halves_its_rate_and_stops(data, tmp_path, monkeypatch):
    monkeypatch.setattr("vlfast.vcr.task.VcrTask.validate", lambda _: {"q_a": 0.5})
    fit("tabvcr_answer", data, tmp_path)
    assert [line["lr"] for line in read_log(tmp_path)] == [1e-2] * 12 + [5e-3] * 8
    assert (tmp_path / "best").resolve().name == "step-4"


@pytest.mark.parametrize(
    ("sources", "message", "reset"),
    [
        ({"features": "mine"}, "mine features", ["downsample.bias", "downsample.weight"]),
        (
            {"embeddings": "mine"},
            "mine embeddings",
            ["encoder.lstm.weight_ih_l0", "encoder.lstm.weight_ih_l0_reverse"],
        ),
    ],
)
def test_other_sources_are_refused_or_adapted(tmp_path, sources, message, reset):
    other = World("train").write(tmp_path / "other", **sources)
    released = write_released(tmp_path / "best.th", seed=5)
    settings = recipe("tabvcr_answer", other, init=released)
    with pytest.raises(InputError, match=f"{message}.*--adapt"):
        make_task(settings)
    with pytest.raises(InputError, match=message):
        run(Evaluation(checkpoint=(released,), data=other, split="train", out=tmp_path / "out"))
    after = make_task(replace(settings, adapt=True)).model.state_dict()
    before = load_checkpoint(released).weights
    assert sorted(name for name in before if not torch.equal(before[name], after[name])) == reset


@pytest.mark.parametrize(("name", "variant"), [*VARIANTS, ("r2c_answer", {"downsample": False})])
def test_adapting_takes_other_widths(data, tmp_path, name, variant):
    fit(name, data, tmp_path / "run", max_steps=0, **variant)
    for width in "feature_width", "embedding_width":
        wider = replace(SMALL, **{width: 12})
        other = World("train", config=wider).write(tmp_path / width)
        task = make_task(recipe(name, other, init=tmp_path / "run", adapt=True, **variant))
        assert getattr(task.model.config, width) == 12


def test_init_refuses_another_task_or_variant(data, tmp_path):
    fit("tabvcr_answer", data, tmp_path, max_steps=1)
    saved = json.loads((tmp_path / "best/config.json").read_text())
    assert (saved["format_version"], saved["task"], saved["new_tags"]) == (1, "answer", True)
    for name, changes, message in [
        ("tabvcr_rationale", {}, "subtask is answer there"),
        ("tabvcr_answer", {"new_tags": False}, "new_tags is True there"),
        ("tabvcr_answer", {"downsample": False, "adapt": True}, "downsample is True there"),
        ("r2c_answer", {"hidden": 8}, "head is tabvcr there and r2c here; hidden is 7"),
    ]:
        with pytest.raises(InputError, match=message):
            make_task(recipe(name, data, init=tmp_path, **changes))
    task = make_task(recipe("tabvcr_rationale", data, init=tmp_path, adapt=True, hidden=None))
    torch.testing.assert_close(task.model.state_dict(), load_checkpoint(tmp_path).weights)

    (tmp_path / "best/config.json").write_text(json.dumps(saved | {"format_version": 2}))
    with pytest.raises(InputError, match="format 2"):
        load_checkpoint(tmp_path)


def test_unsuitable_shards(data, shards, tiny, tmp_path):
    no_val = World("train").write(tmp_path / "no_val", new_tags=False)
    text = World("train").write(tmp_path / "text", embeddings=None)
    unvalidated = {"schedule": "linear", "patience": None, "max_steps": 1}
    for folder, changes, message in [
        (shards, {}, "holds visdial shards"),
        (no_val, {}, "has no split 'val', but the plateau"),
        (no_val, {"schedule": "linear"}, "--patience None"),
        (no_val, unvalidated, "has no new tags"),
        (text, unvalidated, "has no word embeddings"),
        (data, {"val_split": "test"}, "has no labels"),
        (data, {"init": tiny}, "not a TAB-VCR or R2C checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            fit("tabvcr_answer", folder, tmp_path / "run", **changes)
    assert fit("tabvcr_answer", no_val, tmp_path / "run", new_tags=False, **unvalidated) == {}
    with pytest.raises(InputError, match="holds vcr shards"):
        make_task(visdial_recipe("visdial_base", data, tiny))


def test_the_demo_learns_untagged_nouns_from_new_tags(tmp_path, capsys, monkeypatch):
    def demo(name, out, *flags):
        return train(*parse_recipe(["--recipe", name, "--out", str(tmp_path / out), *flags]))

    def by_type(out):
        run(Evaluation(checkpoint=(tmp_path / out,), data=data, out=tmp_path / "scores" / out))
        types = json.loads((tmp_path / "scores" / out / "analysis.json").read_text())["answer"]
        return {name: row["accuracy"] for name, row in types["question_types"].items()}

    assert demo("tabvcr_answer", "with")["q_a"] > 0.8
    assert "this is the demo" in capsys.readouterr().err
    data = tmp_path / "with/demo/data"
    monkeypatch.setattr("vlfast.vcr.demo.write_demo", lambda _: data)  # saves writing it again
    demo("tabvcr_answer", "without", "--no-new-tags")
    tagged, untagged = by_type("with"), by_type("without")
    assert min(tagged["what"], tagged["how"], untagged["how"]) > 0.9
    assert untagged["what"] < 0.4

    for name in "tabvcr_rationale", "r2c_answer", "r2c_rationale":
        assert demo(name, name, "--max-steps", "2")


@pytest.mark.parametrize("key", ["new_tags", "embedding_source", "model"])
def test_a_description_that_lacks_a_key_is_refused(data, tmp_path, key):
    task = make_task(recipe("tabvcr_answer", data))
    task.save(task.model.state_dict(), tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["method"] == "vcr"
    del saved[key]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=r"config\.json: .* Copy the checkpoint again"):
        load_checkpoint(tmp_path)
