"""A dense file must have been made for the dialog file's order of options."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from vlfast.errors import InputError
from vlfast.visdial.annotations import read_dialogs
from vlfast.visdial.dense import _require_same_order, join_dense, read_dense


def is_refused(rng, rounds, true_rate):
    """Of rounds in which about 12 of 100 options are relevant, as in VisDial."""
    relevant = rng.random((rounds, 100)) < 0.12
    relevant[:, 0] = rng.random(rounds) < true_rate
    try:
        _require_same_order(relevant, np.zeros(rounds, np.int32), Path("a"), Path("b"))
    except InputError:
        return True
    return False


def test_honest_files_of_any_size_pass():
    rng = np.random.default_rng(0)
    assert not any(is_refused(rng, n, 0.88) for n in range(1, 60) for _ in range(20))
    assert not is_refused(rng, 2000, 0.6)
    assert not any(is_refused(rng, 6, 0) for _ in range(100))  # too few to tell


def test_shuffled_files_are_refused():
    rng = np.random.default_rng(0)
    assert all(is_refused(rng, 50, 0.12) for _ in range(200))


@pytest.mark.parametrize(
    "names", [("val.json", "val_dense.json"), ("dense_built.json.gz", "dense_built_dense.json.gz")]
)
def test_real_files_pass_only_in_their_own_order(real_data, names):
    dialogs = read_dialogs(real_data / "visdial" / names[0])
    dense = read_dense(real_data / "visdial" / names[1])
    assert len(join_dense(dialogs, dense).rows) == len(dense.rounds)
    for key, entry in dense.rounds.items():
        join_dense(dialogs, replace(dense, rounds={key: entry}))
    rng = np.random.default_rng(0)
    for reorder in rng.permutation, np.flip, lambda values: np.roll(values, 1):
        rounds = {key: (turn, reorder(values)) for key, (turn, values) in dense.rounds.items()}
        with pytest.raises(InputError, match=rf"{names[1]} was made for another order.* 88%"):
            join_dense(dialogs, replace(dense, rounds=rounds))
