"""Answer options for dialogs that have none, built as VisDial's were (Das et al. 2017).

A round gets its true answer, the 30 most common answers, the answers to the 50 most similar
questions, and then random answers until 100 differ.
"""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.errors import InputError
from vlfast.visdial.annotations import Dialogs

OPTIONS = 100
POPULAR, SIMILAR = 30, 50  # of every 100 options
CHUNK = 4096  # rounds at a time
WORD = re.compile(r"\w+")


def build_options(dialogs: Dialogs, seed: int = 0) -> Dialogs:
    """Gives options to every round of the dialogs with none. If all have some, returns them."""
    has_options = np.zeros(len(dialogs.image_ids), bool)
    has_options[dialogs.scored_dialogs] = True
    if has_options.all():
        return dialogs
    is_new = np.repeat(~has_options, np.diff(dialogs.starts))
    is_scored = is_new.copy()
    is_scored[dialogs.scored] = True
    rows = np.cumsum(is_scored) - 1  # each round's place among the scored rounds

    answered = np.flatnonzero(dialogs.answer >= 0)
    answer = _first_spelling(dialogs.answers)[dialogs.answer]
    pool, uses = np.unique(answer[answered], return_counts=True)
    count = dialogs.option_count or min(OPTIONS, len(pool))
    if len(pool) < max(count, 2):
        raise InputError(
            f"{dialogs.path} has dialogs without answer_options, and too few different answers "
            f"({len(pool)}) to build {max(count, 2)} options from. Give every round its options."
        )
    say(
        f"{dialogs.path}: {(~has_options).sum():,} of {len(has_options):,} dialogs have no "
        f"answer_options. Building {count} a round from the file's answers; metrics on these "
        "rounds are not comparable with published ones."
    )

    random = np.random.default_rng(seed)
    popular = pool[np.argsort(-uses, kind="stable")[: count * POPULAR // OPTIONS]]
    pool = random.permutation(pool)
    options = np.empty((rows[-1] + 1, count), np.int32)
    gt_index = np.empty(len(options), np.int32)
    if len(dialogs.scored):
        options[rows[dialogs.scored]] = dialogs.options
        gt_index[rows[dialogs.scored]] = dialogs.gt_index

    answered = random.permutation(answered)
    answered = answered[
        np.argsort(_ranks(dialogs.questions)[dialogs.question[answered]], kind="stable")
    ]
    span = min(count * SIMILAR // OPTIONS + 1, len(answered))
    places = np.flatnonzero(is_new[answered])
    for start in range(0, len(places), CHUNK):
        place = places[start : start + CHUNK]
        rounds = answered[place]
        similar = answered[
            np.clip(place - span // 2, 0, len(answered) - span)[:, None] + np.arange(span)
        ]
        # A run of the shuffled pool has no repeats, so it always fills the row.
        drawn = (random.integers(len(pool), size=(len(rounds), 1)) + np.arange(count)) % len(pool)
        candidates = [
            answer[rounds, None],
            np.broadcast_to(popular, (len(rounds), len(popular))),
            answer[similar],
            pool[drawn],
        ]
        chosen = _first_distinct(np.concatenate(candidates, 1), count)
        chosen[:, 0] = dialogs.answer[rounds]
        chosen = random.permuted(chosen, axis=1)
        options[rows[rounds]] = chosen
        gt_index[rows[rounds]] = (chosen == dialogs.answer[rounds, None]).argmax(1)
    return replace(dialogs, scored=np.flatnonzero(is_scored), options=options, gt_index=gt_index)


def _first_spelling(texts: list[str]) -> NDArray[np.int32]:
    """For each text, the first that differs from it only in case and spacing."""
    first: dict[str, int] = {}
    return np.array(
        [first.setdefault(" ".join(text.lower().split()), i) for i, text in enumerate(texts)],
        np.int32,
    )


def _ranks(questions: list[str]) -> NDArray[np.int64]:
    keys = [" ".join(WORD.findall(text.lower())) for text in questions]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.array([ranks[key] for key in keys])


def _first_distinct(candidates: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    """The first `count` different values of each row."""
    width = candidates.shape[1]
    keys = np.sort(candidates.astype(np.int64) << 32 | np.arange(width), axis=1)
    values, columns = keys >> 32, keys.astype(np.int32)
    columns[:, 1:][values[:, 1:] == values[:, :-1]] = width
    return np.take_along_axis(candidates, np.sort(columns, axis=1)[:, :count], 1)
