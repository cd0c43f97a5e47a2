"""VisDial's files to a split: one sample a dialog, and one item a scored round.

A sample's utterances are the caption, Q1, A1, ..., Qn, An, and then each scored round's options.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast import scores
from vlfast.console import say
from vlfast.data.features.stored import Members
from vlfast.data.samples import Sample, encode
from vlfast.data.sharding import word_pieces, write_samples
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.workers import in_order, slices
from vlfast.data.writer import write_split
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
        image_ids = given.image_ids.tolist()
        if given.numbers is not None:
            say(f"{dialogs} has {len(image_ids):,} dialogs about {len(set(image_ids)):,} images.")
        source = open_regions(region_flags, image_ids)
        relevance: dict[int, NDArray[np.float32]] = {}  # by dialog
        dense_positions = np.empty(0, np.int64)
        if dense_rounds:
            joined = join_dense(given, dense_rounds)
            owners = given.scored_dialogs[joined.rows].tolist()
            relevance = dict(zip(owners, joined.values, strict=True))
            dense_positions = given.scored[joined.rows]
        complete = build_options(given)
        text = _Text(complete, tokenizer)

        kept = writer.resume(
            word_pieces=(text.ids, text.offsets, text.captions, text.turns),
            built_options=None if complete is given else complete.options,
            **(source.inputs if source else {}),
        )
        quoted = {*relevance, *scores.sample(image_ids, QUOTED)}
        no_relevance = np.empty(0, np.float32)

        def make(sample: int, image: Members) -> Sample:
            arrays = text.members(sample) | {"relevance": relevance.get(sample, no_relevance)}
            record = complete.record(sample, sample in quoted)
            return encode(_key(image_ids[sample], record), record, arrays | image)

        left = range(kept, len(image_ids))
        write_samples(writer, left, make, source, f"Sharding {split}", "dialogs")

        rounds = text.items()
        rounds["dense"] = np.isin(complete.scored, dense_positions).astype(np.int32)
        regions = writer.rows("boxes") if source else np.zeros(len(image_ids))
        rounds["regions"] = regions[rounds["sample"]].astype(np.int32)
        manifest = writer.finish(
            METHOD,
            {"rounds": rounds},
            tokenizer,
            source.feature_source if source else None,
            {"options": complete.option_count, "built_options": complete is not given},
        )
    kind = f"{manifest.feature_width}-wide features" if source else "text only"
    say(
        f"Wrote {out / split}: {len(image_ids):,} dialogs, {len(complete.scored):,} rounds of "
        f"{complete.option_count} options, {len(relevance):,} dense rounds, {kind}."
    )


def _key(image_id: int, record: dict[str, Any]) -> str:
    """WebDataset would join neighbours that have one key."""
    number = record.get("dialog_number", 1)
    return f"{image_id:012d}-{number}" if number > 1 else f"{image_id:012d}"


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

    def members(self, sample: int) -> Members:
        start, end = self.dialogs.starts[sample : sample + 2].tolist()
        options = self.dialogs.options[self.bounds[sample] : self.bounds[sample + 1]]
        strings = [self.captions[sample], self.turns[start:end], options]
        tokens, offsets = extension.take_texts(
            self.ids, self.offsets, np.concatenate(strings, None)
        )
        return {"tokens": tokens, "offsets": offsets}

    def items(self) -> dict[str, NDArray[Any]]:
        dialogs, scored = self.dialogs, self.dialogs.scored
        sample = dialogs.scored_dialogs
        first = dialogs.starts[sample]
        string_lengths = np.diff(self.offsets)
        caption_lengths, turn_lengths = string_lengths[self.captions], string_lengths[self.turns]
        before = np.concatenate([[0], np.cumsum(turn_lengths.sum(1) + 2)])  # with two SEPs
        history = before[scored] - before[first]

        def measure(rows: slice) -> NDArray[Any]:
            lengths = string_lengths.take(dialogs.options[rows])
            return np.stack([lengths.max(1), lengths.sum(1)])

        longest, total = np.hstack(list(in_order(measure, slices(len(scored), CHUNK))))
        earlier_options = (np.arange(len(scored)) - self.bounds[sample]) * dialogs.option_count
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
        }
        return dialogs.scored_ids | {
            name: column.astype(np.int32) for name, column in columns.items()
        }
