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
from vlfast.visdial.stored import StoredRounds


@dataclass(frozen=True)
class Sampling:
    """How training reads a round: the true option first, then random others."""

    options: int
    seed: int
    fit_answer: bool  # cut the history to fit the true answer, not the longest option
    classes: bool  # also read the regions' class distributions


def input_settings(checkpoint: Checkpoint) -> tuple[InputSettings, RegionLimit]:
    limit = RegionLimit(checkpoint, checkpoint.inputs, PAPER_REGIONS)
    inputs = InputSettings.of(checkpoint.inputs)
    possible = range(1, checkpoint.config.num_hidden_layers if inputs.shared else 0)
    if inputs.option_layers not in (None, *possible):
        raise InputError(
            f"{checkpoint.source} records option_layers = {inputs.option_layers!r}, which does not "
            "suit its attention and depth. Copy the checkpoint again."
        )
    return replace(inputs, max_regions=limit.rows), limit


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


class RoundReader(StoredRounds):
    def __init__(
        self, split: Split, inputs: InputSettings, config: EncoderConfig, tokenizer: Tokenizer
    ) -> None:
        super().__init__(split)
        self.inputs, self.config, self.tokenizer = inputs, config, tokenizer
        # A sample ends with its last round's options. Format 1 has no other check of the count.
        ends = split.rows("offsets")[self.table["sample"][-1:]] - 1
        if (self.table["first_option"][-1:] + self.option_counts[-1:] != ends).any():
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
        dropped = np.unique(self.dialogs[too_long & (long_dialogs == "discard")])
        items = np.flatnonzero(usable & ~np.isin(self.dialogs, dropped))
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
        counts = np.minimum(self.option_counts[items], options)
        own = np.minimum(table["option_tokens"][items], counts * table["longest_option"][items])
        return common * (1 if inputs.shared else counts) + own + counts

    def read(
        self, items: Indices, sampling: Sampling | None = None, epoch: int = 0
    ) -> list[Example]:
        """Without `sampling`, every distinct option in file order."""
        first_key = epoch_key(sampling.seed, epoch) if sampling else 0
        requests = [
            (*dialog, *question, first_key ^ item)
            for item, dialog, question in zip(
                items.tolist(), self._utterances(items), self._questions(items), strict=True
            )
        ]
        rules = round_rules(self.inputs, self.config, self.tokenizer, sampling)
        rounds = extension.build_rounds(requests, **rules)
        images = self._images(items, bool(sampling and sampling.classes))
        return [Example(one, image) for one, image in zip(rounds, images, strict=True)]

    def read_corrupted(
        self, items: Indices, jumbled: bool, copies: int, seed: int, epoch: int
    ) -> list[Example]:
        """For each item, `copies` corruptions of its dialog, which must have enough rounds."""
        first_key, dialogs = epoch_key(seed, epoch), self.dialogs
        starts, ends = (dialogs.searchsorted(dialogs[items], side) for side in ("left", "right"))
        requests = []
        for item, dialog, start, end in zip(
            items, self._utterances(items), starts, ends, strict=True
        ):
            answered = [one for one in self._questions(np.arange(start, end)) if one[-1] >= 0]
            requests.append((*dialog, answered, first_key ^ int(item)))
        rules = round_rules(self.inputs, self.config, self.tokenizer)
        del rules["sample"], rules["fit_answer"]
        rounds = extension.corrupt_dialogs(requests, jumbled, copies, **rules)
        images = self._images(items, False)
        return [Example(one, images[number // copies]) for number, one in enumerate(rounds)]

    def _questions(self, items: Indices) -> list[tuple[int, int, int, int]]:
        """Each round's place in its dialog, its first option there, its options and its answer."""
        firsts = self.table["first_option"][items] - self.first_utterances[items]
        rounds, answers = self.table["round"][items], self.table["gt_index"][items]
        columns = rounds, firsts, self.option_counts[items], answers
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _utterances(self, items: Indices) -> list[tuple[Indices, Indices]]:
        """The tokens and their offsets, from each round's caption on."""
        distinct, which = np.unique(self.table["sample"][items], return_inverse=True)
        tokens, offsets = (self.split.read_each(distinct, name) for name in ("tokens", "offsets"))
        found = []
        for at, first in zip(which.tolist(), self.first_utterances[items].tolist(), strict=True):
            own, bounds = tokens[at], offsets[at]
            if first:
                own, bounds = own[bounds[first] :], bounds[first:] - bounds[first]
            found.append((own, bounds))
        return found

    def _images(self, items: Indices, classes: bool) -> Sequence[Image | None]:
        if not self.config.two_stream:
            return [None] * len(items)
        samples = self.table["sample"][items]
        return read_images(self.split, samples, self.inputs.max_regions, classes)
