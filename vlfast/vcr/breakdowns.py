"""The paper's analyses of one task: by question type, by tag count, and the use of new tags."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Table

from vlfast.vcr.annotations import Sentence

Flags = NDArray[np.bool_]

GROUPS = ("is/are/was/were", "do/did/does", "who/whom/whose", "will/would")
TYPES = {word: group for group in GROUPS for word in group.split("/")}
IRREGULAR = {"won't": "will", "wo": "will", "can't": "can", "cannot": "can", "ca": "can"}
LEAST_QUESTIONS = 100  # of a type with a row of its own
MOST_TAGS = 6  # questions with more share its row


def question_type(tokens: Sentence) -> str:
    """The first word without its contraction, whether "isn't" is one token or `isn ' t`."""
    words = [token if isinstance(token, str) else "[tag]" for token in tokens[:3]]
    words = [word.strip().lower().replace("\u2019", "'") for word in words if word.strip()]
    if not words:
        return "other"
    first = words[0] + "'t" if "".join(words[1:]).startswith("'t") else words[0]
    first = IRREGULAR.get(first) or re.sub(r"n't$|'.*", "", first)
    return TYPES.get(first, first)


def analyse(
    tags: NDArray[np.integer], types: NDArray[np.str_], labels: NDArray[Any], right: Flags | None
) -> dict[str, Any]:
    """`tags` counts grounded words: [items, (original, new), (query, four responses)].

    `right` says which questions the model got right, where there are labels.
    """
    given, found = tags[:, 0], tags[:, 1]
    shares = {"all": float((found[:, 1:] > 0).mean())}
    if right is None:
        return {"responses_with_new_tags": shares}

    correct = np.arange(len(labels)), 1 + labels
    shares["correct"] = float((found[correct] > 0).mean())
    counts = {"original": given[:, 0] + given[correct], "new": found[:, 0] + found[correct]}
    names, places, sizes = np.unique(types, return_inverse=True, return_counts=True)
    common = np.where(sizes >= LEAST_QUESTIONS, names, "other")[places]
    by_type = sorted(_accuracies(common, right).items(), key=lambda row: -row[1]["questions"])
    capped = np.minimum(counts["original"] + counts["new"], MOST_TAGS)
    return {
        "question_types": dict(by_type),
        "tag_counts": {
            f"{count}+" if count == MOST_TAGS else str(count): row
            for count, row in _accuracies(capped, right).items()
        },
        "mean_tags": {
            kind: {
                name: float(values[chosen].mean()) if chosen.any() else None
                for name, chosen in (("all", right | ~right), ("right", right), ("wrong", ~right))
            }
            for kind, values in counts.items()
        },
        "responses_with_new_tags": shares,
    }


def print_analysis(task: str, analysis: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    for name, rows in analysis.items():
        title = f"{task}: {name.replace('_', ' ')}"
        if name == "responses_with_new_tags":
            rows = {"share": rows}
        table = Table(title, *next(iter(rows.values())), box=box.SIMPLE_HEAD, pad_edge=False)
        for key, row in rows.items():
            cells = (f"{v:.3f}" if isinstance(v, float) else str(v or "") for v in row.values())
            table.add_row(key, *cells)
        console.print(table)


def _accuracies(keys: NDArray[Any], right: Flags) -> dict[Any, dict[str, float]]:
    return {
        key: {"questions": int((keys == key).sum()), "accuracy": float(right[keys == key].mean())}
        for key in np.unique(keys).tolist()
    }
