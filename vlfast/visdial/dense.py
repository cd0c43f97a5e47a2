"""VisDial's dense-relevance files, checked and joined to their dialogs."""

import math
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.files.documents import listing, parse_image_id, read_json
from vlfast.errors import InputError
from vlfast.visdial.annotations import DialogNumber, Dialogs, dialog_name

LAYOUT = 'A dense file is [{"image_id", "round_id", "gt_relevance" or "relevance"}].'
HONEST_RATE = 0.75  # of true answers with some relevance, at the least; VisDial's val has 0.88
ODDS = 10_000  # of a shuffled file against an honest one, beyond which it is refused


@dataclass(frozen=True)
class Dense:
    path: Path
    # By image id and any dialog number: the round id and the relevance.
    rounds: dict[tuple[int, int | None], tuple[int, NDArray[np.float32]]]


@dataclass(frozen=True)
class Relevance:
    rows: NDArray[np.int64]  # [dense rounds], ascending indices of scored rounds
    values: NDArray[np.float32]  # [dense rounds, options]


class _Entry(msgspec.Struct):
    image_id: int | str
    round_id: int
    gt_relevance: list[float] | None = None
    relevance: list[float] | None = None
    dialog_number: DialogNumber | None = None


def read_dense(path: Path) -> Dense:
    dense = Dense(path, {})
    for number, entry in enumerate(read_json(path, list[_Entry], LAYOUT)):
        try:
            key = parse_image_id(entry.image_id), entry.dialog_number
            values = entry.gt_relevance or entry.relevance
            if not values:
                raise InputError(f"It has no relevance. {LAYOUT}")
            if entry.relevance and entry.relevance != values:
                raise InputError("Its gt_relevance and relevance differ. Keep one of them.")
            if not all(0 <= value <= 1 for value in values):
                raise InputError("Its relevance must lie between 0 and 1. Rescale it.")
            if key in dense.rounds:
                raise InputError(
                    "That image has an earlier entry. Keep one round a dialog, and tell an image's "
                    'dialogs apart by "dialog_number", from 1.'
                )
        except InputError as error:
            raise InputError(f"{path}, entry {number} (image {entry.image_id}): {error}") from None
        dense.rounds[key] = entry.round_id, np.array(values, np.float32)
    return dense


def join_dense(dialogs: Dialogs, dense: Dense) -> Relevance:
    """Finds each dense round among the scored rounds, by its dialog and its round id."""
    bounds, round_ids = dialogs.scored_starts, dialogs.scored_round_ids
    found: dict[int, tuple[int, NDArray[np.float32]]] = {}  # by dialog
    absent = []
    for key, (round_id, relevance) in dense.rounds.items():
        where = f"{dense.path}, {dialog_name(*key)}"
        if (dialog := dialogs.find(*key, dense.path)) is None:
            absent.append(key[0] if key[1] is None else dialog_name(*key))
            continue
        candidates = round_ids[bounds[dialog] : bounds[dialog + 1]].tolist()
        if dialog in found:
            raise InputError(f"{where} has two entries. Keep one round a dialog.")
        if round_id not in candidates:
            raise InputError(
                f"{where}: round_id is {round_id}, but the rounds with answer_options in "
                f"{dialogs.path} are: {listing(candidates) or 'none'}. Count rounds from 1, and "
                "give the dialog file that was annotated."
            )
        if len(relevance) != dialogs.option_count:
            raise InputError(
                f"{where}: {len(relevance)} relevance values for the {dialogs.option_count} "
                f"options in {dialogs.path}. Give one value an option."
            )
        found[dialog] = bounds[dialog] + candidates.index(round_id), relevance
    if not found:
        raise InputError(
            f"None of the {len(absent):,} images in {dense.path} has a dialog in {dialogs.path}. "
            "Give the dense annotations of the same split."
        )
    if absent:
        say(
            f"{len(absent):,} of the {len(dense.rounds):,} images in {dense.path} have no dialog "
            f"in {dialogs.path}, and are left out: {listing(absent, 5)}."
        )
    rows, values = zip(*(found[dialog] for dialog in sorted(found)), strict=True)
    joined = Relevance(np.array(rows, np.int64), np.stack(values))
    _require_same_order(joined.values > 0, dialogs.gt_index[joined.rows], dense.path, dialogs.path)
    return joined


def _require_same_order(
    relevant: NDArray[np.bool_], gt_index: NDArray[np.int32], dense: Path, dialogs: Path
) -> None:
    """A likelihood-ratio test. In another order, the true answer is relevant only by chance.

    By Markov's inequality, an honest file of any size fails it at most once in `ODDS` times.
    """
    chances = relevant.mean(1)
    telling = np.flatnonzero((gt_index >= 0) & (chances > 0) & (chances < HONEST_RATE))
    chances, hits = chances[telling], relevant[telling, gt_index[telling]]
    ratios = np.where(hits, chances / HONEST_RATE, (1 - chances) / (1 - HONEST_RATE))
    if np.log(ratios).sum() > math.log(ODDS):
        raise InputError(
            f"{dense} was made for another order of the options, or for other rounds, than those "
            f"of {dialogs}. The true answer is relevant in {hits.mean():.0%} of {len(hits):,} "
            f"rounds, where chance gives {chances.mean():.0%} and VisDial's own files 88%. Give "
            "the dialog file that was annotated, with its options in their first order."
        )
