"""A small split of plain arrays."""

import numpy as np

from support.data_files import small_tokenizer

SAMPLES = 30


def arrays(sample, seed=0):
    random = np.random.default_rng([seed, sample])
    return {
        "features": random.random((random.integers(1, 40), 24)).astype(np.float16),
        "tokens": random.integers(100, size=(sample % 4, 2), dtype=np.int32)[:, 1],
    }


def fill(split, seed=0, tokenizer=None):
    for sample in range(SAMPLES):
        split.add(f"{sample:04d}", {"text": "é" * sample}, arrays(sample, seed))
    items = {"pairs": {"sample": np.arange(2 * SAMPLES) // 2}}
    split.finish("test", items, tokenizer or small_tokenizer(), "detector", {"options": 4})
