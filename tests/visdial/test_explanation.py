"""`Ranker.explain`, against the attention of the model written out plainly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import naive
from support.asking import TEXT_ONLY, random_regions, tiny_ranker
from support.helpers import TINY, TOKENIZER

from vlfast.data.features.regions import region_rows
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.visdial.explanation import Explanation, Word

DIALOG = "w1 w2", [("w3", "w4 w5")], "w6 w7"
REGIONS = random_regions(np.random.default_rng(0))


def plain_attention(monkeypatch, model, shared, option_layers):
    """Each layer's weights [queries, keys], for the option "w8 w9"."""
    ids = [TOKENIZER.cls]
    for text in "w1 w2", "w3", "w4 w5", "w6 w7", "w8 w9":
        ids += [*TOKENIZER.encode([text])[0].tolist(), TOKENIZER.sep]
    seen, attend = [], naive.attend

    def watched(queries, keys, heads, visible=None):
        # With one key's values at 1 and the rest at 0, attention returns that key's weights.
        columns = []
        for key in range(len(keys)):
            marked = keys.clone()
            marked.chunk(3, 1)[2][:] = (torch.arange(len(keys)) == key)[:, None]
            columns.append(attend(queries, marked, heads, visible).mean(1))
        seen.append(torch.stack(columns, 1))
        return attend(queries, keys, heads, visible)

    monkeypatch.setattr(naive, "attend", watched)
    rows, segments = region_rows(REGIONS), [1] * 4 + [0] * 2 + [1] * 3 + [0] * 3
    image = map(torch.from_numpy, (rows.features, rows.boxes))
    naive.logits(model, ids[:12], segments, ids[12:], *image, shared, option_layers)
    return seen


@pytest.mark.parametrize(("attention", "wide"), [("joint", None), ("shared", None), ("shared", 1)])
@pytest.mark.parametrize("config", [TINY, TEXT_ONLY], ids=["two_stream", "text"])
def test_weights_are_the_models_own(tmp_path, monkeypatch, config, attention, wide):
    config = replace(config, num_hidden_layers=3, t_biattention_id=(2,))
    ranker = tiny_ranker(tmp_path, config, attention=attention, option_layers=wide, deviation=0.5)
    found = ranker.explain(*DIALOG, "w8 w9", REGIONS)
    assert found.score == pytest.approx(ranker.rank(*DIALOG, ["w8 w9"], REGIONS)[0].score)
    seen = plain_attention(monkeypatch, ranker.model, attention == "shared", wide)

    of_text = [weights for weights in seen if len(weights) > 12]
    *lower, last = (weights[:, :12] for weights in of_text if weights.shape[1] > 12)
    tokens = sum(one[12:].mean(0) for one in lower) + last[-1 if attention == "shared" else 0]
    words = tokens[[1, 2, 4, 6, 7, 9, 10]]
    assert [(word.text, word.utterance) for word in found.words] == [
        (f"w{number}", utterance) for number, utterance in enumerate([0, 0, 1, 2, 2, 3, 3], 1)
    ]
    assert [word.weight for word in found.words] == pytest.approx(words / words.sum(), abs=1e-5)
    if config.two_stream:
        (weights,) = (one for one in of_text if one.shape[1] == 1 + len(REGIONS.boxes))
        assert [found.whole_image, *found.regions] == pytest.approx(weights[12:].mean(0), abs=1e-5)
        np.testing.assert_allclose(found.boxes * 100, REGIONS.boxes, atol=1e-4)
    else:
        assert found.regions.shape == (0,)
    assert not any(layer._forward_pre_hooks for layer in ranker.model.modules())


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"history_rounds": 1}, "w5 w6 w7 w8 w9"),
        ({"attention": "shared", "context_length": 13}, "w1 w2 w5 w6 w7 w8 w9"),
        ({"attention": "shared", "context_length": 5}, "w8 w9"),
    ],
)
def test_only_the_words_that_the_model_read_are_listed(tmp_path, inputs, expected):
    ranker = tiny_ranker(tmp_path, TEXT_ONLY, **inputs)
    found = ranker.explain("w1 w2", [("w3", "w4"), ("w5", "w6 w7")], "w8 w9", "w0")
    assert " ".join(word.text for word in found.words) == expected


def test_words_keep_their_spelling_and_gather_their_pieces():
    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", "?"]
    tokenizer = Tokenizer.from_vocabulary({piece: n for n, piece in enumerate(pieces)})
    expected = [("Cafés", slice(0, 2)), ("zzz", slice(2, 3)), ("?", slice(3, 4))]
    assert tokenizer.words(" Cafés  zzz?") == expected


def test_the_drawing_is_brightest_where_the_option_looks():
    boxes = np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]], np.float32)
    words = [Word("long" * 9, 0.1, 0)] * 9 + [Word("<b>日本", 0.1, 1)]
    found = Explanation("yes", 1.0, words, np.array([0.2, 0.7], np.float32), boxes, 0.1)
    drawn = np.asarray(found.draw(Image.new("RGB", (40, 20), "white")))
    unseen, weak, strong = (drawn[y, x, 0] for y, x in [(80, 480), (80, 160), (240, 480)])
    assert unseen < weak < strong == 255
    assert len(drawn) > 320 + 5 * 26  # the long line was wrapped
    assert found.draw().width == 640
