"""The demo's world: where animals live and what they eat, which a tiny BERT learns from nothing.

Every response is right for one animal and wrong for the others, so the response alone gives no
more than guessing does: 0.25 on each task.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.text.tokenizer_files import BERT_SPECIALS
from vlfast.models.config import EncoderConfig
from vlfast.models.demo import write_random
from vlfast.vcr.annotations import CHOICES, Question, Sentence
from vlfast.vcr.bert.settings import BertRecipe
from vlfast.vcr.prepare.samples import write_vcr_split

ANIMALS = [  # one for each choice
    ("cows", "meadow", "grass"),
    ("frogs", "pond", "flies"),
    ("owls", "barn", "mice"),
    ("seals", "sea", "fish"),
]
QUESTION, ANSWER, RATIONALE = "where do {} live ?", "the {}", "for {}"
QUESTIONS = {"train": 600, "val": 100}

WIDTH = 64
DEVIATION = 0.15  # with less, so narrow a model is slow to start relating the two sentences


def with_demo(recipe: BertRecipe, folder: Path) -> BertRecipe:
    """On the world's text-only shards and, without --init, a checkpoint of random weights."""
    words = " ".join([QUESTION, ANSWER, RATIONALE]).replace("{}", "").split()
    vocabulary = [*BERT_SPECIALS.values(), *words, *(word for facts in ANIMALS for word in facts)]
    tokenizer = Tokenizer.from_vocabulary({word: i for i, word in enumerate(vocabulary)}, "demo")
    data = folder / "data"
    for place, (split, count) in enumerate(QUESTIONS.items()):
        if not Split.exists(data, split):
            rng = np.random.default_rng(place)
            questions = [_question(rng, f"{split}-{number}") for number in range(count)]
            write_vcr_split(data, split, questions, tokenizer)

    config = EncoderConfig(
        vocab_size=tokenizer.size,
        hidden_size=WIDTH,
        num_attention_heads=2,
        num_hidden_layers=2,
        intermediate_size=WIDTH,
        two_stream=False,
    )
    untrained = write_random(folder, config, tokenizer, recipe.seed, DEVIATION)
    return replace(recipe, data=data, init=recipe.init or untrained)


def _question(rng: np.random.Generator, name: str) -> Question:
    animal = int(rng.integers(len(ANIMALS)))

    def choices(template: str, fact: int) -> tuple[list[Sentence], int]:
        order = rng.permutation(CHOICES).tolist()
        return [[*template.format(ANIMALS[i][fact]).split()] for i in order], order.index(animal)

    (answers, answer), (rationales, rationale) = choices(ANSWER, 1), choices(RATIONALE, 2)
    question: Sentence = [*QUESTION.format(ANIMALS[animal][0]).split()]
    return Question(name, name, [], question, answers, rationales, answer, rationale)
