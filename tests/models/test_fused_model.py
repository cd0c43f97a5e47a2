"""The whole model on its kernels, with the fallback forbidden, against float64."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.fused import Rerun, error, sized
from support.helpers import TINY, gradients, recipe, updates, write_checkpoint

from vlfast.engine import graphs
from vlfast.engine.loader import to_device
from vlfast.models.checkpoint import load_checkpoint
from vlfast.ops.dispatch import kernels
from vlfast.visdial import Ranker
from vlfast.visdial.scoring import ScoringBatch

MODES = {
    "joint": {"attention": "joint"},
    "shared": {"attention": "shared"},
    "narrowed": {"attention": "shared", "option_layers": 1},
}


@pytest.fixture
def fused(kernel_device, monkeypatch, shards, tmp_path):
    """Makes a trainer on the kernels, or on the stock path at a given precision."""
    if kernel_device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)

    def make(name, head_width=64, exact=False, **changes):
        config = sized(head_width)
        if changes.get("option_layers"):  # so that a connection reads the narrowed rows
            config = replace(config, num_hidden_layers=3, t_biattention_id=(2,))
        init = write_checkpoint(tmp_path / "init", config, deviation=0.08)
        place = {"device": "cpu"} if exact else {"device": str(kernel_device), "precision": "bf16"}
        settings = recipe(name, shards, init, **{"dropout": 0.0} | place | changes)
        trainer = updates(settings, torch.float64 if exact else None)
        # Keeps the poolers off ReLU's kink, where one rounding changes a whole unit's gradient.
        for pooler in trainer.task.model.text_pooler, trainer.task.model.vision_pooler:
            pooler.weight.data *= 0.2
            pooler.bias.data.sign_()
        return trainer

    return make


@pytest.mark.parametrize("head_width", [64, 128])
@pytest.mark.parametrize("mode", MODES)
def test_scores_and_every_gradient(fused, nan_buffers, mode, head_width):
    def results(**how):
        trainer = fused("visdial_fast", head_width, nsp_weight=1.0, **MODES[mode], **how)
        task = trainer.task
        batch = ScoringBatch.of(task.reader.read(task.items[:6]), task.inputs, 10_000)
        scores = to_device(batch, trainer.device).score(task.model.eval())
        # Three steps, since the first warms up, and later ones are captured or replayed.
        steps = [gradients(trainer, step)[1] for step in (1, 2, 2)]
        grads = {name: torch.stack([step[name].flatten() for step in steps]) for name in steps[0]}
        for head in "match_head", "region_head.decoder":  # biases too short to measure errors on
            grads[head] = torch.hstack([grads.pop(f"{head}.weight"), grads.pop(f"{head}.bias")])
        return {"scores": scores, **grads}

    actual = results()
    with kernels("stock"):
        exact, plain = results(exact=True), results()
    for name, value in exact.items():
        assert error(actual[name], value) <= 2 * error(plain[name], value) + 1e-6, name


def test_training_follows_the_stock_loss_curve(fused, kernel_device):
    steps = 300 if kernel_device.type == "cuda" else 24

    def curve(**how):
        trainer = fused("visdial_base", steps=steps, lr=3e-4, warmup=0.2, horizon=None, **how)
        values = torch.stack([trainer.apply(batch) for batch in trainer.batches(0, steps)])
        return values[:, :-1].sum(1).cpu(), len(trainer._graphs)

    actual, captured = curve()
    with kernels("stock"):
        (exact, _), (plain, _) = curve(exact=True), curve()
    assert 0 < captured < steps - 1  # some graph was replayed on a new batch
    assert exact[-4:].mean() < exact[:4].mean()
    assert error(actual, exact) <= 2 * error(plain, exact)


def test_replays_draw_new_dropout_masks_and_follow_the_schedule(fused):
    trainer = fused("visdial_base", dropout=0.2, min_lr=0.0, weight_decay=0.0)
    batch = to_device(trainer.batch(1), trainer.device)
    losses = [trainer.accumulate(replace(batch, step=step)).sum().item() for step in (1, 2, 3, 2)]
    assert len(trainer._graphs) == 1
    assert len(set(losses)) == 3
    assert losses[1] == losses[3]

    weight = trainer.optimizer.weights()["match_head.weight"]
    moves = []
    for step in 200_000, 10_000:  # whose rates differ 380,000 times
        before = weight.clone()
        trainer.apply(replace(batch, step=step))
        moves.append((weight - before).norm())
    assert moves[0] < moves[1] / 1000


def test_a_gradient_is_reported_once_and_whole(fused):
    """As the all-reduce needs, also where the kernels add it in several parts."""
    # The softmax alone gives match_head.bias no gradient, but for rounding.
    trainer = fused("visdial_fast", batch_size=1, nsp_weight=1.0)
    optimizer, reported = trainer.optimizer, []
    sums = list(optimizer.gradients().values())
    optimizer.add_eagerly(lambda index: reported.append((index, sums[index].clone())))
    (part,) = to_device(trainer.batch(1), trainer.device).passes
    optimizer.accumulate(sum(trainer.task.losses(part.batch).values()))
    assert sorted(index for index, _ in reported) == list(range(len(sums)))
    assert all(torch.equal(total, sums[index]) for index, total in reported)
    assert min(total.abs().max() for total in sums) > 1e-5  # so an early report would differ


@pytest.mark.parametrize(("max_rows", "graphed"), [(45, False), (10_000, True)])
def test_without_graphs_of_pieces_only_whole_rounds_are_captured(fused, max_rows, graphed):
    with kernels("fused", without="piece_graphs"):
        passes = fused("visdial_fast", max_rows=max_rows).batch(1).passes
    assert {part.capturable for part in passes} == {graphed}


@pytest.mark.parametrize("mode", MODES)
def test_a_round_in_pieces_has_the_gradient_of_one_kept_whole(fused, mode):
    """With dropout, through the warm-up, captures and replays, and between whole rounds."""
    max_rows = 250 if mode == "joint" else 58
    trainer = fused("visdial_fast", dropout=0.2, max_rows=max_rows, **MODES[mode])
    task, counts = trainer.task, []

    def kept_whole(part, scales, last):
        outputs, sums = zip(*map(task.forward, part.pieces), strict=True)
        sums += (task.losses(part.batch, torch.cat(outputs)),)
        losses = torch.stack([sum(each[name] for each in sums) for name in sorted(sums[0])])
        trainer.optimizer.accumulate((losses * scales).sum())
        return losses.detach() * scales

    for step in 1, 2, 2:
        counts += [len(part.pieces) for part in trainer.batch(step).passes if part.capturable]
        losses, grads = gradients(trainer, step)
        with patch.object(trainer, "_run_pieces", kept_whole):
            expected_losses, expected = gradients(trainer, step)
        torch.testing.assert_close(losses, expected_losses, atol=0, rtol=1e-5)
        for name, kept in expected.items():
            assert error(grads[name], kept) <= 2**-7 * kept.norm() + 1e-6, name
    assert min(counts) == 0 < max(counts)
    assert len({work for work, *_ in trainer._graphs._captured}) == 4


@pytest.mark.parametrize("mode", MODES)
def test_a_rankers_graphs_take_new_questions(kernel_device, monkeypatch, tmp_path, mode):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)
    start = load_checkpoint(write_checkpoint(tmp_path, sized(64), deviation=0.08))
    start = replace(start, inputs=MODES[mode])
    rng, cpu = np.random.default_rng(0), torch.device("cpu")

    def question(length):
        context, *options = (rng.integers(5, TINY.vocab_size, n) for n in (length, 2, 3, 4, 1))
        regions = rng.random((5, TINY.v_feature_size)), np.sort(rng.random((5, 5)))
        return context, [0] * length, options, *regions

    def scores(ranker):
        with ThreadPoolExecutor(1 if kernel_device.type == "cpu" else 3) as pool:
            return torch.stack(list(pool.map(lambda q: ranker.score_tokens(*q), questions)))

    questions = [question(length) for length in (5, 6, 7, 58, 8, 59)]
    ranker = Ranker(start, kernel_device, torch.bfloat16)
    actual = scores(ranker)
    assert 0 < len(ranker._graphs) < len(questions) - 1
    with kernels("stock"):
        exact = scores(Ranker(start, cpu, torch.float32))
        plain = scores(Ranker(start, kernel_device, torch.bfloat16))
    assert error(actual, exact) <= 2 * error(plain, exact)
