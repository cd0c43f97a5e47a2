"""VCR's saved scores, and the files that follow from them. It imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.files.csv_files import FORMULA, csv_bytes
from vlfast.data.files.documents import listing
from vlfast.data.files.saving import json_bytes
from vlfast.scores import TEXT_HASH, Array, Files, Scores, options_hash, sample, softmax
from vlfast.vcr.annotations import CHOICES, TASKS, Sentence
from vlfast.vcr.breakdowns import analyse, print_analysis, question_type
from vlfast.vcr.settings import ACCURACIES

if TYPE_CHECKING:
    from vlfast.vcr.batches import ItemReader

ANALYSIS, LEADERBOARD = "analysis.json", "leaderboard.csv"

Described = tuple[dict[str, Array], dict[str, Any]]

# Kept between a run's validations, since reading every question can take longer than scoring it.
_described: "WeakKeyDictionary[ItemReader, Described]" = WeakKeyDictionary()


class QuestionScores(Scores):
    """One task's logits, or both tasks'. A test split has a rationale item for each answer.

    `{task}_tags` counts grounded words: [questions, a question's items, (original, new), (query,
    four responses)]. The text holds each task's sampled examples by annot_id, as five sentences
    of (word, "" or "tag" or "new").
    """

    method, noun, logits = "vcr", "question", TASKS

    @classmethod
    def of(cls, logits: Array, reader: "ItemReader") -> Self:
        """From `score_items`' result."""
        if reader not in _described:
            _described[reader] = _describe(reader)
        labels, examples = _described[reader]
        count = len(labels["annot_id"])
        logits = logits if len(logits) == count else logits.reshape(count, CHOICES, CHOICES)
        return cls(labels | {reader.task: logits}, {reader.task: examples})

    @property
    def labelled(self) -> bool:
        return bool(self.arrays["answer_label"].min(initial=0) >= 0)

    def ids(self) -> list[str]:
        return self.arrays["annot_id"].tolist()

    def axes(self) -> dict[str, tuple[str | int, ...]]:
        columns = "annot_id", "image_id", "question_type", "answer_label", "rationale_label"
        axes: dict[str, tuple[str | int, ...]] = dict.fromkeys(columns, ("items",))
        for task in TASKS:
            assumed = [CHOICES] if task == "rationale" and not self.labelled else []
            if task in self.arrays:
                axes[task] = "items", *assumed, CHOICES
            if task in self.arrays or f"{task}_tags" in self.arrays:
                axes[f"{task}_tags"] = "items", *(assumed or [1]), 2, 1 + CHOICES
        return axes

    def conflicts(self, other: Self) -> NDArray[np.bool_]:
        names = "image_id", "answer_label", "rationale_label"
        return np.any([self.arrays[name] != other.arrays[name] for name in names], 0)

    def detail(self) -> int:
        return sum(bool(self.arrays[f"{task}_tags"][:, :, 1].any()) for task in self.tasks)

    def right(self, task: str) -> NDArray[np.bool_]:
        return self.arrays[task].argmax(1) == self.arrays[f"{task}_label"]

    def values(self) -> dict[str, NDArray[np.float64]]:
        tasks = self.tasks if self.labelled else []
        values = {name: self.right(t).astype(float) for t, name in ACCURACIES.items() if t in tasks}
        if len(values) == len(TASKS):
            values["q_ar"] = values["q_a"] * values["qa_r"]
        return values

    def metrics(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.values().items()}

    def analysis(self, task: str) -> dict[str, Any]:
        tags = self.arrays[f"{task}_tags"].reshape(-1, 2, 1 + CHOICES)
        right = self.right(task) if self.labelled else None
        return analyse(tags, self.arrays["question_type"], self.arrays[f"{task}_label"], right)

    def derived(self) -> Files:
        files = {ANALYSIS: json_bytes({task: self.analysis(task) for task in self.tasks})}
        if len(self.tasks) == 1:
            return files
        rationales = self.arrays["rationale"]
        if self.labelled:
            rationales = np.zeros((len(self), CHOICES, CHOICES), np.float32)
            rationales[np.arange(len(self)), self.arrays["answer_label"]] = self.arrays["rationale"]
        return files | {LEADERBOARD: _leaderboard(self.ids(), self.arrays["answer"], rationales)}

    def explain(self, out: Path) -> None:
        for task in self.tasks:
            print_analysis(task, self.analysis(task))
        path = out / LEADERBOARD
        if len(self.tasks) == 1:
            say("Q→AR and the leaderboard file need an answer and a rationale model.")
            return
        if self.labelled:
            say(f"In {path}, rationales are scored under the true answer. Other columns hold 0.25.")
        else:
            say(f"These questions have no labels. Submit {path} to the VCR leaderboard.")
        if formulas := [name for name in self.ids() if FORMULA.match(name)]:
            say(
                f"A spreadsheet would run these ids as formulas, so in {path} they begin with an "
                f"apostrophe: {listing(formulas, 3)}. scores.npz has them unchanged."
            )


def _describe(reader: "ItemReader") -> Described:
    """All the arrays but the logits, and the examples."""
    split = reader.split
    rows = sorted(
        (
            question["question"],
            question["annot_id"],
            record["image"],
            question_type(question["tokens"]),
            options_hash([question["answers"], question["rationales"]]),
        )
        for record in map(split.read_json, range(split.manifest.samples))
        for question in record["questions"]
    )
    _, ids, images, types, hashes = zip(*rows, strict=True)
    arrays = {f"{task}_label": split.items[task]["label"][: len(ids)] for task in TASKS} | {
        "annot_id": np.array(ids),
        "image_id": np.array(images),
        "question_type": np.array(types),
        TEXT_HASH: np.array(hashes, np.uint32),
        f"{reader.task}_tags": _tag_counts(reader).reshape(len(ids), -1, 2, 1 + CHOICES),
    }
    answers = arrays["answer_label"]
    places = sample(ids) if answers[0] >= 0 else []
    return arrays, {ids[item]: _example(reader, item, answers[item]) for item in places}


def _kinds(reader: "ItemReader", items: Array) -> Array:
    """Of the items' words, back to back: 0 if not grounded, 1 in a tag, 2 for a new tag."""
    tags = reader.tags(items)
    new = tags >= np.repeat(reader.table["attribute_rows"][items], reader.word_counts[items])
    return (tags > 0).astype(np.int8) + new


def _tag_counts(reader: "ItemReader") -> Array:
    kinds, lengths = _kinds(reader, reader.items), reader.table["lengths"].ravel()
    firsts = lengths.cumsum() - lengths
    counts = [np.add.reduceat(kinds == kind, firsts, dtype=np.int16) for kind in (1, 2)]
    # The query is stored with each choice; the last copy lies next to the responses.
    return np.stack([part.reshape(-1, 2 * CHOICES)[:, CHOICES - 1 :] for part in counts], 1)


def _example(reader: "ItemReader", item: int, answer: int) -> list[list[tuple[str, str]]]:
    records = reader.split.read_json(reader.table["sample"][item])["questions"]
    question = next(one for one in records if one["question"] == reader.table["question"][item])

    def words(sentence: Sentence) -> list[str]:
        return [
            word if isinstance(word, str) else f"{question['objects'][word]} {word + 1}"
            for token in sentence
            for word in ([token] if isinstance(token, str) else token)
        ]

    query = question["tokens"] + (question["answers"][answer] if reader.task == "rationale" else [])
    ends = reader.table["lengths"][item].cumsum()
    kinds = np.split(_kinds(reader, np.array([item])), ends[:-1])[CHOICES - 1 :]
    return [
        [(word, ("", "tag", "new")[kind]) for word, kind in zip(words(tokens), own, strict=True)]
        for tokens, own in zip([query, *question[f"{reader.task}s"]], kinds, strict=True)
    ]


def _leaderboard(ids: list[str], answers: Array, rationales: Array) -> bytes:
    """From logits [questions, 4] and [questions, assumed answer, 4]."""
    rows = softmax(np.concatenate([answers[:, None], rationales], 1)).reshape(len(ids), -1).tolist()
    groups = ["answer", *(f"rationale_conditioned_on_a{a}" for a in range(CHOICES))]
    head = ["annot_id", *(f"{group}_{i}" for group in groups for i in range(CHOICES))]
    lines: list[list[Any]] = [[name, *row] for name, row in zip(ids, rows, strict=True)]
    return csv_bytes([head, *lines])
