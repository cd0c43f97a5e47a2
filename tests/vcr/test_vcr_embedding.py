import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import TINY, TOKENIZER, random_model, write_checkpoint
from support.vcr_bert import write_bert

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, load_any
from vlfast.vcr.bert.embedding import Embedder, embedding_source
from vlfast.vcr.bert.pairs import ADAPTED

TEXT = replace(TINY, two_stream=False, num_hidden_layers=3)


def sentence(rng, words, empty=0.2):
    counts = (rng.integers(1, 4, words) * (rng.random(words) >= empty)).astype(np.int32)
    return rng.integers(5, TOKENIZER.size, counts.sum(), np.int32), counts


def random_pairs():
    """Short ones, ones with no pieces, and ones where the response or both sides are cut."""
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(1, 9, (20, 2)), (20, 90), (120, 5), (3, 200), (70, 30), (0, 2), (2, 0)]
    pairs = [(sentence(rng, query), sentence(rng, response)) for query, response in sizes]
    pairs += [(sentence(rng, 2, 1), sentence(rng, 3)), (sentence(rng, 2), sentence(rng, 3, 1))]
    for total in 124, 125, 126:
        ones = np.ones(total, np.int32)
        pairs.append(((ones[:25] * 7, ones[:25]), (rng.integers(5, 40, total - 25), ones[25:])))
    return pairs


@torch.no_grad()
def expected(model, pair, limit):
    sides = [list(zip(p, np.repeat(np.arange(len(c)), c), strict=True)) for p, c in pair]
    while len(sides[0]) + len(sides[1]) + 3 > limit:
        del (sides[1] or sides[0])[0]
    query, response = ([int(piece) for piece, _ in side] for side in sides)
    ids = [TOKENIZER.cls, *query, TOKENIZER.sep, *response, TOKENIZER.sep]
    types = [0] * (len(query) + 2) + [1] * (len(response) + 1)
    out = model(
        torch.tensor([ids]), token_type_ids=torch.tensor([types]), output_hidden_states=True
    )
    hidden = out.hidden_states[-2][0].numpy()

    for side, (_, counts), first in zip(sides, pair, (1, len(query) + 2), strict=True):
        owners = np.array([word for _, word in side])
        words = []
        for word in range(len(counts)):
            if not side:
                words.append(hidden[first])
                continue
            owner = min(owners[owners >= word], default=owners[-1])
            words.append(hidden[first + np.flatnonzero(owners == owner)].mean(0))
        yield np.reshape(words, (len(counts), hidden.shape[1]))


@pytest.mark.parametrize(
    ("layers", "positions", "max_rows"), [(3, 160, 4096), (3, 160, 100), (1, 32, 4096)]
)
def test_words_average_transformers_second_to_last_layer(tmp_path, layers, positions, max_rows):
    model, pairs = write_bert(tmp_path, layers, positions), random_pairs()
    embedder = Embedder(str(tmp_path), "cpu")
    embedder.max_rows = max_rows
    assert embedder.width == 16 and embedder.embed([]) == []
    for pair, result in zip(pairs, embedder.embed(pairs), strict=True):
        for ours, theirs in zip(result, expected(model, pair, min(positions, 128)), strict=True):
            assert ours.dtype == np.float16 and ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, rtol=2**-11, atol=2e-5)  # float16's rounding


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_rounds_no_worse_than_transformers_in_bf16(tmp_path):
    model, pairs = write_bert(tmp_path), random_pairs()
    exact = np.concatenate([side for pair in pairs for side in expected(model, pair, 128)])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = np.concatenate([side for pair in pairs for side in expected(model, pair, 128)])
    ours = np.concatenate([side for pair in Embedder(str(tmp_path)).embed(pairs) for side in pair])
    assert np.abs(ours - exact).mean() <= 3 * np.abs(rounded - exact).mean()


def test_the_last_layer_never_runs(tmp_path):
    embedder = Embedder(str(write_checkpoint(tmp_path, TEXT)), "cpu")
    ran = []
    for index, layer in enumerate(embedder._model.encoder.text_layers):
        layer.register_forward_hook(lambda *_, index=index: ran.append(index))
    embedder.embed(random_pairs()[:3])
    assert ran == [0, 1]


def test_ids_and_words_match_the_released_code(tmp_path, golden, real_data):
    tokenizer = Tokenizer.load("sentence-transformers/all-MiniLM-L6-v2")  # BERT's vocabulary
    config = replace(TEXT, vocab_size=tokenizer.size)
    weights = random_model(config).state_dict()
    Checkpoint("", config, weights, lambda: tokenizer).save(weights, tmp_path)
    embedder = Embedder(str(tmp_path), "cpu")

    def encode(words):
        pieces, offsets = embedder.tokenizer.encode(words)
        return pieces, np.diff(offsets)

    items = json.loads((golden.parent / "vcr" / "items.json").read_text())["items"]
    for task in (item[name] for item in items for name in ("answer", "rationale")):
        query = task["query_words"]
        for choice, response in enumerate(task["response_words"]):
            batch = embedder.batch([(encode(query), encode(response))])
            assert batch.text.tokens.tolist() == task["input_ids"][choice]
            owners = [-1] * len(batch.text.tokens)
            spans = np.split(batch.word_rows.numpy(), batch.word_starts[1:].numpy())
            for word, rows in zip([*range(len(query)), *range(len(response))], spans, strict=True):
                for row in rows:
                    owners[row] = word
            assert owners == task["word_index"][choice]


def test_the_source_follows_the_weights_that_matter(tmp_path):
    write_bert(tmp_path / "bert")
    source = Embedder(str(tmp_path / "bert"), "cpu").source
    assert Embedder(str(shutil.copytree(tmp_path / "bert", tmp_path / "b")), "cpu").source == source

    bert = load_any(str(tmp_path / "bert"), "--bert")
    ours = random_model(bert.config).state_dict() | bert.weights  # with heads, in our format
    bert.save(ours, tmp_path / "run" / "best")
    assert Embedder(str(tmp_path / "run"), "cpu").source == source

    for name, weight in ours.items():
        nudged = weight.clone()
        nudged.view(-1)[0] += 1e-3
        changed = embedding_source(replace(bert, weights=ours | {name: nudged})) != source
        assert changed == (name.startswith("encoder.") and "layers.2." not in name), name
    more_heads = replace(bert, config=replace(bert.config, num_attention_heads=4))
    assert embedding_source(more_heads) != source


def test_only_a_stock_model_is_announced_and_only_once(tmp_path, capsys):
    Embedder(str(write_checkpoint(tmp_path / "adapted", TEXT, **{ADAPTED: True})), "cpu")
    assert not capsys.readouterr().err
    for _ in range(2):
        Embedder(str(write_checkpoint(tmp_path / "stock", TEXT)), "cpu")
    assert capsys.readouterr().err.count("lower accuracy") == 1


def test_unusable_models_and_sentences_are_refused(tmp_path, tiny):
    with pytest.raises(InputError, match=r"two-stream.*vcr_bert"):
        Embedder(str(tiny))
    with pytest.raises(InputError, match="--bert"):
        Embedder(str(tmp_path / "absent"))

    pieces, counts = sentence(np.random.default_rng(0), 4)
    with pytest.raises(InputError, match="add up"):
        Embedder(str(write_checkpoint(tmp_path / "good", TEXT))).embed(
            [((pieces, counts + 1),) * 2]
        )
    damaged = write_checkpoint(tmp_path / "damaged", TEXT, deviation=float("nan"))
    with pytest.raises(InputError, match="not finite"):
        Embedder(str(damaged)).embed([((pieces, counts),) * 2])
