"""Which option a label means."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from vlfast.errors import InputError

WHOLE = re.compile(r"([0-9]{1,9})(?:[.,]0+)?")  # a column with gaps is saved as floats


class AmbiguousLabel(InputError):
    pass


def readings(label: Any, options: Sequence[Any]) -> dict[str, int]:
    """The option that the label means as a `label_index`, and as a `label_text`, where it does."""
    found, text = {}, str(label).strip()
    whole = WHOLE.fullmatch(text)
    index = int(whole[1]) if whole else ascii_uppercase.find(text) if len(text) == 1 else -1
    if 0 <= index < len(options):
        found["label_index"] = index
    for place, option in enumerate(options):
        if isinstance(label, str):
            same = str(option).strip() == text
        else:  # where a file tells numbers from text, 2 is not the option "2"
            same = type(option) in (int, float) and option == label
        if same and ("label_text" not in found or place == index):
            found["label_text"] = place
    return found


def option_index(label: Any, options: Sequence[Any], kind: str) -> int:
    """`kind` is label_index, label_text, or label for either."""
    if kind == "label_text" and type(label) is int:
        label = str(label)
    meant = {place for how, place in readings(label, options).items() if kind in (how, "label")}
    if len(meant) > 1:
        raise AmbiguousLabel(
            f"Its label {label!r} is both an option's place and another option's text. Say which "
            "with --columns label_index=THEIRS or label_text=THEIRS."
        )
    if not meant:
        place = f"its place counted from 0, so up to {len(options) - 1}, or its letter from A"
        ways = {"label_index": place, "label_text": "its exact text"}
        raise InputError(
            f"Its label {str(label)[:60]!r} names none of its {len(options)} options. Give the "
            f"right option as {ways.get(kind) or ', or as '.join(ways.values())}. A row without "
            "a label leaves it empty."
        )
    return meant.pop()
