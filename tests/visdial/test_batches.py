"""Contexts, sampled options, masks and splitting, against simple definitions."""

from collections import Counter

import numpy as np
import pytest
from support.helpers import TOKENIZER

from vlfast.models.examples import Example, Image, Piece
from vlfast.models.packing import Masking, bucket, pack
from vlfast.models.splitting import split_rounds
from vlfast.ops.dispatch import extension

CLS, SEP, MASK = TOKENIZER.cls, TOKENIZER.sep, TOKENIZER.mask
RULES = {"max_rounds": 11, "max_length": 256, "max_context": 0, "sample": 0, "fit_answer": False}


def build(dialog, options, key=0, answer=0, **rules):
    """`dialog` is the caption, then questions and answers up to the current question."""
    utterances = dialog + options
    tokens = np.array([token for utterance in utterances for token in utterance], np.int32)
    offsets = np.cumsum([0, *map(len, utterances)])
    request = tokens, offsets, len(dialog) // 2 - 1, len(dialog), len(options), answer, key
    return extension.build_rounds([request], CLS, SEP, **RULES | rules)[0]


def words(rng, longest, count):
    return [rng.integers(5, 45, rng.integers(longest + 1)).tolist() for _ in range(count)]


def whole(one, image=None):
    return Piece(Example(one, image), 0, len(one.option_ids))


@pytest.mark.parametrize("seed", range(40))
def test_contexts_lose_their_oldest_rounds_and_then_follow_the_round_limit(seed):
    rng = np.random.default_rng(seed)
    dialog, options = words(rng, 7, 2 * rng.integers(1, 11)), words(rng, 9, 5)
    max_rounds, shared = int(rng.integers(1, 12)), seed % 2
    one = build(dialog, options, max_rounds=max_rounds, max_length=60, max_context=40 * shared)

    caption, *turns = dialog
    limit = 40 if shared else 60 - 1 - max(map(len, options))
    while 1 + sum(len(utterance) + 1 for utterance in [caption, *turns]) > limit:
        turns = turns[2:]
    kept = turns[1 - 2 * max_rounds :] if len(turns) // 2 + 1 >= max_rounds else [caption, *turns]
    assert one.context.tolist() == [CLS] + [t for utterance in kept for t in [*utterance, SEP]]
    assert np.diff(one.option_offsets)[one.slots].tolist() == [len(o) + 1 for o in options]


def test_huge_utterances_are_cut_to_fit():
    one = build([[7] * 300, [8] * 20], [[9] * 400, [10]])
    assert one.context.tolist() == [CLS, *[7] * 105, SEP, *[8] * 20, SEP]
    assert np.diff(one.option_offsets).tolist() == [128, 2]
    one = build([[7] * 300, [8] * 300], [[9] * 400], max_length=512, max_context=224)
    assert one.context.tolist() == [CLS, SEP, *[8] * 221, SEP]
    assert one.option_offsets[-1] == 512 - 224


def test_sampling_is_uniform_without_replacement_and_puts_the_answer_first():
    options = [[token] for token in range(10, 20)]
    seen = Counter()
    for key in range(3000):
        first, *others = build([[5], [6]], options, key, answer=4, sample=4).option_ids.tolist()
        assert first == 4
        assert len({first, *others}) == 4
        seen.update(others)
    assert all(abs(seen[option] - 1000) < 100 for option in range(10) if option != 4)


def test_negatives_that_do_not_fit_are_the_last_resort():
    rules = {"sample": 2, "fit_answer": True, "max_length": 10}
    options = [[10, 10], [11] * 9, [12] * 4, [13] * 5]
    assert {build([[5], [6]], options, key, **rules).option_ids[1] for key in range(30)} == {2}
    assert build([[5], [6]], options[:2], **rules).option_offsets.tolist() == [0, 3, 6]


@pytest.mark.parametrize("shared", [False, True])
def test_token_masking(shared):
    rng = np.random.default_rng(0)
    pieces = [whole(build(words(rng, 9, 12), words(rng, 9, 6), key)) for key in range(150)]
    plain = pack(pieces, shared).inputs.text
    chunk = pack(pieces, shared, Masking(TOKENIZER, 0.15, 0.0))
    text = chunk.inputs.text
    rows = text.layout.kept[text.layout.masked]

    assert rows.tolist() == (text.tokens != plain.tokens).nonzero()[:, 0].tolist()
    assert (text.tokens[rows] == MASK).all()
    assert chunk.word_labels.tolist() == plain.tokens[rows].tolist()
    allowed = ((plain.tokens != CLS) & (plain.tokens != SEP)).numpy()
    if shared:
        allowed &= text.layout.plan.own[:, 1] == 0
    assert allowed[rows].all()
    assert chunk.masked_words / allowed.sum() == pytest.approx(0.15, abs=0.012)


def test_region_masking_is_drawn_once_a_round():
    image = Image(np.ones((37, 4), np.float16), np.ones((37, 5), np.float32), np.eye(37))
    pieces = [whole(build([[5], [6]], [[7], [8]], key), image) for key in range(500)]
    chunk = pack(pieces, False, Masking(TOKENIZER, 0.0, 0.15))
    regions = chunk.inputs.regions
    rows = regions.layout.kept[regions.layout.masked].numpy()
    chosen = np.isin(np.arange(500 * 2 * 37), rows).reshape(500, 2, 37)
    zeroed = (regions.features[regions.sources] == 0).all(1).numpy().reshape(500, 2, 37)

    assert (chosen[:, 0] == chosen[:, 1]).all()
    assert chosen.any(2).all()
    assert not chosen[..., 0].any()
    assert zeroed[..., 0].any()
    assert not (zeroed & ~chosen)[..., 1:].any()
    assert zeroed.mean() == pytest.approx(0.15 * 0.9, abs=0.008)
    assert chosen[..., 1:].mean() == pytest.approx(0.15 + 0.85 / 36, abs=0.008)
    assert chunk.region_targets.argmax(1).tolist() == (rows % 37).tolist()
    assert regions.boxes.all()
    assert image.features.all()


@pytest.mark.parametrize(("seed", "shared"), [(seed, seed % 2 == 1) for seed in range(20)])
def test_splitting_keeps_every_option_in_order_within_the_budget(seed, shared):
    rng = np.random.default_rng(seed)
    image = Image(np.ones((3, 4)), np.ones((3, 5)))
    examples = [Example(build(words(rng, 6, 4), words(rng, 6, 9)), image) for _ in range(8)]
    max_rows = int(rng.integers(10, 90 if shared else 500))
    passes = split_rounds(examples, shared, max_rows)

    flat = [
        (id(piece.example), option)
        for chunks in passes
        for pieces in chunks
        for piece in pieces
        for option in range(piece.first, piece.end)
    ]
    assert flat == [(id(e), i) for e in examples for i in range(len(e.round.option_ids))]
    for chunks in passes:
        assert len(chunks) == 1 or len({id(p.example) for pieces in chunks for p in pieces}) == 1
        for pieces in chunks:
            inputs = pack(pieces, shared).inputs
            rows = len(inputs.text.tokens) + len(inputs.regions.sources)
            assert rows <= max_rows or len(inputs.text.layout.pooled) == 1


def test_buckets_are_few_and_tight():
    sizes = range(4096, 8192)
    assert all(size <= bucket(size, 8) <= 1.125 * size for size in sizes)
    assert len({bucket(size, 8) for size in sizes}) == 9


@pytest.mark.parametrize(
    "request_",
    [
        ([1], [0, 2, 2, 2], 0, 2, 1, 0, 0),
        ([1], [0, 1, 1, 1], 1, 2, 1, 0, 0),
        ([1], [0, 1, 1, 1], 0, 2, 2, 0, 0),
        ([1], [0, 1, 1, 1], 0, 2**31 - 1, 1, 0, 0),
        ([1], [0, 1, 1, 1], 2**30, 2, 1, 0, 0),
    ],
)
def test_a_request_outside_its_arrays_is_refused(request_):
    with pytest.raises(ValueError, match=r"offsets|round"):
        extension.build_rounds([request_], CLS, SEP, **RULES)
