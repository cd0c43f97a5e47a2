"""The VCR variants on a ResNet: their sizes, what they train, and their checkpoints."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.distributed import three_updates
from support.fused import Rerun
from support.helpers import gradients, read_log, updates
from support.processes import results
from support.vcr_helpers import World

from vlfast import export
from vlfast.arguments import parse_recipe
from vlfast.engine import graphs
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.ops import dispatch
from vlfast.recipes import RECIPES
from vlfast.train import train
from vlfast.vcr.checkpoint import load_checkpoint, new_model
from vlfast.vcr.cnn import demo
from vlfast.vcr.cnn.config import COCO
from vlfast.vcr.provenance import require_match
from vlfast.vcr.released import released_state
from vlfast.vcr.scoring import score_items
from vlfast.vcr.start import blank_config

EXACT = {"dropout": 0.0, "object_dropout": 0.0}
WITH_CNN = ["tabvcr_finetune_answer", "r2c_detbn_rationale", "r2c_cnn_answer"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with patch.object(demo, "IMAGES", {"train": 4, "val": 2}):
        return demo.write_demo(tmp_path_factory.mktemp("pictures"), 50)


def recipe(name, world, **changes):
    data, resnet = world
    settings = RECIPES[name]()
    how = {"batch_size": 4, "device": "cpu", "workers": 1, "lr": 1e-2, "data": data}
    how |= {"object_width": 5, "hidden": 7, "mlp_width": 9}
    return replace(settings, **how | {"resnet_weights": settings.cnn and str(resnet)} | changes)


@pytest.mark.parametrize(
    ("name", "changes", "millions"),
    [
        ("r2c_cnn", {}, 26.8),
        ("r2c_detbn", {}, 26.8),
        ("r2cpp", {}, 11.7),
        ("r2cpp", {"resnet": 101}, 11.7),
        ("r2c", {}, 11.5),
        ("tabvcr_base", {}, 4.9),
        ("tabvcr_base", {"resnet": 101}, 4.9),
        ("tabvcr", {"new_tags": False}, 4.7),
        ("tabvcr", {}, 4.7),
        ("tabvcr", {"shared_encoder": False}, 7.9),
        ("tabvcr_base", {"downsample": False}, 7.0),
        ("tabvcr_finetune", {}, 19.9),
        ("tabvcr_finetune", {"resnet": 101, "layer4_rate": 0.125}, 19.9),
    ],
)
def test_trainable_parameters_are_the_papers(name, changes, millions):
    for task in "answer", "rationale":
        with torch.device("meta"):
            model = new_model(blank_config(replace(RECIPES[f"{name}_{task}"](), **changes)))
        assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == millions


def test_finetune_starts_from_the_frozen_features(world):
    task = make_task(recipe("tabvcr_finetune_answer", world))
    batch = task.cnn_reader.batch(np.array([7, 19, 5, 4, 7]))
    assert len(batch.scenes.pixels) == 3  # the questions on one image share its pass
    with torch.no_grad():
        computed = task.cnn_reader.inputs(task.model.eval(), batch)[0].objects
    stored = task.reader.inputs(batch.words).objects.float()
    assert torch.cdist(computed, stored).argmin(1).tolist() == (
        torch.cdist(stored, stored).argmin(1).tolist()
    )
    assert F.cosine_similarity(computed, stored).min() > 0.99  # the JPEG is all that differs


@pytest.mark.parametrize("name", WITH_CNN)
def test_a_step_trains_layer4_at_its_rate_and_never_the_trunk(world, name):
    trainer = updates(recipe(name, world, layer4_rate=0.25))
    model = trainer.task.model
    before = {key: value.clone() for key, value in model.state_dict().items()}
    trainer.apply(trainer.batch(1))
    moved = {key: (value - before[key]).abs().max() for key, value in model.state_dict().items()}
    # Adam's first step moves a weight by its rate.
    assert moved["cnn.after_roi_align.0.1.conv2.weight"] == pytest.approx(0.25e-2, rel=1e-2)
    assert moved["downsample.weight"] == pytest.approx(1e-2, rel=1e-2)
    assert moved["cnn.after_roi_align.0.0.bn1.running_mean"] > 0
    trunk = {key.rpartition(".")[2] for key in moved if "backbone" in key and moved[key]}
    statistics = {"running_mean", "running_var", "num_batches_tracked"}
    assert trunk == (statistics if "detbn" in name else set())
    assert bool(moved["predictor.weight"]) == ("r2c" in name)
    if "r2c" in name:
        assert moved["cnn.mask_upsample.weight"] > 0 < moved["cnn.object_embed.weight"]


@pytest.mark.parametrize("name", WITH_CNN)
def test_only_plain_r2c_scores_by_its_batch(world, monkeypatch, name):
    task = make_task(recipe(name, world))
    together = score_items(task.model.eval(), task.validation, task.recipe)
    small = score_items(task.model, task.validation, replace(task.recipe, max_rows=1500))
    np.testing.assert_allclose(small, together, atol=1e-5)
    monkeypatch.setattr("vlfast.vcr.cnn.batches.SCORED_TOGETHER", 5)
    apart = score_items(task.model, task.validation, task.recipe)
    assert (np.abs(apart - together).max() > 1e-4) == (name == "r2c_cnn_answer")


def test_r2c_sees_each_rows_mask_and_class(world):
    task = make_task(recipe("r2c_cnn_answer", world))
    (part,) = task.passes(0, np.array([4, 1]))  # all four people, and then the second alone
    batch, whole = part.batch, [True, *[False] * 4, True, False]
    assert batch.classes.tolist() == [0, 1, 1, 1, 1, 0, 1]
    assert batch.scenes.masks[batch.order].flatten(1).bool().all(1).tolist() == whole
    assert batch.scenes.boxes[batch.order][[2, 6], :2].tolist() == [[0, 48], [1, 48]]
    assert part.counts == {"choice": 2, "class": 7}
    assert (len(COCO), COCO.index("diningtable"), COCO[-1]) == (80, 60, "toothbrush")

    task.model.eval()
    features = task.cnn_reader.inputs(task.model, batch)[1]
    expected = F.cross_entropy(task.model.predictor(features), batch.classes)
    torch.testing.assert_close(task.losses(batch)["class"] / 7, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_auxiliary_loss_ignores_filler_and_new_tags_in_graphs(world, monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def steps(device):
        how = {"device": device, "precision": "float32", "new_tags": True}
        trainer = updates(recipe("r2cpp_answer", world, **EXACT | how))
        return [gradients(trainer, step) for step in range(1, 6)], len(trainer._graphs)

    eager, _ = steps("cpu")
    assert eager[0][1]["predictor.weight"].any()
    monkeypatch.setattr("vlfast.vcr.task.use_kernel", lambda *_: True)
    if device == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)
    with dispatch.kernels("fused"):
        replayed, captured = steps(device)
    assert captured
    torch.testing.assert_close(replayed, eager, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", WITH_CNN)
def test_cuda_follows_the_cpu(world, monkeypatch, tmp_path, name):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def outcome(device, precision):
        trainer = updates(recipe(name, world, device=device, precision=precision, **EXACT))
        task = trainer.task
        scores = score_items(task.model.eval(), task.validation, task.recipe)
        losses, grads = gradients(trainer)
        flat = torch.cat([grads[key].flatten() for key in sorted(grads)])  # bf16 reorders them
        return torch.from_numpy(scores), losses, flat

    cases = ("cpu", "float32"), ("cpu", "bf16"), ("cuda", "float32"), ("cuda", "bf16")
    for exact, *others in zip(*(outcome(*case) for case in cases), strict=True):
        rounding, single, lowered = ((other - exact).norm() / exact.norm() for other in others)
        assert single < 1e-2
        assert lowered < 3 * rounding + 0.05
    settings = recipe(name, world, device="cuda", out=tmp_path, max_steps=2)
    assert train(name, settings)


@pytest.mark.parametrize("name", WITH_CNN)
def test_runs_resume_exactly_and_evaluate(world, tmp_path, name):
    def fit(out, steps):
        return train(name, recipe(name, world, out=tmp_path / out, max_steps=steps))

    def state(out):
        losses = [line["loss"] for line in read_log(tmp_path / out)]
        return losses, load_file(tmp_path / out / "last/model.safetensors")

    metrics = fit("whole", 2)
    fit("parts", 1)
    fit("parts", 2)
    torch.testing.assert_close(state("parts"), state("whole"), atol=0, rtol=0)
    how = {"data": world[0], "out": tmp_path / "scores", "device": "cpu"}
    assert run(Evaluation(checkpoint=(tmp_path / "whole",), **how)) == metrics

    # As a released file, whose variant has to be read from its tensors.
    ours = load_checkpoint(tmp_path / "whole")
    keys = released_state(ours.weights, config := ours.config)
    below = {key.split(".")[1] for key in keys if key.startswith("detector.")}
    assert below - {"mask_upsample", "object_embed"} == {
        *("backbone", "after_roi_align", "obj_downsample", "regularizing_predictor")
    }
    export.run(export.Export(checkpoint=tmp_path / "whole", out=tmp_path))
    released = load_checkpoint(tmp_path / "best.th")
    assert released.config == config
    assert (released.feature_source, released.new_tags) == ("768x384 image", False)


@pytest.mark.parametrize(
    ("name", "norm"), [("r2c_cnn_answer", "fixed"), ("tabvcr_finetune_answer", "batch")]
)
def test_a_file_that_would_score_differently_is_not_exported(world, tmp_path, name, norm):
    task = make_task(recipe(name, world, trunk_norm=norm))
    task.save(task.model.state_dict(), tmp_path / "ours")
    with pytest.raises(InputError, match=f"has --trunk-norm {norm}, but its best.th"):
        export.run(export.Export(checkpoint=tmp_path / "ours", out=tmp_path))
    assert not (tmp_path / "best.th").exists()


def test_ranks_make_the_updates_of_one_process(world, tmp_path):
    sizes = {"r2c_detbn_answer": 3, "r2c_cnn_answer": 1}  # uneven shares, and an idle rank
    recipes = [recipe(name, world, batch_size=size, **EXACT) for name, size in sizes.items()]
    first, other = results(2, tmp_path, three_updates, recipes)
    torch.testing.assert_close(other, first, atol=0, rtol=0)
    torch.testing.assert_close(first, three_updates(recipes), atol=1e-7, rtol=1e-7)


def test_mismatches_are_refused(world, tmp_path):
    released = World("train").write(tmp_path / "released")
    base, r2c = tmp_path / "base", tmp_path / "r2c"
    for name, out in ("tabvcr_base_answer", base), ("r2c_cnn_answer", r2c):
        train(name, recipe(name, world, out=out, max_steps=0))
    for name, changes, message in [
        ("tabvcr_base_answer", {"data": released}, "visual-genome features, but .* ResNet-50's"),
        ("tabvcr_base_answer", {"resnet": 101}, "resnet50-.* reads a ResNet-101's"),
        ("tabvcr_base_answer", {"masks": True}, "Set --layer4-rate"),
        ("r2cpp_answer", {"data": released, "resnet": None}, "object 'w1', but .* COCO's"),
        ("r2cpp_answer", {"init": r2c}, "it holds a CNN"),
        ("r2c_cnn_answer", {"data": released}, "holds no images"),
        ("r2c_cnn_answer", {"resnet": 101}, "is a ResNet-50, but --resnet is 101"),
        ("r2c_cnn_answer", {"resnet_weights": None}, "with --resnet-weights"),
        ("r2c_cnn_answer", {"new_tags": True}, "--no-new-tags"),
        ("r2c_cnn_answer", {"layer4_rate": 0}, "must be above 0"),
        ("r2c_detbn_answer", {"init": r2c}, "trunk_norm is batch there and tracked here"),
        ("tabvcr_finetune_answer", {"init": base}, "it holds no CNN"),
    ]:
        with pytest.raises(InputError, match=message):
            make_task(recipe(name, world, **changes))

    split, start = (
        make_task(recipe("r2c_cnn_answer", world, init=r2c)).reader.split,
        load_checkpoint(base),
    )
    for changes, message in [
        ({"feature_source": "resnet50-0"}, "has resnet50-0 features"),
        ({"new_tags": True, "detector": "another"}, "came from another"),
    ]:
        with pytest.raises(InputError, match=message):
            require_match(replace(start, **changes), split)


def test_the_demo_learns_from_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "IMAGES", {"train": 100, "val": 20})
    flags = ["--recipe", "tabvcr_base_answer", "--out", str(tmp_path), "--device", "cpu"]
    assert train(*parse_recipe(flags))["q_a"] > 0.6
