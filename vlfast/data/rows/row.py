"""One question with its options, checked."""

import ast
import itertools
import numbers
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from vlfast.data.rows.columns import LABELS, Columns, is_empty
from vlfast.data.rows.labels import option_index
from vlfast.errors import InputError

EXAMPLES = {
    "options": '["red", "green"], or name a column for each with --columns options=A,B,C,D',
    "history": '[["is it day?", "yes"], ["any clouds?", "no"]]',
    "relevance": "[1, 0.5, 0]",
}
OWN_NAMES = Columns()


@dataclass(frozen=True)
class Row:
    id: str | int  # as given, or else the row's number from 1
    question: str
    options: list[str]
    image: Any = None  # text, or whatever else a dict held, such as a picture
    caption: str = ""
    history: list[tuple[str, str]] = field(default_factory=list)
    label: int | None = None  # an index into the options
    relevance: list[float] | None = None
    where: str = field(default="", compare=False)  # how a message names the row

    @classmethod
    def from_dict(
        cls,
        record: Mapping[str, Any],
        number: int = 1,
        where: str = "",
        columns: Columns = OWN_NAMES,
        labels: str | None = "label",
    ) -> "Row":
        """`labels` is how a `label` column is read, as in `option_index`.

        With None, labels and relevance are left out unchecked.
        """
        where = where or f"Row {number}"
        try:
            if not isinstance(record, Mapping):
                raise InputError(
                    f"It is a {type(record).__name__}. A row is an object, such as "
                    '{"question": "what colour?", "options": ["red", "green"]}.'
                )
            values = columns.take(record)
            given = as_list("options", values["options"])
            if not given:
                raise InputError("It has no options. Add them, or remove the row.")
            image = _name("image", values.get("image"))
            return cls(
                _id(values.get("id", number)),
                _text("question", values["question"]),
                _options(given),
                str(image).strip() if isinstance(image, str | int) else image,
                _text("caption", values["caption"]) if "caption" in values else "",
                _history(as_list("history", values.get("history", []))),
                _label(values, given, labels) if labels else None,
                _relevance(values.get("relevance", []), len(given)) if labels else None,
                where,
            )
        except InputError as error:
            raise type(error)(f"{where}: {error}") from None


def as_list(name: str, value: Any) -> list[Any]:
    """A cell holds a list as JSON, or as pandas writes one."""
    parsed = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, str):
        try:
            parsed = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            parsed = _python_list(value)
    if not isinstance(parsed, list | tuple):
        raise InputError(
            f"Its {name} must be a list, not {_shown(value)}. Write it as {EXAMPLES[name]}."
        )
    return list(parsed)


def _python_list(cell: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(cell.strip())
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if repr(parsed).replace(" ", "") == cell.strip().replace(" ", ""):
            return parsed
    return None


def _shown(value: object) -> str:
    return repr(value[:60]) if isinstance(value, str) else f"a {type(value).__name__}"


def _name(name: str, value: Any) -> Any:
    """Text and whole numbers as Python's own. A column with gaps is saved as floats."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return _text(name, value) if isinstance(value, str) else value
    if not isinstance(value, numbers.Integral) and not (
        abs(float(value)) < 2**53 and value % 1 == 0
    ):
        raise InputError(f"Its {name} {value} is no exact whole number. Save that column as text.")
    return int(float(value)) if not isinstance(value, numbers.Integral) else int(value)


def _id(value: Any) -> str | int:
    if type(name := _name("id", value)) not in (str, int):
        raise InputError(f"Its id is {_shown(value)}. Give text or a whole number.")
    return name


def _text(name: str, value: Any) -> str:
    if is_empty(value) and not isinstance(value, str):  # A-OKVQA has an option of no words
        raise InputError(f"Its {name} is missing. Fill it in, or remove it.")
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise InputError(f"Its {name} is {_shown(value)}. Give text, in quotes.")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise InputError(f"Its {name} is not valid Unicode. Save the file as UTF-8.") from None


def _are_texts(values: list[Any]) -> bool:
    """At once, since a row's many texts are nearly always sound."""
    with suppress(UnicodeEncodeError):
        return {*map(type, values)} == {str} and bool("".join(values).encode())
    return False


def _options(given: list[Any]) -> list[str]:
    if _are_texts(given):
        return given
    return [_text(f"option {place}", option) for place, option in enumerate(given)]


def _history(turns: list[Any]) -> list[tuple[str, str]]:
    paired = {*map(type, turns)} <= {list, tuple} and {*map(len, turns)} == {2}
    if paired and _are_texts([*itertools.chain(*turns)]):
        return [*map(tuple, turns)]
    return [*map(_turn, turns)]


def _turn(turn: Any) -> tuple[str, str]:
    if isinstance(turn, Mapping) and turn.keys() >= {"question", "answer"}:
        turn = turn["question"], turn["answer"]
    if not isinstance(turn, list | tuple | np.ndarray) or len(turn) != 2:
        raise InputError(
            f"Its history must hold pairs of a question and an answer, as {EXAMPLES['history']}."
        )
    return _text("history's question", turn[0]), _text("history's answer", turn[1])


def _label(values: Mapping[str, Any], options: list[Any], reading: str) -> int | None:
    kinds = [kind for kind in LABELS if kind in values]
    meant = {option_index(values[k], options, reading if k == "label" else k) for k in kinds}
    if len(meant) > 1:
        raise InputError(f"Its {' and '.join(kinds)} name different options. Keep one of them.")
    return meant.pop() if meant else None


def _relevance(value: Any, count: int) -> list[float] | None:
    given, grades = as_list("relevance", value), []
    with suppress(TypeError, ValueError, OverflowError):
        grades = [float(g.replace(",", ".") if isinstance(g, str) else g) for g in given]
    if given and (len(grades) != count or not all(0 <= grade <= 1 for grade in grades)):
        raise InputError(
            f"Its relevance must be {count} numbers from 0 to 1, one for each option, as "
            f"{EXAMPLES['relevance']}. Divide larger grades by the highest possible."
        )
    return grades or None
