"""The demo's world: questions whose answers lie in one object's features alone.

Everyone and everything in an image has a colour, which the answer names, and a pattern, which the
rationale names. Four questions in five tag a person. The fifth, which begins with "what", names
a thing by an untagged noun, so without new tags a model can only guess at it and tops out at 0.85.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.vcr.annotations import CHOICES, NewTags, Question, Sentence
from vlfast.vcr.prepare.samples import Embedded, Embeddings, Images, Pair, write_vcr_split
from vlfast.vcr.words import NAMES, PERSON, Item

COLOURS = ["red", "green", "blue", "yellow"]
PATTERNS = ["stripes", "dots", "checks", "flowers"]
THINGS = ["cup", "hat", "bag"]  # an image's detections
PEOPLE = 4
IMAGES = {"train": 600, "val": 200, "test": 20}
SOURCE = "demo"
EMBEDDING_WIDTH = 32

_WORDS = ["how", "is", "dressed", "what", "colour", "the", "in", "it", "has", "?"]
_WORDS += [*COLOURS, *PATTERNS, *THINGS, *sorted({name.lower() for name in NAMES})]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]

Sight = Callable[[NDArray[np.integer]], Images]  # from [image, object, (colour, pattern)]


def write_demo(folder: Path, see: Sight | None = None, sizes: Mapping[str, int] = IMAGES) -> Path:
    """Returns the folder of the world's shards. Without `see`, features state the looks."""
    data = folder / "data"
    for split, size in sizes.items():
        if not Split.exists(data, split):
            _write_split(data, split, size, see)
    return data


def word_vectors(source: str, vectors: NDArray[np.floating]) -> Embeddings:
    """Stands in for BERT where each word is one piece: a fixed vector for each."""

    def embed(items: Sequence[Item], pairs: Sequence[Pair]) -> Iterator[Embedded]:
        return ((vectors[query[0]], vectors[response[0]]) for query, response in pairs)

    return Embeddings(source, embed)


def _write_split(data: Path, split: str, size: int, see: Sight | None) -> None:
    rng = np.random.default_rng(1 + list(IMAGES).index(split))
    # [image, object, (colour, pattern)]: the people, then the things.
    looks = rng.integers(CHOICES, size=(size, PEOPLE + len(THINGS), 2))
    signs = np.eye(CHOICES)[looks].reshape(*looks.shape[:2], -1)
    features = rng.normal(4 * np.pad(signs, ((0, 0), (1, 0), (0, 0))), 0.2)  # row 0 tells nothing

    questions: list[Question] = []
    new_tags: list[list[NewTags]] = []
    for image, objects in enumerate(looks):
        thing = int(rng.integers(len(THINGS)))
        asked: dict[int, Sentence] = {p: ["how", "is", [p], "dressed", "?"] for p in range(PEOPLE)}
        asked[PEOPLE + thing] = ["what", "colour", "is", "the", THINGS[thing], "?"]
        for subject, tokens in asked.items():
            orders = rng.permutation(CHOICES).tolist(), rng.permutation(CHOICES).tolist()
            question = Question(
                f"{split}-{len(questions)}",
                image,
                [PERSON] * PEOPLE,
                tokens,
                [["in", COLOURS[colour]] for colour in orders[0]],
                [["it", "has", PATTERNS[pattern]] for pattern in orders[1]],
            )
            if split != "test":
                labels = map(list.index, orders, objects[subject])
                question.answer_label, question.rationale_label = labels
            questions.append(question)
            found = {tokens.index(THINGS[thing]): [thing]} if subject >= PEOPLE else {}
            new_tags.append([found, *[{}] * (2 * CHOICES)])

    tokenizer = Tokenizer.from_vocabulary({word: i for i, word in enumerate(VOCABULARY)}, SOURCE)
    vectors = np.random.default_rng(0).normal(0, 0.5, (len(VOCABULARY), EMBEDDING_WIDTH))
    images = Images(SOURCE, lambda n: (features[n, : 1 + PEOPLE], features[n, 1 + PEOPLE :]))
    embeddings = word_vectors(SOURCE, vectors)
    write_vcr_split(
        data, split, questions, tokenizer, see(looks) if see else images, embeddings, new_tags
    )
