"""Reads rounds from shards: each one's context, options and image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vlfast.arrays import Indices
from vlfast.console import say
from vlfast.data.manifest import DELETE_FIRST, MANIFEST
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.examples import Example, Image, epoch_key, read_images
from vlfast.models.region_limit import RegionLimit, most_rows
from vlfast.ops.dispatch import extension
from vlfast.visdial.settings import PAPER_REGIONS, InputSettings, LongDialogs


@dataclass(frozen=True)
class Sampling:
    """How training reads a round: the true option first, then random others."""

    options: int
    seed: int
    fit_answer: bool  # cut the history to fit the true answer, not the longest option
    classes: bool  # also read the regions' class distributions


def input_settings(checkpoint: Checkpoint) -> tuple[InputSettings, RegionLimit]:
    limit = RegionLimit(checkpoint, checkpoint.inputs, PAPER_REGIONS)
    return replace(InputSettings.of(checkpoint.inputs), max_regions=limit.rows), limit


def round_rules(
    inputs: InputSettings,
    config: EncoderConfig,
    tokenizer: Tokenizer,
    sampling: Sampling | None = None,
) -> dict[str, int]:
    """The arguments of `extension.build_rounds`, within the model's number of positions."""
    positions = config.max_position_embeddings
    return {
        "cls": tokenizer.cls,
        "sep": tokenizer.sep,
        "max_rounds": inputs.history_rounds + 1,
        "max_length": positions if inputs.shared else min(inputs.max_length, positions),
        "max_context": min(inputs.context_length, positions * 7 // 8) if inputs.shared else 0,
        "sample": sampling.options if sampling else 0,
        "fit_answer": bool(sampling and sampling.fit_answer),
    }


class RoundReader:
    def __init__(
        self, split: Split, inputs: InputSettings, config: EncoderConfig, tokenizer: Tokenizer
    ) -> None:
        self.split, self.inputs, self.config, self.tokenizer = split, inputs, config, tokenizer
        self.table = split.items["rounds"]
        self.options: int = split.manifest.details["options"]
        # A sample ends with its last round's options. Format 1 has no other check of the count.
        ends = split.rows("offsets")[self.table["sample"][-1:]] - 1
        if (self.table["first_option"][-1:] + self.options != ends).any():
            raise InputError(
                f"{split.folder / MANIFEST} is damaged: the rounds do not have {self.options} "
                f"options. {DELETE_FIRST}"
            )

    @classmethod
    def of(cls, split: Split, model: Checkpoint) -> "RoundReader":
        inputs, limit = input_settings(model)
        if model.config.two_stream:
            limit.check(most_rows(split), split.folder)
        return cls(split, inputs, model.config, model.tokenizer)

    def select(
        self,
        usable: NDArray[np.bool_] | bool,
        long_dialogs: LongDialogs,
        answer: str = "longest_option",
    ) -> Indices:
        """The usable rounds. "discard" drops dialogs that outgrow the limit with their `answer`."""
        table, limit = self.table, self.inputs.max_length
        too_long = table["context_length"] + table[answer] + 1 > limit
        dropped = np.unique(table["sample"][too_long & (long_dialogs == "discard")])
        items = np.flatnonzero(usable & ~np.isin(table["sample"], dropped))
        if not len(items):
            raise InputError(
                f"Every dialog in {self.split.folder} is longer than {limit} tokens. "
                "Use --long-dialogs truncate."
            )
        if len(dropped):
            say(f"{self.split.folder}: discarding {len(dropped):,} dialogs over {limit} tokens.")
        return items

    def most_rows(self, items: Indices, options: int) -> NDArray[np.int64]:
        """Per item, an upper bound on its token and region rows with this many of its options."""
        table, inputs = self.table, self.inputs
        limit = inputs.context_length if inputs.shared else inputs.max_length
        common = np.minimum(table["context_length"][items], limit).astype(np.int64)
        if self.config.two_stream:
            common += table["regions"][items].clip(0, inputs.max_regions)
        own = np.minimum(table["option_tokens"][items], options * table["longest_option"][items])
        return common * (1 if inputs.shared else options) + own + options

    def read(
        self, items: Indices, sampling: Sampling | None = None, epoch: int = 0
    ) -> list[Example]:
        """Without `sampling`, every distinct option in file order."""
        samples = self.table["sample"][items]
        columns = (self.table[n][items].tolist() for n in ("round", "first_option", "gt_index"))
        first_key = epoch_key(sampling.seed, epoch) if sampling else 0
        requests = [
            (*dialog, position, first, self.options, answer, first_key ^ item)
            for item, dialog, position, first, answer in zip(
                items.tolist(), self._dialogs(samples), *columns, strict=True
            )
        ]
        rules = round_rules(self.inputs, self.config, self.tokenizer, sampling)
        rounds = extension.build_rounds(requests, **rules)
        images = self._images(samples, bool(sampling and sampling.classes))
        return [Example(one, image) for one, image in zip(rounds, images, strict=True)]

    def read_corrupted(
        self, items: Indices, jumbled: bool, copies: int, seed: int, epoch: int
    ) -> list[Example]:
        """For each item, `copies` corruptions of its dialog, which must have enough rounds."""
        table, first_key = self.table, epoch_key(seed, epoch)
        samples = table["sample"][items]
        starts, ends = (table["sample"].searchsorted(samples, side) for side in ("left", "right"))
        requests = []
        for item, dialog, start, end in zip(
            items, self._dialogs(samples), starts, ends, strict=True
        ):
            columns = (table[n][start:end].tolist() for n in ("round", "first_option", "gt_index"))
            answered = [
                (position, first, self.options, answer)
                for position, first, answer in zip(*columns, strict=True)
                if answer >= 0
            ]
            requests.append((*dialog, answered, first_key ^ int(item)))
        rules = round_rules(self.inputs, self.config, self.tokenizer)
        del rules["sample"], rules["fit_answer"]
        rounds = extension.corrupt_dialogs(requests, jumbled, copies, **rules)
        images = self._images(samples, False)
        return [Example(one, images[number // copies]) for number, one in enumerate(rounds)]

    def relevance(self, items: Indices) -> NDArray[np.float32]:
        """[items, options] for dense rounds, in file order."""
        rows = self.split.read_each(self.table["sample"][items], "relevance")
        return np.array(rows, np.float32).reshape(len(items), self.options)

    def _dialogs(self, samples: Indices) -> list[tuple[Indices, Indices]]:
        distinct, which = np.unique(samples, return_inverse=True)
        tokens, offsets = (self.split.read_each(distinct, name) for name in ("tokens", "offsets"))
        return [(tokens[at], offsets[at]) for at in which.tolist()]

    def _images(self, samples: Indices, classes: bool) -> Sequence[Image | None]:
        if not self.config.two_stream:
            return [None] * len(samples)
        return read_images(self.split, samples, self.inputs.max_regions, classes)
