"""Training on captions and questions: batches, losses, kernels, ranks and evaluation."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.distributed import three_updates
from support.fused import Rerun, error, sized
from support.helpers import TINY, TOKENIZER, gradients, read_log, recipe, updates, write_checkpoint
from support.pretrain_helpers import ANSWERS, vqa_records, write_cc, write_vqa
from support.processes import results
from support.streaming_helpers import serve

from vlfast import evaluate
from vlfast.arguments import parse_recipe
from vlfast.data import writer
from vlfast.engine import graphs
from vlfast.engine.loader import map_tensors
from vlfast.errors import InputError
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint
from vlfast.ops.dispatch import kernels
from vlfast.pretrain.answers import normalise
from vlfast.pretrain.cc import draw_captions
from vlfast.pretrain.vqa import soft_targets
from vlfast.train import train

BOTH = pytest.mark.parametrize("name", ["cc_pretrain", "vqa_pretrain"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    cc, vqa = tmp_path_factory.mktemp("cc"), tmp_path_factory.mktemp("vqa")
    for seed, split in enumerate(["train", "val"]):
        write_cc(cc, split, seed=seed)
        write_vqa(vqa, split, vqa_records(seed=seed))
    return {"cc_pretrain": cc, "vqa_pretrain": write_vqa(vqa, "test", vqa_records(seed=1))}


@pytest.fixture
def settings(data, tiny):
    def make(name, **changes):
        return recipe(name, changes.pop("data", data[name]), changes.pop("init", tiny), **changes)

    return make


def sentences(chunk):
    text = chunk.inputs.text
    return [text.tokens[start:end].tolist() for start, end, *_ in text.layout.plan.runs]


def test_captions_and_regions_are_masked_as_in_vilbert(settings):
    task = make_task(settings("cc_pretrain"))
    items = np.arange(24)
    plain = task.reader.pack(items, masking=replace(task.masking, token_rate=0, region_rate=0))
    tokens, features = plain.inputs.text.tokens, plain.inputs.regions.features.float()
    words = (tokens != TOKENIZER.cls) & (tokens != TOKENIZER.sep)
    runs = plain.inputs.regions.layout.plan.runs[:, :2]
    classes = np.concatenate(
        [task.reader.split.read(sample, "classes") for sample in task.reader.table["sample"]]
    )
    assert not plain.inputs.text.segments.any()
    counts = np.zeros(5)
    for key in range(0, 100 << 5, 1 << 5):
        chunk = task.reader.pack(items, masking=task.masking, key=key)
        text, regions = chunk.inputs.text, chunk.inputs.regions
        chosen = text.layout.kept[text.layout.masked].long()
        assert words[chosen].all() and torch.equal(tokens[chosen].long(), chunk.word_labels)
        assert torch.equal(text.tokens.index_put((chosen,), tokens[chosen]), tokens)
        hidden = regions.layout.kept[regions.layout.masked].tolist()
        assert not set(hidden) & set(runs[:, 0])
        np.testing.assert_array_equal(chunk.region_targets, classes[hidden])
        expected = features.clone()
        zeroed = [row for row in hidden if not regions.features[row].any()]
        expected[zeroed] = 0
        for start, end in runs:
            expected[start] = expected[start + 1 : end].mean(0)
        torch.testing.assert_close(regions.features, expected.half())
        shown = text.tokens[chosen]
        masks, same = int((shown == TOKENIZER.mask).sum()), int((shown == tokens[chosen]).sum())
        counts += len(chosen), masks, same, len(hidden), len(zeroed)
    totals = 100 * int(words.sum()), counts[0], counts[0], 100 * (len(features) - 24), counts[3]
    assert counts / totals == pytest.approx([0.15, 0.8, 0.1, 0.15, 0.9], abs=0.02)


def test_half_the_captions_are_those_of_another_image_in_the_shard(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 32_000)
    task = make_task(settings("cc_pretrain", data=write_cc(tmp_path, count=26), token_mask_rate=0))
    items, samples, shards = np.arange(26), task.reader.table["sample"], task.item_shards
    assert (shards == shards[-1]).sum() == 1 < shards[-1]  # the last image is alone in its shard
    drawn = np.stack([draw_captions(task.reader, items, key << 5) for key in range(400)])
    for item in items:
        others = items[(shards == shards[item]) & (samples != samples[item])]
        assert set(drawn[:, item]) == {item, *others}
    assert (drawn != items)[:, :-1].mean() == pytest.approx(0.5, abs=0.02)

    own = sentences(task.reader.pack(items))
    (part,) = task.passes(0, items)
    swapped = [one != other for one, other in zip(sentences(part.batch.chunk), own, strict=True)]
    assert part.batch.labels.tolist() == swapped and any(swapped)


@pytest.mark.parametrize(("name", "keeps_sep"), [("cc_pretrain", True), ("vqa_pretrain", False)])
def test_long_sentences_and_images_are_cut(settings, name, keeps_sep):
    whole = make_task(settings(name, max_length=99)).reader.pack(np.arange(24))
    reader = make_task(settings(name, max_length=6, max_regions=3)).reader
    chunk = reader.pack(np.arange(24))
    for cut, full in zip(sentences(chunk), sentences(whole), strict=True):
        assert cut == ([*full[:-1][:5], TOKENIZER.sep] if keeps_sep else full[:6])
    rows = np.diff(chunk.inputs.regions.layout.plan.runs[:, :2])[:, 0]
    assert rows.max() == 3
    assert (
        reader.sizes(np.arange(24)).tolist() == (rows + list(map(len, sentences(chunk)))).tolist()
    )


def test_targets_are_three_tenths_a_vote():
    votes = torch.tensor([[0, 1, 1, 2, 2, 2, 3, 3, 3, 3], [-1] * 9 + [4]])
    expected = torch.tensor([[0.3, 0.6, 0.9, 1, 0], [0, 0, 0, 0, 0.3]])
    torch.testing.assert_close(soft_targets(votes, expected), expected)


def test_rates_and_decay_by_group(settings):
    cc, vqa = (make_task(settings(name)).group for name in ("cc_pretrain", "vqa_pretrain"))
    assert cc("encoder.text_embedding.words") == pytest.approx((1e-5, 0.01))
    assert cc("encoder.text_layers.1.attended.norm.weight") == pytest.approx((1e-5, 0))
    assert cc("encoder.connections.0.text.qkv.weight") == (1e-4, 0.01)
    assert cc("word_head.bias") == (1e-4, 0)
    assert vqa("encoder.text_embedding.words") == (4e-5, 0.01)
    assert vqa("answer_head.hidden.gain") == (1e-4, 0.01)
    assert vqa("answer_head.decoder.bias") == (1e-4, 0)


@BOTH
def test_the_first_update_has_no_bias_correction(settings, name):
    trainer = updates(settings(name, warmup=1, weight_decay=0.0, lr=1e-3))
    weight = trainer.optimizer.weights()["vision_pooler.weight"]
    before = weight.clone()
    trainer.apply(trainer.batch(1))
    assert (weight - before).abs().max().item() == pytest.approx(1e-3 * 10**0.5, rel=0.01)


@BOTH
def test_splitting_and_filler_change_no_gradient(settings, name):
    found, passes = [], []
    for max_rows, bucketed in (999, False), (45, False), (1, False), (45, True):
        trainer = updates(
            settings(name, batch_size=9, dropout=0.0, max_rows=max_rows), torch.float64
        )
        trainer.task.graphed = bucketed
        batch = trainer.batch(1)
        passes.append(len(batch.passes))
        eager = replace(batch, passes=[replace(part, capturable=False) for part in batch.passes])
        found.append((trainer.accumulate(eager), trainer.optimizer.grad))
    assert 1 == passes[0] < passes[1] < passes[2] == 9
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=1e-10, rtol=1e-8)


@BOTH
def test_a_pass_reads_nothing_back_from_its_device(settings, name):
    trainer = updates(settings(name, batch_size=24))
    batch = map_tensors(trainer.batch(1).passes[0].batch, lambda tensor: tensor.to("meta"))
    model = trainer.task.model.to("meta")
    sum(trainer.task.losses(batch).values()).backward()
    assert model.encoder.text_embedding.words.grad.is_meta


@BOTH
def test_graphs_replay_the_kernels_gradient(settings, name, kernel_device, monkeypatch, tmp_path):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)
    init = write_checkpoint(tmp_path, sized(64), deviation=0.08)

    def three_steps(dtype=torch.float32, **place):
        # So short that every batch falls in the same buckets.
        short = {"max_length": 12, "max_regions": 2, "dropout": 0.0}
        if name == "cc_pretrain":  # and has some of each to predict
            short |= {"token_mask_rate": 0.5, "region_mask_rate": 0.9}
        trainer = updates(settings(name, init=init, **short, **place), dtype)
        model = trainer.task.model
        # Keeps the ReLUs off their kink, where one rounding changes a whole unit's gradient.
        for pooler in model.text_pooler, model.vision_pooler:
            pooler.weight.data *= 0.2
            pooler.bias.data.sign_()
        if model.config.answers:
            model.answer_head.hidden.bias.data.copy_(torch.tensor([2, -2]).repeat(128))
        steps = [gradients(trainer, step)[1] for step in (1, 2, 3)]
        flat = torch.cat([step[key].flatten() for step in steps for key in sorted(step)])
        return flat, len(trainer._graphs), trainer.task.validate

    fast = {"device": str(kernel_device), "precision": "bf16"}
    actual, captured, validate = three_steps(**fast)
    with kernels("stock"):
        exact, plain = three_steps(torch.float64)[0], three_steps(**fast)[0]
    assert captured == 1
    assert error(actual, exact) <= 2 * error(plain, exact)
    if kernel_device.type == "cuda":
        assert all(0 <= value <= 1 for value in validate().values())


def test_three_ranks_make_the_updates_of_one_process(settings, tmp_path):
    recipes = [
        settings("cc_pretrain", batch_size=7, max_rows=40, dropout=0.0, val_items=9),
        settings("vqa_pretrain", batch_size=2, max_rows=60, dropout=0.0, val_items=9),
    ]
    first, *others = results(3, tmp_path, three_updates, recipes)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    torch.testing.assert_close(first, three_updates(recipes), atol=1e-9, rtol=1e-7)


@BOTH
def test_a_run_resumes_exactly_from_a_server_and_evaluate_agrees(settings, data, name, tmp_path):
    run = settings(name, steps=8, lr=1e-3, validate_every=4)
    metrics = train(name, replace(run, out=tmp_path / "whole"))
    train(name, replace(run, out=tmp_path / "parts", max_steps=4))
    with serve(data[name]) as server:
        train(
            name,
            replace(run, out=tmp_path / "parts", data=server.url, cache_dir=tmp_path / "cache"),
        )
    weights = (load_file(tmp_path / out / "last/model.safetensors") for out in ("whole", "parts"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    given = {"checkpoint": (tmp_path / "whole",), "data": data[name], "out": tmp_path / "scores"}
    assert evaluate.run(evaluate.Evaluation(**given, max_rows=50)) == pytest.approx(metrics)


def test_without_class_distributions_the_region_loss_is_omitted(settings, tmp_path, capsys):
    trainer = updates(settings("cc_pretrain", data=write_cc(tmp_path, classes=False)))
    assert trainer.batch(1).names == ["alignment", "words"]
    assert "omits the region loss" in capsys.readouterr().err


@pytest.fixture
def answering(tmp_path):
    def write(seed, answers=ANSWERS):
        config = replace(TINY, answers=len(answers))
        folder = write_checkpoint(tmp_path / str(seed), config, seed=seed, answers=answers)
        weights = load_file(folder / "model.safetensors")
        for layer in "hidden", "decoder":  # so that the answer depends on the question
            weights[f"answer_head.{layer}.gain"].fill_(20)
        save_file(weights, folder / "model.safetensors")
        return folder

    return write


def submit(checkpoints, data, split, out, **flags):
    given = evaluate.Evaluation(
        checkpoint=tuple(checkpoints), data=data, split=split, out=out, **flags
    )
    metrics = evaluate.run(given)
    entries = json.loads((out / "answers.json").read_text())
    return metrics, {entry["question_id"]: entry["answer"] for entry in entries}


def test_accuracy_is_the_benchmarks_on_the_submitted_answers(data, answering, tmp_path):
    metrics, answers = submit([answering(1)], data["vqa_pretrain"], "val", tmp_path / "val")
    by_type = {"accuracy": [], "yes/no": [], "number": [], "other": []}
    for record in vqa_records(seed=1):
        agree = [
            normalise(v["answer"]) == answers[record["question_id"]] for v in record["answers"]
        ]
        credit = np.mean([min((sum(agree) - left_out) / 3, 1) for left_out in agree])
        by_type["accuracy"].append(credit)
        by_type[record["answer_type"]].append(credit)
    assert list(metrics.values()) == pytest.approx(list(map(np.mean, by_type.values())))
    assert len(set(answers.values())) > 1
    assert submit([answering(1)], data["vqa_pretrain"], "test", tmp_path / "test") == ({}, answers)


def test_an_ensemble_averages_probabilities(data, answering, settings, tmp_path):
    folders = answering(1), answering(2)
    reader = make_task(settings("vqa_pretrain")).val_reader
    inputs = reader.pack(np.arange(24)).inputs
    one, other = (load_checkpoint(f).scoring_model()(inputs).answers.sigmoid() for f in folders)
    chosen = (2 * one + 3 * other).argmax(1)
    assert all((chosen != plain.argmax(1)).any() for plain in (one, other, one + other))
    _, answers = submit(folders, data["vqa_pretrain"], "val", tmp_path / "out", weights=(2, 3))
    assert [answers[one] for one in reader.table["question_id"]] == [ANSWERS[at] for at in chosen]


def test_what_does_not_fit_is_refused(data, answering, settings, tiny, shards, tmp_path):
    vqa, reordered = data["vqa_pretrain"], answering(1, ANSWERS[::-1])
    text = write_checkpoint(tmp_path / "text", replace(TINY, two_stream=False))
    other_features = write_checkpoint(tmp_path / "other", source="other")
    damaged = write_checkpoint(
        tmp_path / "nan", replace(TINY, answers=6), deviation=torch.nan, answers=ANSWERS
    )
    for checkpoints, folder, message in [
        ([tiny], vqa, "no answer head"),
        ([reordered], vqa, "in another order"),
        ([text], vqa, "language-only"),
        ([other_features], data["cc_pretrain"], "trained on other features"),
        ([tiny, tiny], data["cc_pretrain"], "no ensembles"),
        ([damaged], vqa, "scored NaN"),
        ([damaged], data["cc_pretrain"], "scored NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            submit(checkpoints, folder, "val", tmp_path / "out")
    for changes, message in [
        ({"init": reordered}, "another order.*--adapt"),
        ({"init": other_features}, "other features.*--adapt"),
        ({"data": shards}, "holds visdial shards"),
        ({"val_split": "test"}, "no true answers"),
    ]:
        with pytest.raises(InputError, match=message):
            make_task(settings("vqa_pretrain", **changes))


@pytest.mark.parametrize(
    ("name", "chance"),
    [
        ("cc_pretrain", {"alignment": 0.5, "words": 0.47, "regions": 0.2}),
        ("vqa_pretrain", {"accuracy": 0.2}),
    ],
)
def test_the_demo_learns(name, chance, tmp_path):
    metrics = train(*parse_recipe(["--recipe", name, "--out", str(tmp_path)]))
    log = read_log(tmp_path)
    assert log[-1]["loss"] < log[0]["loss"] / 2
    for metric, level in chance.items():
        assert metrics[metric] > level + 0.15
