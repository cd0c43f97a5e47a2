"""VisDial's files to a split: one sample an image, and one item a scored round.

A dialog's utterances are the caption, Q1, A1, ..., Qn, An, and then each scored round's options.
A sample has those of each of its dialogs in turn.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast import scores
from vlfast.arrays import Indices
from vlfast.console import say
from vlfast.data.features.stored import Members, RegionSource
from vlfast.data.manifest import Manifest
from vlfast.data.samples import Sample, encode
from vlfast.data.sharding import word_pieces, write_samples
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.workers import in_order, slices
from vlfast.data.writer import SplitWriter, write_split
from vlfast.ops.dispatch import extension
from vlfast.visdial.annotations import Dialogs, read_dialogs
from vlfast.visdial.dense import join_dense, read_dense
from vlfast.visdial.options import build_options
from vlfast.visdial.settings import METHOD
from vlfast.vision.flags import RegionFlags
from vlfast.vision.regions import open_regions

CHUNK = 16384  # rounds whose options are measured at a time
# The text of a dialog's options is over half of its sample, and only reports read it. Dense dialogs
# keep it, and so do this many: the first in the order that reports draw their examples in.
QUOTED = 1000


def shard_visdial(
    dialogs: Path,
    out: Path,
    split: str,
    tokenizer: Tokenizer,
    dense: Path | None = None,
    features: Sequence[Path] = (),
    feature_source: str | None = None,
    overwrite: bool = False,
    **flags: Any,
) -> None:
    """Writes the split `out/split`. With no regions it holds text alone.

    `flags` are the other fields of `RegionFlags`.
    """
    region_flags = RegionFlags(tuple(features), feature_source, **flags)
    inputs = {"--dialogs": dialogs, "--dense": dense}
    with write_split(out, split, overwrite, inputs) as writer:
        dense_rounds = read_dense(dense) if dense else None
        given = read_dialogs(dialogs)
        count, images = len(given.image_ids), list(given.by_image)
        if len(images) < count:
            say(f"{dialogs} has {count:,} dialogs about {len(images):,} images.")
        source = open_regions(region_flags, images)
        relevance: dict[int, NDArray[np.float32]] = {}  # by dialog
        dense_positions = np.empty(0, np.int64)
        if dense_rounds:
            joined = join_dense(given, dense_rounds)
            owners = given.scored_dialogs[joined.rows].tolist()
            relevance = dict(zip(owners, joined.values, strict=True))
            dense_positions = given.scored[joined.rows]
        complete = build_options(given)
        dense_rows, built = complete.scored.searchsorted(dense_positions), complete is not given
        manifest = write_dialogs(
            writer, split, complete, tokenizer, source, dense_rows, relevance, built
        )
    kind = f"{manifest.feature_width}-wide features" if source else "text only"
    say(
        f"Wrote {out / split}: {count:,} dialogs, {len(complete.scored):,} rounds of "
        f"{complete.option_count} options, {len(relevance):,} dense rounds, {kind}."
    )


def write_dialogs(
    writer: SplitWriter,
    split: str,
    dialogs: Dialogs,
    tokenizer: Tokenizer,
    source: RegionSource | None,
    dense: Indices,
    relevance: Mapping[int, NDArray[np.float32]],
    built_options: bool = False,
) -> Manifest:
    """`dense` are places among the scored rounds, and `relevance` is theirs by dialog.

    `source` has the images in the order of `dialogs.by_image`.
    """
    text = _Text(dialogs, tokenizer)
    image_ids, groups = list(dialogs.by_image), list(dialogs.by_image.values())
    shared = dialogs.numbers is not None
    kept = writer.resume(
        word_pieces=(text.ids, text.offsets, text.captions, text.turns),
        built_options=dialogs.options if built_options else None,
        **({"image_ids": dialogs.image_ids} if shared or dialogs.rows else {}),
        **(source.inputs if source else {}),
    )
    quoted = set(scores.sample(image_ids, len(image_ids) if dialogs.rows else QUOTED))
    no_relevance = np.empty(0, np.float32)

    def make(sample: int, image: Members) -> Sample:
        own, image_id = groups[sample], image_ids[sample]
        grades = np.concatenate([relevance.get(dialog, no_relevance) for dialog in own])
        records = [dialogs.record(n, sample in quoted or n in relevance) for n in own]
        record = {"image_id": image_id, "dialogs": records} if shared else records[0]
        return encode(f"{image_id:012d}", record, text.members(own) | {"relevance": grades} | image)

    unit = "images" if shared or dialogs.rows else "dialogs"
    write_samples(writer, range(kept, len(groups)), make, source, f"Sharding {split}", unit)

    rounds = text.items()
    rounds["dense"] = np.zeros(len(dialogs.scored), np.int32)
    rounds["dense"][dense] = 1
    if shared:
        sizes = [len(relevance.get(dialog, ())) for dialog in range(len(dialogs.image_ids))]
        rounds = _by_image(rounds, groups, text.utterance_counts(), np.array(sizes))
    regions = writer.rows("boxes") if source else np.zeros(len(groups))
    rounds["regions"] = regions[rounds["sample"]].astype(np.int32)
    return writer.finish(
        METHOD,
        {"rounds": rounds},
        tokenizer,
        source.feature_source if source else None,
        {"options": dialogs.option_count, "built_options": built_options},
    )


def _by_image(
    rounds: dict[str, NDArray[Any]], groups: list[list[int]], utterances: Indices, grades: Indices
) -> dict[str, NDArray[Any]]:
    """Turns the table of one sample a dialog into that of one sample a group of dialogs.

    `utterances` and `grades` are how many of those each dialog has.
    """
    stored, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    places = stored.argsort()[rounds["sample"]]  # of each round's dialog, among the stored ones

    def firsts(counts: Indices) -> NDArray[np.int32]:
        starts = counts[stored].cumsum() - counts[stored]
        return (starts - starts[sizes.cumsum() - sizes].repeat(sizes))[places].astype(np.int32)

    rounds = rounds | {
        "sample": np.arange(len(groups), dtype=np.int32).repeat(sizes)[places],
        "first_utterance": firsts(utterances),
        "first_option": rounds["first_option"] + firsts(utterances),
        "first_relevance": firsts(grades),
        "place": np.arange(len(places), dtype=np.int32),
    }
    order = places.argsort(kind="stable")
    return {name: column[order] for name, column in rounds.items()}


class _Text:
    """The dialogs' utterances, as numbers of the file's strings, which are tokenised once."""

    def __init__(self, dialogs: Dialogs, tokenizer: Tokenizer) -> None:
        self.dialogs = dialogs
        # Answers come first, so that an option is its string's number. An unknown one is empty.
        answers = [*dialogs.answers, ""]
        texts = [*answers, *dialogs.questions, *dialogs.captions]
        self.ids, self.offsets = word_pieces(tokenizer, texts)
        first_caption = len(answers) + len(dialogs.questions)
        self.captions = first_caption + np.arange(len(dialogs.captions), dtype=np.int32)
        self.turns = np.stack([len(answers) + dialogs.question, dialogs.answer % len(answers)], 1)
        self.bounds = dialogs.scored_starts
        self.options_before = np.append(0, dialogs.option_counts.cumsum())  # each scored round
        self.ragged = bool((dialogs.option_counts < dialogs.option_count).any())

    def members(self, dialogs: Sequence[int]) -> Members:
        strings: list[Any] = []
        for dialog in dialogs:
            start, end = self.dialogs.starts[dialog : dialog + 2].tolist()
            options = self.dialogs.options[self.bounds[dialog] : self.bounds[dialog + 1]]
            options = options[options >= 0] if self.ragged else options
            strings += self.captions[dialog], self.turns[start:end], options
        tokens, offsets = extension.take_texts(
            self.ids, self.offsets, np.concatenate(strings, None)
        )
        return {"tokens": tokens, "offsets": offsets}

    def utterance_counts(self) -> Indices:
        """Of each dialog."""
        return 1 + 2 * np.diff(self.dialogs.starts) + np.diff(self.options_before[self.bounds])

    def items(self) -> dict[str, NDArray[Any]]:
        dialogs, scored = self.dialogs, self.dialogs.scored
        sample = dialogs.scored_dialogs
        first = dialogs.starts[sample]
        string_lengths = np.diff(self.offsets)
        caption_lengths, turn_lengths = string_lengths[self.captions], string_lengths[self.turns]
        before = np.concatenate([[0], np.cumsum(turn_lengths.sum(1) + 2)])  # with two SEPs
        history = before[scored] - before[first]

        answer_lengths = string_lengths[: len(dialogs.answers) + 1]  # so option -1 is empty

        def measure(rows: slice) -> NDArray[Any]:
            lengths = answer_lengths.take(dialogs.options[rows])
            return np.stack([lengths.max(1), lengths.sum(1)])

        longest, total = np.hstack(list(in_order(measure, slices(len(scored), CHUNK))))
        earlier_options = self.options_before[:-1] - self.options_before[self.bounds[sample]]
        columns = {
            "sample": sample,
            "round": scored - first,
            "first_option": 1 + 2 * np.diff(dialogs.starts)[sample] + earlier_options,
            "gt_index": dialogs.gt_index,
            # CLS caption SEP, the history, question SEP
            "context_length": caption_lengths[sample] + history + turn_lengths[scored, 0] + 3,
            "answer_length": turn_lengths[scored, 1],
            "longest_option": longest,
            "option_tokens": total,
            **({"option_count": dialogs.option_counts} if self.ragged else {}),
        }
        return dialogs.scored_ids | {
            name: column.astype(np.int32) for name, column in columns.items()
        }
