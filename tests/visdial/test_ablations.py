"""The paper's ablations, against their plain definitions."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import naive, processes
from support.fused import Rerun, error, sized
from support.helpers import (
    ABLATIONS,
    TINY,
    TOKENIZER,
    gradients,
    read_log,
    recipe,
    updates,
    write_checkpoint,
    write_split,
)
from torch.nn import functional

from vlfast.arguments import parse_recipe
from vlfast.engine import graphs
from vlfast.engine.loader import map_tensors
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.models.examples import Example, Piece
from vlfast.models.packing import pack
from vlfast.ops.dispatch import extension, kernels
from vlfast.train import train
from vlfast.visdial.corruption import CorruptedBatch

CLS, SEP, MASK = TOKENIZER.cls, TOKENIZER.sep, TOKENIZER.mask
INCONSISTENCY = "visdial_text_inconsistency"


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_split(tmp_path_factory.mktemp("long"), "train", count=3, turns=8)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("text"), replace(TINY, two_stream=False))


def split_at_seps(tokens, values):
    ends = [0, *(place + 1 for place, token in enumerate(tokens) if token == SEP)]
    return [values[start:end] for start, end in itertools.pairwise(ends)]


def corrupted(jumbled, copies, **rules):
    """A dialog of 8 rounds and 4 options, in which utterance u is 1 + u % 3 tokens of 100 + u.

    Yields each sequence's utterances by number, and which of them are labelled.
    """
    lengths = 1 + np.arange(17 + 8 * 4) % 3
    tokens = np.repeat(100 + np.arange(len(lengths)), lengths)
    request = tokens, np.append(0, lengths.cumsum()), [(r, 17 + 4 * r, 4, 1) for r in range(8)], 7
    rules = {"max_rounds": 11, "max_length": 256, "max_context": 0} | rules
    for one in extension.corrupt_dialogs([request], jumbled, copies, CLS, SEP, **rules):
        chunk = pack([Piece(Example(one, None), 0, 1)], False)
        layout, (first, *rest) = chunk.inputs.text.layout, chunk.inputs.text.tokens.tolist()
        assert layout.kept[layout.masked].tolist() == list(range(1 + len(rest)))
        assert (first, chunk.word_labels[0]) == (CLS, 0)
        labels = split_at_seps(rest, chunk.word_labels[1:].tolist())
        numbers = [utterance[0] - 100 for utterance in split_at_seps(rest, rest)]
        assert rest == [t for u in numbers for t in [100 + u] * lengths[u] + [SEP]]
        assert labels == [[own[0]] * (len(own) - 1) + [0] for own in labels]
        yield numbers, [own[0] == 1 for own in labels]


def test_random_corruption_puts_other_options_in_three_rounds():
    ends, rounds, options = Counter(), Counter(), Counter()
    for numbers, labels in corrupted(False, 900):
        assert labels == [number != place for place, number in enumerate(numbers)]
        places = np.flatnonzero(labels).tolist()
        assert len(places) == 3
        ends[len(numbers) // 2] += 1
        for place in places:
            position, option = divmod(numbers[place] - 17, 4)
            assert place == 2 + 2 * position
            options[option] += 1
            rounds[position] += len(numbers) == 17
    assert ends == pytest.approx(dict.fromkeys([6, 7, 8], 300), rel=0.15)
    assert options == pytest.approx(dict.fromkeys([0, 2, 3], 900), rel=0.1)
    assert rounds == pytest.approx(dict.fromkeys(range(8), ends[8] * 3 / 8), rel=0.25)


def test_jumbling_reorders_three_neighbouring_answers_and_labels_the_moved():
    seen = set()
    for numbers, labels in corrupted(True, 900):
        assert labels == [number != place for place, number in enumerate(numbers)]
        seen.add(tuple(numbers))
    expected = set()
    for rounds in 6, 7, 8:
        for start in range(2, 2 * rounds - 3, 2):
            for order in list(itertools.permutations([start, start + 2, start + 4]))[1:]:
                numbers = list(range(1 + 2 * rounds))
                numbers[start : start + 5 : 2] = order
                expected.add(tuple(numbers))
    assert seen == expected


def test_corruption_keeps_within_the_limits():
    for numbers, labels in corrupted(False, 50, max_rounds=6):
        assert (len(numbers), sum(labels)) == (12, 3)
    for numbers, labels in corrupted(False, 50, max_length=30):
        assert sum(2 + number % 3 for number in numbers) < 30
        assert labels == [number >= 17 for number in numbers]
    with pytest.raises(ValueError, match="too few rounds"):
        list(corrupted(True, 1, max_rounds=5))


@pytest.mark.parametrize(
    ("corrupt", "batch_size", "rounds"),
    [("half", 4, [2] * 8), ("half", 3, [2, 1] * 5), ("alternate", 7, [7, 0] * 4)],
)
def test_corrupted_sequences_take_their_share_and_feed_one_loss(
    long, text, corrupt, batch_size, rounds
):
    trainer = updates(recipe(INCONSISTENCY, long, text, corrupt=corrupt, batch_size=batch_size))
    for step, clean in enumerate(rounds, 1):  # past the first epoch
        batch = trainer.batch(step)
        counts = dict(zip(batch.names, batch.counts, strict=True))
        dirty = [part.batch for part in batch.passes if isinstance(part.batch, CorruptedBatch)]
        assert counts["nsp"] == clean
        assert sum(len(b.inputs.text.layout.pooled) for b in dirty) == 2 * (batch_size - clean)
        assert counts["inconsistency"] == sum(len(b.inputs.text.tokens) for b in dirty)
        for one in dirty:
            assert MASK not in one.inputs.text.tokens
            trained = {name for name, loss in trainer.task.losses(one).items() if loss}
            assert trained == {"inconsistency"}


def test_replacements_are_options_in_the_users_file(long, text):
    data = json.loads((long / "files/train/dialogs.json").read_text())["data"]
    answers = [TOKENIZER.encode([answer])[0].tolist() for answer in data["answers"]]
    task = updates(recipe(INCONSISTENCY, long, text)).task
    for item, example in enumerate(task.reader.read_corrupted(task.items, False, 1, 0, 0)):
        chunk = pack([Piece(example, 0, 1)], False)
        tokens, labels = chunk.inputs.text.tokens.tolist(), chunk.word_labels.tolist()
        said = zip(
            *(split_at_seps(tokens, values)[2::2] for values in (tokens, labels)), strict=True
        )
        for (words, marks), turn in zip(said, data["dialogs"][item // 8]["dialog"], strict=False):
            others = [answers[o] for o in turn["answer_options"] if o != turn["answer"]]
            if any(marks):
                assert words[:-1] in others
            elif words[:-1]:  # an empty replacement has no token to label
                assert words[:-1] == answers[turn["answer"]]


@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_the_inconsistency_loss_is_the_mean_over_real_tokens(long, text, attention):
    changes = {"corrupt": "alternate", "inconsistency_weight": 3.0, "dropout": 0.0}
    trainer = updates(
        recipe(INCONSISTENCY, long, text, attention=attention, **changes), torch.float64
    )
    model, (part,) = trainer.task.model, trainer.batch(2).passes
    inputs, head = part.batch.inputs.text, trainer.task.model.inconsistency_head
    tables, logits = model.encoder.text_embedding, []
    starts = (inputs.positions == 0).nonzero()[1:, 0]
    for tokens, segments in zip(
        inputs.tokens.tensor_split(starts), inputs.segments.tensor_split(starts), strict=True
    ):
        rows = tables.words[tokens] + tables.positions[: len(tokens)] + tables.segments[segments]
        rows = tables.norm(rows)
        context = torch.arange(len(tokens)) <= (tokens == SEP).nonzero()[-2]
        visible = context[None] | ~context[:, None] if attention == "shared" else None
        for layer in model.encoder.text_layers:
            merged = layer.qkv(rows)
            rows = naive.finish(layer, naive.attend(merged, merged, layer.heads, visible), rows)
        hidden = functional.gelu(head.transform.linear(rows))
        logits.append(head.decoder(head.transform.norm(hidden)))
    expected = 3 * functional.cross_entropy(torch.cat(logits), part.batch.targets.argmax(1))
    losses, grads = gradients(trainer, 2)
    torch.testing.assert_close(losses, torch.tensor([expected.item(), 0, 0], dtype=torch.float64))
    (grad,) = torch.autograd.grad(expected, tables.words)
    torch.testing.assert_close(grads["encoder.text_embedding.words"], grad)


@pytest.mark.parametrize("images", [False, True])
def test_splitting_changes_no_corruption(long, tiny, images):
    settings = recipe(
        INCONSISTENCY, long, tiny, inconsistency="jumbled", images=images, dropout=0.0
    )
    whole, split = (
        gradients(updates(replace(settings, max_rows=rows), torch.float64)) for rows in (10_000, 40)
    )
    torch.testing.assert_close(split, whole, atol=1e-10, rtol=1e-8)


def test_alternation_survives_resuming_on_more_ranks(long, text, tmp_path):
    flags = f"--recipe {INCONSISTENCY} --corrupt alternate --heads-only --batch-size 3 --steps 5"
    flags = [*flags.split(), "--dropout", "0", "--device", "cpu", "--lr", "0.01", "--warmup", "0"]
    flags += ["--data", str(long), "--init", str(text), "--out"]
    train(*parse_recipe([*flags, str(tmp_path / "one")]))
    train(*parse_recipe([*flags, str(tmp_path / "two"), "--max-steps", "1"]))
    processes.succeed(2, tmp_path, processes.command, "train", [*flags, tmp_path / "two"])
    one, two = ([r["loss"] for r in read_log(tmp_path / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)


def test_a_corrupted_pass_reads_nothing_back_from_its_device(long, text):
    trainer = updates(recipe(INCONSISTENCY, long, text))
    batch = map_tensors(trainer.batch(1).passes[0].batch, lambda tensor: tensor.to("meta"))
    model = trainer.task.model.to("meta")
    sum(trainer.task.losses(batch).values()).backward()
    assert model.inconsistency_head.decoder.weight.grad.is_meta


@pytest.mark.parametrize("name", [INCONSISTENCY, "visdial_text_heads"])
def test_graphs_on_the_kernels(kernel_device, monkeypatch, long, tmp_path, name):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerun)
    init = write_checkpoint(tmp_path, replace(sized(64), two_stream=False), deviation=0.08)
    settings = recipe(name, long, init, batch_size=2, dropout=0.0)

    def results(dtype=None, **place):
        trainer = updates(replace(settings, **place), dtype)
        steps = [gradients(trainer, step)[1] for step in (1, 2, 1, 2)]
        return torch.cat([s[key].flatten() for s in steps for key in sorted(s)]), trainer._graphs

    place = {"device": str(kernel_device), "precision": "bf16"}
    actual, captured = results(**place)
    with kernels("stock"):
        (exact, _), (plain, _) = results(torch.float64), results(**place)
    assert len(captured) >= 1 + (name == INCONSISTENCY)
    assert error(actual, exact) <= 2 * error(plain, exact)


def test_the_inconsistency_loss_needs_six_rounds(shards, long, text):
    with pytest.raises(InputError, match="dialogs of 6 rounds"):
        updates(recipe(INCONSISTENCY, shards, text))
    with pytest.raises(InputError, match="--history-rounds 5 or more"):
        updates(recipe(INCONSISTENCY, long, text, history_rounds=4))
    with pytest.raises(InputError, match="needs --inconsistency"):
        recipe("visdial_text", long, text, corrupt="alternate")


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_heads_only_leaves_the_rest_alone(shards, text, tmp_path, precision):
    changes = {"steps": 2, "lr": 0.1, "warmup": 0.0, "weight_decay": 0.5, "precision": precision}
    settings = recipe("visdial_text_heads", shards, text, out=tmp_path, **changes)
    train("heads", settings)
    before, after = (
        load_file(folder / "model.safetensors") for folder in (text, tmp_path / "last")
    )
    heads = {name for name in before if name.startswith(("match_head", "word_head"))}
    assert {name for name in before if not torch.equal(before[name], after[name])} == heads

    trainer, tracked = updates(settings), []
    trainer.task.model.encoder.register_forward_hook(lambda *a: tracked.append(a[2][0].grad_fn))
    assert gradients(trainer)[1].keys() == heads
    assert tracked == [None]


def test_nsp_alone_masks_tokens_but_predicts_none(shards, text):
    alone, both = (updates(recipe(n, shards, text)) for n in ("visdial_text_nsp", "visdial_text"))
    one, other = (t.batch(1).passes[0].batch.chunk.inputs.text for t in (alone, both))
    assert torch.equal(one.tokens, other.tokens)
    assert MASK in one.tokens
    assert alone.batch(1).names == ["nsp"]
    alone.task.model.word_head.register_forward_hook(lambda *_: pytest.fail("the word head ran"))
    assert not gradients(alone)[1]["word_head.bias"].any()


def test_zero_shot_scores_the_untouched_model(shards, text, tmp_path):
    metrics = train("zero", recipe("visdial_text_zero_shot", shards, text, out=tmp_path / "run"))
    assert read_log(tmp_path / "run") == []
    assert metrics == run(Evaluation(checkpoint=(text,), data=shards, out=tmp_path, device="cpu"))


@pytest.mark.parametrize("history", [0, 2, 4, 6, 10])
def test_history_rounds_limit_what_training_reads(long, text, history):
    task = updates(recipe("visdial_text", long, text, history_rounds=history)).task
    for item, example in enumerate(task.reader.read(task.items, task.sampling)):
        earlier = item % 8
        utterances = 2 * min(earlier, history) + 1 + (earlier < history)
        assert (example.round.context == SEP).sum() == utterances


@pytest.mark.parametrize("score", ["z0", "difference"])
@pytest.mark.parametrize("target", ["softmax", "normalised"])
def test_the_dense_loss_with_either_target_and_score(shards, tiny, monkeypatch, target, score):
    changes = {"dense_target": target, "dense_score": score, "options": 5, "dropout": 0.0}
    trainer = updates(recipe("visdial_dense", shards, tiny, batch_size=6, **changes), torch.float64)
    task = trainer.task
    relevance = task.reader.relevance(task.items)
    relevance[0] = 0
    monkeypatch.setattr(task.reader, "relevance", lambda i: relevance[task.items.searchsorted(i)])

    terms = []
    for example, row in zip(task.reader.read(task.items, task.sampling), relevance, strict=True):
        z = task.model(pack([Piece(example, 0, 5)], False).inputs).match.detach().numpy()
        q = np.exp(z[:, 0] - z[:, 1] * (score == "difference"))
        r = row[example.round.option_ids].astype(float)
        y = np.exp(r) if target == "softmax" else r
        if y.any():
            pairs = zip(y / y.sum(), q / q.sum(), strict=True)
            terms.append(sum(a * np.log(a / b) for a, b in pairs if a))
    assert (len(terms) == 6) == (target == "softmax")
    assert gradients(trainer)[0].item() == pytest.approx(np.mean(terms), rel=1e-9)


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_has_a_demo(tmp_path, monkeypatch, name):
    monkeypatch.setattr("vlfast.visdial.demo.DIALOGS", {"train": 8, "val": 1})
    steps = 0 if name.endswith("zero_shot") else 2
    flags = ["--recipe", name, "--out", str(tmp_path), "--device", "cpu", "--steps", "2"]
    assert 0 < train(*parse_recipe(flags))["mrr"] <= 1
    assert len(read_log(tmp_path)) == steps
