"""The recipe vcr_bert: its pairs, masks, losses, validation and demo."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import helpers
from support.fused import Rerun
from support.helpers import TINY, TOKENIZER, gradients, read_log, recipe, write_checkpoint
from support.vcr_bert import random_questions, write_bert

from vlfast.arguments import parse_recipe
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine import graphs
from vlfast.errors import InputError
from vlfast.models.packing import Masking, pack
from vlfast.models.splitting import split_rounds
from vlfast.ops.dispatch import kernels
from vlfast.recipes import vcr_bert
from vlfast.train import train
from vlfast.vcr.bert.embedding import Embedder
from vlfast.vcr.prepare.samples import Embeddings, Images, write_vcr_split

TEXT = replace(TINY, two_stream=False)
CLS, SEP, MASK = TOKENIZER.cls, TOKENIZER.sep, TOKENIZER.mask


def expected_pairs(questions):
    """Each pair's ids, segments and class."""
    for q in questions:
        tasks = [
            (q.question, q.answer_choices, q.answer_label),
            (q.question + q.answer_choices[q.answer_label], q.rationale_choices, q.rationale_label),
        ]
        for words, responses, label in tasks:
            query = TOKENIZER.encode(words)[0].tolist()
            for choice, response in enumerate(responses):
                kept = TOKENIZER.encode(response)[0].tolist()[len(query) - 125 :]
                segments = [0] * (len(query) + 2) + [1] * (len(kept) + 1)
                yield [CLS, *query, SEP, *kept, SEP], segments, int(choice != label)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vcr")
    for seed, split in enumerate(["train", "val"]):
        write_vcr_split(folder, split, random_questions(seed=seed), TOKENIZER)
    return folder


@pytest.fixture(scope="module")
def init(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("text"), TEXT)


def updates(data, init, dtype=None, **changes):
    settings = recipe("vcr_bert", data, init, **{"batch_size": 32, "dropout": 0.0} | changes)
    return helpers.updates(settings, dtype)


def sequences(passes):
    """Each pair's input ids, and the original ids at its chosen positions."""
    for part in passes:
        text, labels = part.batch.chunk.inputs.text, part.batch.chunk.word_labels
        chosen = dict(
            zip(text.layout.kept[text.layout.masked].tolist(), labels.tolist(), strict=True)
        )
        for start, end, _, _ in text.layout.plan.runs.tolist():
            originals = {row - start: chosen[row] for row in range(start, end) if row in chosen}
            yield text.tokens[start:end].tolist(), originals


def test_losses_and_metrics_are_those_of_transformers(data, tmp_path):
    bert = write_bert(tmp_path, kind="BertForPreTraining")
    trainer = updates(data, None, text_encoder=str(tmp_path), batch_size=96, max_rows=700)
    assert trainer.length == 1

    def run(ids, segments):
        return bert(torch.tensor([ids]), token_type_ids=torch.tensor([segments]))

    nsp, words = [], []
    masked = sequences(trainer.task.passes(0, np.arange(96)))
    for (ids, originals), (true_ids, segments, label) in zip(
        masked, expected_pairs(random_questions()), strict=True
    ):
        assert [originals.get(place, piece) for place, piece in enumerate(ids)] == true_ids
        out = run(ids, segments)
        nsp.append(-out.seq_relationship_logits[0].log_softmax(0)[label].item())
        chances = out.prediction_logits[0].log_softmax(1)
        words += [-chances[place, piece].item() for place, piece in originals.items()]
    assert gradients(trainer)[0].tolist() == pytest.approx([np.mean(nsp), np.mean(words)], rel=1e-5)

    val = list(expected_pairs(random_questions(seed=1)))
    scores = np.array([-run(*pair[:2]).seq_relationship_logits.diff().item() for pair in val])
    task = trainer.task
    task.model.eval()
    np.testing.assert_allclose(task.score(task.val_reader, 96), scores, atol=1e-4)
    classes = np.reshape([pair[2] for pair in val], (12, 2, 4))
    right = scores.reshape(12, 2, 4).argmax(2) == classes.argmin(2)
    for count in None, 7:
        task.recipe = replace(task.recipe, val_questions=count)
        q_a, qa_r = right[:count].T
        assert task.validate() == {
            "q_a": q_a.mean(),
            "qa_r": qa_r.mean(),
            "q_ar": (q_a & qa_r).mean(),
        }


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.001])
def test_masks_follow_berts_rule(data, init, rate):
    task = updates(data, init, token_mask_rate=rate).task
    outcomes, places = [], []
    for epoch in range(40):
        for ids, originals in sequences(task.passes(epoch, np.arange(96))):
            assert len(originals) == min(20, max(1, round(rate * len(ids))))
            assert not {CLS, SEP} & set(originals.values()) and max(ids) < TOKENIZER.size
            outcomes += [(ids[p] == MASK, ids[p] == piece) for p, piece in originals.items()]
            places += [place / (len(ids) - 1) for place in originals]
    by_chance = 0.1 / TOKENIZER.size
    assert np.mean(outcomes, 0) == pytest.approx([0.8 + by_chance, 0.1 + by_chance], abs=0.02)
    assert np.mean(places) == pytest.approx(0.5, abs=0.02)


def test_masks_depend_on_seed_epoch_and_item_alone(data, init):
    def masks(seed, epoch, items):
        return list(sequences(updates(data, init, seed=seed).task.passes(epoch, np.array(items))))

    first = masks(0, 0, [5, 6, 7])
    assert masks(0, 0, [7, 40, 5])[::2] == first[::-2]
    assert masks(1, 0, [5, 6, 7]) != first != masks(0, 1, [5, 6, 7])
    everything = masks(0, 0, range(96))
    patterns = {(len(ids), *originals) for ids, originals in everything}
    assert len(patterns) > 90  # pairs of one length are not masked alike


def test_berts_rule_is_refused_for_shared_contexts(data, init):
    ((pieces,),) = split_rounds(updates(data, init).task.reader.read([0]), True, 1000)
    with pytest.raises(ValueError, match="joint"):
        pack(pieces, True, Masking(TOKENIZER, 0.15, 0.0, 20))


def test_without_masks_only_the_match_is_learnt(data, init):
    losses, grads = gradients(updates(data, init, token_mask_rate=0.0))
    assert losses[0] > 0 == losses[1] and not grads["word_head.bias"].any()


def test_splitting_and_filler_leave_the_gradient_alone(data, init, monkeypatch):
    monkeypatch.setattr(graphs, "Recorder", Rerun)
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)  # stock attention cannot be replayed
    results, passes = [], set()
    for max_rows, graphed in (10_000, False), (200, False), (5, False), (10_000, True), (200, True):
        trainer = updates(data, init, torch.float64, max_rows=max_rows)
        trainer.task.graphed = graphed
        parts = trainer.batch(1).passes
        passes.add(len(parts))
        assert all(len(part.batch.chunk.word_labels) % 64 == 0 for part in parts) == graphed
        results.append([gradients(trainer, step) for step in (1, 2)])
    assert len(passes) == 3
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=1e-10, rtol=1e-8)


def test_the_kernels_round_no_worse_than_stock_ops(data, tmp_path, kernel_device, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)
    init = write_checkpoint(tmp_path, replace(TEXT, hidden_size=128), deviation=0.08)

    def gradient(trainer):  # the first step warms up, and later ones are captured or replayed
        steps = [gradients(trainer, step)[1] for step in range(1, 7)]
        return torch.cat([step[name].flatten() for step in steps for name in sorted(step)])

    low = {"batch_size": 4, "device": str(kernel_device), "precision": "bf16"}
    trainer = updates(data, init, **low)
    actual = gradient(trainer)
    assert 0 < len(trainer._graphs) < 5  # so one is replayed on other pairs
    with kernels("stock"):
        exact = gradient(updates(data, init, torch.float64, batch_size=4))
        plain = gradient(updates(data, init, **low))
    assert (actual - exact).norm() <= 2 * (plain - exact).norm()


def test_the_schedule_is_the_published_one_and_fits_short_runs():
    def rates(length, *steps):
        return [vcr_bert().rate(1.0, step, length) for step in steps]

    assert 212_923 * 8 // vcr_bert().batch_size == 53_230
    assert rates(53_230, 1_000, 10_000, 31_615) == pytest.approx([0.1, 1, 0.5])
    assert rates(106, 10, 20, 63) == pytest.approx([0.5, 1, 0.5])
    assert replace(vcr_bert(), warmup=10_000).rate(1.0, 2_000, 10_000) == 1


def test_full_shards_and_resuming_change_no_bit(data, init, tmp_path):
    def embed(items, pairs):
        return [[np.ones((len(counts), 4)) for _, counts in pair] for pair in pairs]

    sources = Images("test", lambda image: (np.ones((1, 8)), None)), Embeddings("test", embed)
    write_vcr_split(tmp_path / "full", "train", random_questions(), TOKENIZER, *sources)
    whole = recipe("vcr_bert", data, init, steps=6, out=tmp_path / "whole")
    train("vcr_bert", replace(whole, validate_start=False))  # or best/ could be the start
    parts = recipe("vcr_bert", tmp_path / "full", init, steps=6, out=tmp_path / "parts")
    assert train("vcr_bert", replace(parts, max_steps=2)) == {}  # there is no val split
    train("vcr_bert", parts)
    runs = [tmp_path / name for name in ("whole", "parts")]
    assert len({tuple(record["loss"] for record in read_log(run)) for run in runs}) == 1
    sources = [Embedder(str(folder), "cpu").source for folder in (*runs, init)]
    assert sources[0] == sources[1] != sources[2]


def test_unsuitable_models_and_shards_are_refused(data, init, tiny, shards, tmp_path):
    def refused(message, data, init=init, **changes):
        with pytest.raises(InputError, match=message):
            updates(data, init, **changes).task.validate()

    refused("two-stream", data, tiny)
    refused("visdial shards", shards)
    refused("no split 'dev'", data, val_split="dev")
    refused("NaN", data, write_checkpoint(tmp_path / "damaged", TEXT, deviation=float("nan")))
    questions = random_questions(2)
    other = Tokenizer.from_vocabulary({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[MASK]": 3})
    write_vcr_split(tmp_path, "train", questions, TOKENIZER)
    write_vcr_split(tmp_path, "val", questions, other)
    refused("val was tokenised with.*another vocabulary", tmp_path)
    for question in questions:
        question.answer_label = question.rationale_label = None
    write_vcr_split(tmp_path, "test", questions, TOKENIZER)
    refused("no labels", tmp_path, train_split="test")


def test_the_demo_learns_and_leaves_an_adapted_bert(tmp_path, capsys):
    flags = ["--recipe", "vcr_bert", "--out", str(tmp_path)]
    assert train(*parse_recipe([*flags, "--max-steps", "0"]))["q_ar"] < 0.6
    assert train(*parse_recipe(flags))["q_ar"] > 0.9
    assert json.loads((tmp_path / "metrics.json").read_text()).keys() == {"q_a", "qa_r", "q_ar"}
    assert Embedder(str(tmp_path), "cpu").width == 64
    assert "lower accuracy" not in capsys.readouterr().err
