"""Small random VCR shards, recipes and released files for tests."""

from dataclasses import replace

import numpy as np
import torch

from support.helpers import TOKENIZER, WORDS
from vlfast.data.sources import RELEASED_EMBEDDINGS, VISUAL_GENOME
from vlfast.recipes import RECIPES
from vlfast.vcr.annotations import Question
from vlfast.vcr.checkpoint import new_model
from vlfast.vcr.model import Config
from vlfast.vcr.prepare.samples import Embeddings, Images, write_vcr_split
from vlfast.vcr.released import released_state

SMALL = Config(feature_width=10, embedding_width=6, object_width=5, hidden=7, mlp_width=9)
OBJECTS = ["person", "w1", "person", "w2"]
DETECTIONS = 3


class World:
    """Ragged questions, with those of one image apart in the file."""

    def __init__(self, split, count=24, seed=0, config=SMALL):
        self.split, self.config = split, config
        self.rng = rng = np.random.default_rng(seed)
        self.features = rng.normal(size=(5, 1 + len(OBJECTS) + DETECTIONS, config.feature_width))
        self.features = self.features.astype(np.float16)
        self.questions = []
        for number in range(count):
            choices = [[self._sentence(longest) for _ in range(4)] for longest in (5, 11)]
            labels = [None, None] if split == "test" else rng.integers(4, size=2).tolist()
            name, image = f'{split},"{number}"', int(rng.integers(5))
            self.questions.append(
                Question(name, image, OBJECTS, self._sentence(6), *choices, *labels)
            )
        self.new_tags = [[self._matches(s) for s in q.sentences] for q in self.questions]
        self.embedded = {}  # (task, question, assumed answer): the item, its queries and responses

    def write(self, data, features=VISUAL_GENOME, embeddings=RELEASED_EMBEDDINGS, new_tags=True):
        write_vcr_split(
            data,
            self.split,
            self.questions,
            TOKENIZER,
            Images(features, lambda image: np.split(self.features[image], [1 + len(OBJECTS)])),
            embeddings and Embeddings(embeddings, self._embed),
            self.new_tags if new_tags else None,
        )
        return data

    def score(self, model, task, number, assumed=-1, new_tags=True):
        """Through the public API, from the sources and not the shards."""
        item, queries, responses = self.embedded[task, number, assumed]
        rows = item.attribute_rows + [1 + len(OBJECTS) + d for d in item.detections] * new_tags
        query_tags, *tags = ([t if t < len(rows) else 0 for t in words] for words in item.tags)
        objects = self.features[self.questions[number].image][rows]
        return model.score(objects, queries, [query_tags] * 4, responses, tags).cpu()

    def _embed(self, items, pairs):
        for item in items:
            shapes = [(length, self.config.embedding_width) for length in item.lengths]
            vectors = [self.rng.normal(size=shape).astype(np.float16) for shape in shapes]
            self.embedded[item.task, item.question, item.assumed] = item, vectors[:4], vectors[4:]
            yield from zip(vectors[:4], vectors[4:], strict=True)

    def _sentence(self, longest):
        rng = self.rng
        return [
            rng.integers(4, size=rng.integers(1, 3)).tolist()
            if rng.random() < 0.15
            else str(rng.choice(WORDS))
            for _ in range(rng.integers(1, longest + 1))
        ]

    def _matches(self, sentence):
        return {
            position: [int(self.rng.integers(DETECTIONS))]
            for position, token in enumerate(sentence)
            if isinstance(token, str) and self.rng.random() < 0.1
        }


def recipe(name, data, **changes):
    sizes = {size: getattr(SMALL, size) for size in ("object_width", "hidden", "mlp_width")}
    settings = sizes | {"batch_size": 6, "device": "cpu", "workers": 2, "lr": 1e-2} | changes
    return replace(RECIPES[name](), data=data, **settings)


def write_released(path, config=SMALL, seed=0):
    torch.manual_seed(seed)
    torch.save(released_state(new_model(config).state_dict(), config), path)
    return path
