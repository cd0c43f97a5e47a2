"""Generated VCR shards: random vectors, in sentences as long as VCR's."""

from pathlib import Path

import numpy as np

from benchmarks.sizes import VcrSize
from benchmarks.world import draw_lengths
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.vcr.annotations import CHOICES, Question, Sentence
from vlfast.vcr.demo import VOCABULARY, word_vectors
from vlfast.vcr.prepare.samples import Images, write_vcr_split
from vlfast.vcr.words import PERSON

SPLIT = "train"
QUESTIONS_PER_IMAGE, OBJECTS, DETECTIONS = 3, 9, 32
TAGGED_OBJECTS = 4  # that one question's words point to
TAG_SHARE, NEW_TAG_SHARE = 0.15, 0.02  # of words


def write_world(scratch: Path, size: VcrSize) -> Path:
    data = scratch / "vcr"
    if Split.exists(data, SPLIT):
        return data
    rng, words = np.random.default_rng(0), VOCABULARY[5:]

    def sentences(kind: str, count: int) -> list[Sentence]:
        return [
            [
                [pick % TAGGED_OBJECTS] if rng.random() < TAG_SHARE else words[pick]
                for pick in rng.integers(len(words), size=length).tolist()
            ]
            for length in draw_lengths(rng, kind, count)
        ]

    def matches(sentence: Sentence) -> dict[int, list[int]]:
        drawn = np.flatnonzero(rng.random(len(sentence)) < NEW_TAG_SHARE).tolist()
        return {at: [int(rng.integers(DETECTIONS))] for at in drawn}

    def read(image: int) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.random((1 + OBJECTS + DETECTIONS, size.model.feature_width), np.float32)
        return rows[: 1 + OBJECTS], rows[1 + OBJECTS :]

    questions = [
        Question(
            str(number),
            number // QUESTIONS_PER_IMAGE,
            [PERSON] * OBJECTS,
            tokens,
            sentences("vcr_answer", CHOICES),
            sentences("vcr_rationale", CHOICES),
            *rng.integers(CHOICES, size=2).tolist(),
        )
        for number, tokens in enumerate(sentences("vcr_question", size.questions))
    ]
    vectors = rng.normal(0, 0.5, (len(VOCABULARY), size.model.embedding_width)).astype(np.float16)
    write_vcr_split(
        data,
        SPLIT,
        questions,
        Tokenizer.from_vocabulary({word: i for i, word in enumerate(VOCABULARY)}),
        Images("generated", read),
        word_vectors("generated", vectors),
        [[matches(sentence) for sentence in question.sentences] for question in questions],
    )
    return data
