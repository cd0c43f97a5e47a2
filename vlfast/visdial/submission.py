"""EvalAI's ranks file: writing one, and reading one in the order of its dialogs."""

from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.files import listing, parse_image_id, read_json
from vlfast.errors import InputError
from vlfast.visdial.annotations import Dialogs

LAYOUT = 'A ranks file is [{"image_id", "round_id", "ranks": [the rank of each option, from 1]}].'


class _Entry(msgspec.Struct):
    image_id: int | str
    round_id: int
    ranks: list[int]


def ranks_bytes(
    image_ids: NDArray[np.integer], round_ids: NDArray[np.integer], ranks: NDArray[np.integer]
) -> bytes:
    entries = map(_Entry, image_ids.tolist(), round_ids.tolist(), ranks.tolist())
    return msgspec.json.encode(list(entries))


def read_ranks(path: Path, dialogs: Dialogs, dialogs_path: Path) -> NDArray[np.float32]:
    """[rounds, options]. The file must rank every round of the dialogs, in any order."""
    if not len(dialogs.gt_index) or (dialogs.gt_index < 0).any():
        raise InputError(
            f"{dialogs_path} lacks answer options or true answers. Give the val dialogs; a test "
            "submission is scored by EvalAI alone."
        )
    given = _read_entries(path, dialogs.option_count)
    keys = list(
        zip(dialogs.scored_image_ids.tolist(), dialogs.scored_round_ids.tolist(), strict=True)
    )
    if missing := [f"image {key[0]} round {key[1]}" for key in keys if key not in given]:
        raise InputError(
            f"{path} lacks {len(missing):,} of the {len(keys):,} rounds in {dialogs_path}: "
            f"{listing(missing, 5)}. Rank every round, and count rounds from 1."
        )
    if len(given) > len(keys):
        say(f"{len(given) - len(keys):,} entries of {path} are not in {dialogs_path}: left out.")
    return np.array([given[key] for key in keys], np.float32)


def _read_entries(path: Path, options: int) -> dict[tuple[int, int], list[int]]:
    given = {}
    every_rank = list(range(1, options + 1))
    for number, entry in enumerate(read_json(path, list[_Entry], LAYOUT)):
        try:
            key = parse_image_id(entry.image_id), entry.round_id
            if key in given:
                raise InputError("That round has an earlier entry. Keep one of them.")
            if sorted(entry.ranks) != every_rank:
                raise InputError(f"Its ranks must hold each number from 1 to {options} once.")
        except InputError as error:
            where = f"entry {number} (image {entry.image_id}, round {entry.round_id})"
            raise InputError(f"{path}, {where}: {error}") from None
        given[key] = entry.ranks
    return given
