"""Gradients and updates: splitting, groups, schedules and the non-finite gate."""

import json

import pytest
import torch
from support.helpers import OPTIONS, VISDIAL_RECIPES, gradients, recipe, updates, write_split

from vlfast.engine.loader import map_tensors
from vlfast.engine.optimizer import Adam
from vlfast.engine.task import Group
from vlfast.visdial import Ranker

MODES = [(name, None) for name in VISDIAL_RECIPES] + [("visdial_dense", "shared")]


def mode(attention):
    return {"attention": attention} if attention else {}


@pytest.mark.parametrize(("name", "attention"), MODES)
def test_a_split_batch_gives_the_unsplit_gradient(shards, tiny, name, attention):
    results, shapes, anchors = [], set(), []
    for max_rows in 10_000, 500, 100, 30:
        settings = recipe(name, shards, tiny, dropout=0.0, max_rows=max_rows, **mode(attention))
        trainer = updates(settings, torch.float64)
        anchors.append(trainer.task._anchor)
        trainer.task._anchor = anchors[0]  # scored in float32, where rounding follows the passes
        shapes.add(tuple(1 + len(part.pieces) for part in trainer.batch(1).passes))
        results.append(gradients(trainer))
    assert (1,) in shapes
    assert any(max(shape) > 1 for shape in shapes)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=1e-10, rtol=1e-8)


@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_a_split_rounds_gradient_is_right_with_dropout(shards, tiny, attention):
    settings = recipe("visdial_fast", shards, tiny, attention=attention, dropout=0.3, max_rows=45)
    trainer = updates(settings, torch.float64)
    assert all(part.pieces for part in trainer.batch(1).passes)
    gradients_ = gradients(trainer)[1]
    weights = trainer.optimizer.weights()
    direction = {name: torch.randn_like(weight) for name, weight in weights.items()}

    def loss_after(distance):  # the step's seed fixes the dropout masks
        for name, weight in weights.items():
            weight += distance * direction[name]
        return gradients(trainer)[0].sum().item()

    slope = (loss_after(1e-7) - loss_after(-2e-7)) / 2e-7
    expected = sum((gradients_[name] * direction[name]).sum().item() for name in weights)
    assert slope == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("max_rows", [10_000, 30])
def test_the_dense_rate_counts_updates(shards, tiny, max_rows):
    changes = {"steps": 2000, "max_rows": max_rows, "weight_decay": 0.0}
    trainer = updates(recipe("visdial_dense", shards, tiny, **changes))
    assert trainer.rate(1e-4, 1000) == 1e-4
    before = trainer.optimizer.weights()["match_head.weight"].clone()
    trainer.apply(trainer.batch(1000))
    moved = (trainer.optimizer.weights()["match_head.weight"] - before).abs().max()
    # From zero moments, m / sqrt(v) is 0.1 / sqrt(0.001).
    assert moved.item() == pytest.approx(1e-4 * (1 - 0.999**1000) ** 0.5 * 10**0.5, rel=0.01)


def test_the_fast_schedule_spans_its_epochs(shards, tiny):
    trainer = updates(recipe("visdial_fast", shards, tiny, epochs=25))
    assert trainer.length == 100
    rates = [trainer.rate(1.0, step) for step in (1, 10, 55, 100)]
    assert rates == pytest.approx([0.1, 1.0, 0.5, 0.5 / 90])


@pytest.mark.parametrize("name", ["visdial_dense", "visdial_dense_nsp", "visdial_fast"])
def test_losses_are_those_of_the_scores_in_file_order(shards, tiny, name):
    """Ties the sampled order of options, and their relevance, back to the user's files."""
    rates = {"token_mask_rate": 0.0, "region_mask_rate": 0.0, "dropout": 0.0}
    settings = recipe(
        name, shards, tiny, attention="joint", batch_size=99, dense_score="difference", **rates
    )
    trainer = updates(settings)
    files, reader = shards / "files" / "train", trainer.task.reader
    data = json.loads((files / "dialogs.json").read_text())["data"]
    dense = json.loads((files / "dense.json").read_text())
    ranker = Ranker.from_checkpoint(tiny, device="cpu")

    expected = []
    for sample, (dialog, labels) in enumerate(zip(data["dialogs"], dense, strict=True)):
        image = [reader.split.read(sample, member) for member in ("features", "boxes")]
        turns = [
            (data["questions"][t["question"]], data["answers"][t["answer"]])
            for t in dialog["dialog"]
        ]
        for index, turn in enumerate(dialog["dialog"]):
            options = [data["answers"][option] for option in turn["answer_options"]]
            ranked = dict(
                ranker.rank(dialog["caption"], turns[:index], turns[index][0], options, image)
            )
            scores = torch.tensor([ranked[option] for option in options])
            true = torch.arange(OPTIONS) == turn["gt_index"]
            if name == "visdial_fast":
                expected.append(-scores.log_softmax(0)[true].sum())
            elif index + 1 == labels["round_id"]:
                target = torch.tensor(labels["relevance"]).softmax(0)
                nsp = torch.nn.functional.binary_cross_entropy_with_logits(scores, true.float())
                divergence = (target * (target.log() - scores.log_softmax(0))).sum()
                expected.append(divergence + settings.nsp_weight * nsp)
    mean = torch.stack(expected).mean().item()
    assert gradients(trainer)[0].sum().item() == pytest.approx(mean, rel=1e-4)


def test_groups_follow_the_released_names(shards, tiny):
    group = updates(recipe("visdial_base", shards, tiny, lr=1.0, image_lr=2.0)).task.group
    assert group("encoder.text_layers.0.qkv.weight") == (1.0, 0.01)
    assert group("encoder.text_layers.0.attended.norm.weight") == (1.0, 0.0)
    assert group("word_head.bias") == (1.0, 0.0)
    assert group("encoder.connections.0.text.attended.norm.weight") == (2.0, 0.01)
    assert group("encoder.connections.0.text.contract.norm.weight") == (2.0, 0.0)
    assert group("text_pooler.weight") == (2.0, 0.01)


def test_the_optimiser_matches_the_released_one(golden):
    case = json.loads((golden / "optimizer.json").read_text())["adamw"]
    model = torch.nn.ParameterList([torch.tensor(case["initial"]), torch.ones(3)])
    optimizer = Adam(model, lambda name: Group(case["lr"], case["weight_decay"]))
    for step, (grad, after) in enumerate(zip(case["grads"], case["after_step"], strict=True), 1):
        loss = model[0] @ torch.tensor(grad)
        optimizer.accumulate(loss)
        optimizer.step(step, lambda peak: peak, loss.detach())
        torch.testing.assert_close(model[0].data, torch.tensor(after))
    assert model[1].tolist() == [1, 1, 1]  # without a gradient, it does not even decay


def test_bf16_parameters_follow_their_float32_masters(shards, tiny):
    trainer = updates(recipe("visdial_base", shards, tiny, precision="bf16", min_lr=1e-5))
    name = "encoder.text_layers.0.expand.weight"
    master, parameter = trainer.optimizer.weights()[name], trainer.task.model.get_parameter(name)
    before = master.clone()
    trainer.apply(trainer.batch(1))
    assert 0 < (master - before).abs().max() < 2e-5  # far below bf16's resolution
    assert parameter.dtype == torch.bfloat16
    assert torch.equal(parameter, master.bfloat16())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_reaches_the_weights_from_a_non_finite_step_on(shards, tiny, poison):
    trainer = updates(recipe("visdial_base", shards, tiny))
    before = trainer.optimizer.master.clone()
    trainer.optimizer.grad[5] = poison
    assert not trainer.apply(trainer.batch(1)).isfinite().all()
    trainer.apply(trainer.batch(2))
    assert torch.equal(trainer.optimizer.master, before)


@pytest.mark.parametrize("name", ["visdial_base", "visdial_fast", "visdial_dense"])
def test_a_pass_reads_nothing_back_from_its_device(shards, tiny, name):
    """Meta tensors have no values, so a host read or a stray CPU tensor raises."""
    trainer = updates(recipe(name, shards, tiny))
    batch = map_tensors(trainer.batch(1).passes[0].batch, lambda tensor: tensor.to("meta"))
    model = trainer.task.model.to("meta")
    sum(trainer.task.losses(batch).values()).backward()
    assert model.encoder.text_embedding.words.grad.is_meta


def test_without_class_distributions_the_region_loss_is_omitted(tmp_path, tiny, capsys):
    trainer = updates(recipe("visdial_base", write_split(tmp_path, "train", classes=False), tiny))
    assert trainer.batch(1).names == ["nsp", "words"]
    assert "omits the region loss" in capsys.readouterr().err
