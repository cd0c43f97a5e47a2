"""Random rows, and rankers for them."""

from dataclasses import replace

import numpy as np
import pytest

from support.helpers import TINY, WORDS, write_checkpoint
from vlfast.visdial import Ranker, Regions

TEXT_ONLY = replace(TINY, two_stream=False)


def tiny_ranker(folder, config=TINY, device="cpu", **inputs):
    checkpoint = write_checkpoint(folder, config, **inputs)
    return Ranker.from_checkpoint(checkpoint, device=device, precision="float32")


def random_regions(rng):
    count = rng.integers(1, 7)
    corners = np.sort(rng.uniform(0, 99, (count, 2, 2)), axis=1).reshape(count, 4)
    return Regions(rng.normal(size=(count, TINY.v_feature_size)), corners, 100, 100)


def random_rows(count, seed=0):
    """Of any numbers of options and rounds. Neighbours often share their regions."""
    rng, regions = np.random.default_rng(seed), None

    def text(longest=5):
        return " ".join(rng.choice(WORDS, rng.integers(1, longest + 1)))

    for _ in range(count):
        regions = regions if regions and rng.random() < 0.5 else random_regions(rng)
        yield {
            "caption": text(8),
            "history": [(text(), text()) for _ in range(rng.integers(4))],
            "question": text(),
            "options": [text(3) for _ in range(rng.integers(1, 9))],
            "image": regions,
        }


def rank_alone(ranker, row):
    texts = row.get("caption", ""), row.get("history", []), row["question"], row["options"]
    return ranker.rank(*texts, row.get("image"))


def assert_same_ranking(found, expected, tolerance=1e-4):
    """Options whose scores differ only by rounding may change places."""
    assert sorted(option for option, _ in found) == sorted(option for option, _ in expected)
    assert dict(found) == pytest.approx(dict(expected), abs=tolerance)
    scores = [score for _, score in found]
    assert scores == sorted(scores, reverse=True)
