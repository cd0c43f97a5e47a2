"""Recognises an evaluation's files by their content, in a folder that has no record of them.

The first release wrote such folders, and a copy that leaves out hidden files makes one.
"""

import io
import json
import re
from pathlib import Path

import numpy as np

from vlfast.analysis.saved import OtherMethodError, load_scores, parse_scores
from vlfast.data.files.numpy_files import DAMAGE, read_npz
from vlfast.errors import InputError
from vlfast.scores import ANSWERS, METRICS, SCORES, SWEEP, Files, Scores, join
from vlfast.visdial.results import parse_sweep

NUMBER = re.compile(rb"(-?[0-9]+\.[0-9]+(?:e[+-]?[0-9]+)?)")
ROUNDING = 1e-9  # between two machines' figures from the same scores
PRECISION = 0.03  # between two devices' or precisions' results from the same model


def recognise(folder: Path, present: Files, new: Files) -> tuple[set[str], bool]:
    """The files that vlfast wrote, and whether the `new` ones repeat that evaluation."""
    if SCORES not in present:  # Conceptual Captions has metrics alone
        return _alike(present, new, PRECISION), True
    try:
        earlier = load_scores(folder / SCORES)
    except OtherMethodError:
        return _of_vqa(present, new), True
    except InputError:
        return set(), False
    ours = {SCORES} | _alike(present, earlier.files(), ROUNDING)
    if parse_sweep(present.get(SWEEP, b"")):
        ours.add(SWEEP)
    return ours, SCORES in new and _repeats(earlier, new[SCORES])


def _alike(one: Files, other: Files, tolerance: float) -> set[str]:
    """The text files that differ at most in their fractions, and in those by little."""

    def close(first: bytes, second: bytes) -> bool:
        parts = NUMBER.split(first), NUMBER.split(second)
        a, b = ([*map(float, own[1::2])] for own in parts)
        return parts[0][::2] == parts[1][::2] and np.allclose(a, b, tolerance, tolerance / 10)

    names = (one.keys() & other.keys()) - {SCORES}
    return {name for name in names if one[name] == other[name] or close(one[name], other[name])}


def _repeats(earlier: Scores, content: bytes) -> bool:
    try:
        old, new = join([earlier, parse_scores(io.BytesIO(content), SCORES)])
    except InputError:
        return False
    if old.tasks != new.tasks:
        return False
    pairs = ((old.arrays[task], new.arrays[task]) for task in old.tasks)
    return all((a - b).std(-1).mean() <= PRECISION * a.std(-1).mean() for a, b in pairs)


def _of_vqa(present: Files, new: Files) -> set[str]:
    """None, unless the same questions have nearly all the same answers."""
    try:
        old, now = (read_npz(io.BytesIO(files[SCORES]), SCORES) for files in (present, new))
        if not np.array_equal(old["question_id"], now["question_id"]):
            return set()
        kept = old["answer"] == now["answer"]
        entries = (json.loads(files.get(ANSWERS, new[ANSWERS])) for files in (present, new))
        same = np.array([first == second for first, second in zip(*entries, strict=True)])
    except (*DAMAGE, KeyError, TypeError):
        return set()
    if kept.mean() < 1 - PRECISION or not same[kept].all():
        return set()
    return {SCORES, ANSWERS} | _alike(present, {METRICS: new[METRICS]}, PRECISION)
