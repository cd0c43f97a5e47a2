"""EvalAI's ranks file: writing one, and reading one in the order of its dialogs."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.files.documents import listing, parse_image_id, read_json
from vlfast.errors import InputError
from vlfast.visdial.annotations import DialogNumber, Dialogs

LAYOUT = 'A ranks file is [{"image_id", "round_id", "ranks": [the rank of each option, from 1]}].'


class _Entry(msgspec.Struct, omit_defaults=True):
    image_id: int | str
    round_id: int
    ranks: list[int]
    dialog_number: DialogNumber | None = None  # where dialogs share an image, as EvalAI's never do


def ranks_bytes(keys: Iterable[tuple[int, int | None, int]], ranks: NDArray[np.integer]) -> bytes:
    """`keys` are each round's image id, dialog number and round id."""
    rows = zip(keys, ranks.tolist(), strict=True)
    return msgspec.json.encode([_Entry(image, turn, row, n) for (image, n, turn), row in rows])


def row_ranks_bytes(
    ids: Iterable[str], ranks: NDArray[np.integer], counts: NDArray[np.integer]
) -> bytes:
    """Of flat rows, each of which has its `counts` first options."""
    rows = zip(ids, ranks.tolist(), counts.tolist(), strict=True)
    return msgspec.json.encode([{"id": name, "ranks": row[:count]} for name, row, count in rows])


def read_ranks(path: Path, dialogs: Dialogs, dialogs_path: Path) -> NDArray[np.float32]:
    """[rounds, options]. The file must rank every round of the dialogs, in any order."""
    if not len(dialogs.gt_index) or (dialogs.gt_index < 0).any():
        raise InputError(
            f"{dialogs_path} lacks answer options or true answers. Give the val dialogs; a test "
            "submission is scored by EvalAI alone."
        )
    given, others = _read_entries(path, dialogs)
    keys = list(
        zip(dialogs.scored_dialogs.tolist(), dialogs.scored_round_ids.tolist(), strict=True)
    )
    if missing := [f"{dialogs.name(key[0])} round {key[1]}" for key in keys if key not in given]:
        raise InputError(
            f"{path} lacks {len(missing):,} of the {len(keys):,} rounds in {dialogs_path}: "
            f"{listing(missing, 5)}. Rank every round, and count rounds from 1."
        )
    if others := others + len(given) - len(keys):
        say(f"{others:,} entries of {path} are not in {dialogs_path}: left out.")
    return np.array([given[key] for key in keys], np.float32)


def _read_entries(path: Path, dialogs: Dialogs) -> tuple[dict[tuple[int, int], list[int]], int]:
    """The ranks by dialog and round id, and how many entries are of other dialogs."""
    given, others = {}, 0
    every_rank = list(range(1, dialogs.option_count + 1))
    for number, entry in enumerate(read_json(path, list[_Entry], LAYOUT)):
        try:
            dialog = dialogs.find(parse_image_id(entry.image_id), entry.dialog_number, path)
            if (dialog, entry.round_id) in given:
                raise InputError("That round has an earlier entry. Keep one of them.")
            if sorted(entry.ranks) != every_rank:
                raise InputError(
                    f"Its ranks must hold each number from 1 to {len(every_rank)} once."
                )
        except InputError as error:
            where = f"entry {number} (image {entry.image_id}, round {entry.round_id})"
            raise InputError(f"{path}, {where}: {error}") from None
        if dialog is None:
            others += 1
        else:
            given[dialog, entry.round_id] = entry.ranks
    return given, others
