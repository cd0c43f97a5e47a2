"""The shards that cases read, generated or the user's, and random models that fit them."""

import functools
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from benchmarks.fake_features import random_regions, write_tsv
from benchmarks.sizes import Size
from vlfast.arrays import Indices
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.settings import InputSettings
from vlfast.visdial.sharding import shard_visdial

# VisDial v1.0's word pieces: the mean, the gamma shape that gives its 95th percentile, the longest.
LENGTHS = {
    "caption": (12.5, 6.2, 51),
    "question": (5.4, 5.0, 22),
    "answer": (3.4, 0.42, 44),
    "option": (4.7, 1.0, 59),
    # VCR's words.
    "vcr_question": (7.2, 9.0, 16),
    "vcr_answer": (8.4, 6.0, 54),
    "vcr_rationale": (16.8, 3.8, 70),
}
ROUNDS, REGIONS = 10, 36
WRONG_ANSWERS = 5000
RELEVANT_SHARE = 0.12


@dataclass(frozen=True)
class World:
    split: Split
    tokenizer: Tokenizer
    scratch: Path
    _saved: dict[tuple[EncoderConfig, bool], Path] = field(default_factory=dict)

    @classmethod
    def open(cls, data: Path, name: str, text_encoder: str | None, scratch: Path) -> "World":
        split = Split(data, name)
        source = text_encoder or split.manifest.tokenizer
        tokenizer = Tokenizer.load(source)
        if tokenizer.vocabulary_hash != split.manifest.vocabulary_hash:
            raise InputError(
                f"{split.folder} was not sharded with the vocabulary of {source}. "
                "Name the right one with --text-encoder."
            )
        return cls(split, tokenizer, scratch)

    @property
    def has_images(self) -> bool:
        return self.split.manifest.feature_width is not None

    @property
    def note(self) -> str:
        return "" if self.has_images else "These shards have no images: the model is language-only."

    def fit(self, config: EncoderConfig) -> EncoderConfig:
        manifest = self.split.manifest
        return replace(
            config,
            vocab_size=self.tokenizer.size,
            two_stream=config.two_stream and self.has_images,
            v_feature_size=manifest.feature_width or config.v_feature_size,
            v_target_size=manifest.classes or config.v_target_size,
        )

    def checkpoint(self, config: EncoderConfig, shared: bool = False) -> Path:
        """A folder of random weights, the same on every call."""
        config = self.fit(config)
        if (config, shared) not in self._saved:
            source = self.split.manifest.feature_source if config.two_stream else None
            random = Checkpoint(
                "random", config, _weights(config), lambda: self.tokenizer, feature_source=source
            )
            folder = self.scratch / f"model{len(self._saved)}"
            inputs = asdict(InputSettings("shared")) if shared else {}
            replace(random, inputs=inputs).save(random.weights, folder)
            self._saved[config, shared] = folder
        return self._saved[config, shared]

    def model(self, config: EncoderConfig) -> Model:
        return load_checkpoint(self.checkpoint(config)).scoring_model()

    def reader(self, config: EncoderConfig, shared: bool) -> RoundReader:
        inputs = InputSettings("shared" if shared else "joint")
        return RoundReader(self.split, inputs, self.fit(config), self.tokenizer)

    def rounds(self, count: int) -> Indices:
        """The first rounds or, if they would not fill a dialog, rounds of typical lengths."""
        total = len(self.split.items["rounds"]["context_length"])
        if count >= min(ROUNDS, total):
            return np.arange(total)[:count]
        return self.rounds_at((np.arange(count) + 0.5) / count)

    def rounds_at(self, quantiles: ArrayLike) -> Indices:
        """Rounds with typical options, whose contexts' lengths are at these quantiles."""
        table = self.split.items["rounds"]
        lengths = table["context_length"]
        wanted = np.quantile(lengths, np.asarray(quantiles))[:, None]
        options = table["longest_option"], table["option_tokens"]  # these decide a peer's padding
        unusual = sum(abs(column / np.median(column) - 1) for column in options)
        return (abs(lengths / wanted - 1) + unusual).argmin(1)


def _weights(config: EncoderConfig) -> dict[str, torch.Tensor]:
    """BERT's scale at any width, and no zero bias or unit gain behind which a fault could hide."""
    generator = torch.Generator().manual_seed(0)
    weights = Model(config).state_dict()
    for name, weight in weights.items():
        deviation = 0.55 / weight.shape[1] ** 0.5 if weight.dim() > 1 else 0.02
        weight.normal_(1 if name.endswith("norm.weight") else 0, deviation, generator=generator)
    return weights


class Generated:
    """Files as users have theirs, written on first use. The words are made up."""

    def __init__(self, scratch: Path, size: Size) -> None:
        self._scratch, self._size = scratch, size

    @functools.cached_property
    def tsv(self) -> Path:
        """Bottom-up features of the images 0, 1, 2 and so on."""
        rng, config = np.random.default_rng(0), self._size.model
        sizes = REGIONS, config.v_feature_size, config.v_target_size
        images = ((image, random_regions(rng, *sizes)) for image in range(self._size.dialogs))
        return write_tsv(self._scratch / "features.tsv", images)[0]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        words = [*specials, *map(str, range(self._words))]
        return Tokenizer.from_vocabulary({word: i for i, word in enumerate(words)}, "generated")

    @functools.cached_property
    def world(self) -> World:
        dialogs, dense, data = (self._scratch / name for name in ("dialogs", "dense", "data"))
        for path, content in zip((dialogs, dense), self.annotations, strict=True):
            path.write_text(json.dumps(content))
        shard_visdial(dialogs, data, "val", self.tokenizer, dense, [self.tsv], "generated")
        return World(Split(data, "val"), self.tokenizer, self._scratch)

    @property
    def _words(self) -> int:
        return self._size.model.vocab_size - 5

    @functools.cached_property
    def annotations(self) -> tuple[Any, Any]:
        """The dialogs and the dense relevance, as in their JSON files."""
        rng, count, options = np.random.default_rng(0), self._size.dialogs, self._size.options

        def texts(kind: str, number: int) -> list[str]:
            lengths = draw_lengths(rng, kind, number)
            words = rng.integers(self._words, size=lengths.sum()).astype(str)
            return [" ".join(text) for text in np.split(words, lengths.cumsum()[:-1])]

        def turn(index: int) -> dict[str, Any]:  # its question and true answer are number `index`
            choices = (count * ROUNDS + rng.choice(WRONG_ANSWERS, options, replace=False)).tolist()
            place = int(rng.integers(options))
            choices[place] = index
            return {
                "question": index,
                "answer": index,
                "answer_options": choices,
                "gt_index": place,
            }

        dialogs: list[dict[str, Any]] = [
            {
                "image_id": i,
                "caption": text,
                "dialog": [turn(i * ROUNDS + r) for r in range(ROUNDS)],
            }
            for i, text in enumerate(texts("caption", count))
        ]
        dense = []
        for i, row in enumerate(draw_relevance(rng, count, options).tolist()):
            row[dialogs[i]["dialog"][i % ROUNDS]["gt_index"]] = 1.0
            dense.append({"image_id": i, "round_id": 1 + i % ROUNDS, "relevance": row})
        questions = texts("question", count * ROUNDS)
        answers = texts("answer", count * ROUNDS) + texts("option", WRONG_ANSWERS)
        return {"data": {"questions": questions, "answers": answers, "dialogs": dialogs}}, dense


def draw_lengths(rng: np.random.Generator, kind: str, count: int) -> NDArray[np.int64]:
    mean, shape, longest = LENGTHS[kind]
    lengths = 1 + rng.gamma(shape, (mean - 1) / shape, count).round()
    return lengths.clip(1, longest).astype(np.int64)


def draw_relevance(rng: np.random.Generator, rounds: int, options: int) -> NDArray[np.float32]:
    """In fifths, and with at least one relevant option a round."""
    relevant = rng.random((rounds, options)) < RELEVANT_SHARE - 1 / options
    relevant[np.arange(rounds), rng.integers(options, size=rounds)] = True
    return (relevant * rng.integers(1, 6, relevant.shape) / 5).astype(np.float32)
