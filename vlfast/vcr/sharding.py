"""Questions to a split: one sample an image, and an item table for each task.

An item's eight sequences are query 0..3 and response 0..3. BERT reads each choice with the query,
so the query's words are stored four times, each with its own embeddings.
"""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.console import progress
from vlfast.data.manifest import Manifest
from vlfast.data.regions import to_half
from vlfast.data.tokenizer import Tokenizer
from vlfast.data.writer import SplitWriter, write_split
from vlfast.errors import InputError
from vlfast.vcr.annotations import CHOICES, TASKS, NewTags, Question
from vlfast.vcr.settings import METHOD
from vlfast.vcr.words import NAMES, NO_NEW_TAGS, Item, question_items

CHUNK = 256  # items embedded at a time, rounded up to whole images
FINITE = "without NaN or values beyond float16 (65,504)"
COLUMNS = (
    *("sample", "question", "label", "assumed"),
    *("first_word", "first_row", "first_piece", "rows", "attribute_rows"),
)

Pieces = tuple[NDArray[np.int32], NDArray[np.int32]]  # word pieces, and how many each word has
Pair = tuple[Pieces, Pieces]  # query, response
Embedded = tuple[NDArray[Any], NDArray[Any]]  # query, response: [words, width]


@dataclass(frozen=True)
class Images:
    """`read(image number)` gives [1 + objects, width], and [detections, width] or None."""

    source: str
    read: Callable[[int], tuple[NDArray[Any], NDArray[Any] | None]]
    members: Callable[[], Mapping[str, NDArray[Any]]] = dict  # more, of the image last read
    details: Mapping[str, Any] = field(default_factory=dict)  # for the manifest
    inputs: Mapping[str, Any] = field(default_factory=dict)  # whose change forbids resuming


@dataclass(frozen=True)
class Embeddings:
    """`embed(items, pairs)` embeds each pair. Item i has pairs 4i to 4i + 3."""

    source: str
    embed: Callable[[Sequence[Item], Sequence[Pair]], Iterable[Embedded]]


def write_vcr_split(
    out: Path,
    split: str,
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    images: Images | None = None,
    embeddings: Embeddings | None = None,
    new_tags: Sequence[Sequence[NewTags]] | None = None,
    overwrite: bool = False,
) -> Manifest:
    """Writes `out/split`. `new_tags` has, per question, those of its nine `sentences`."""
    with write_split(out, split, overwrite) as writer:
        return add_questions(writer, split, questions, tokenizer, images, embeddings, new_tags)


def add_questions(
    writer: SplitWriter,
    split: str,
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    images: Images | None,
    embeddings: Embeddings | None,
    new_tags: Sequence[Sequence[NewTags]] | None,
    distinct_names: bool = False,
    relaxed_matching: bool = False,
) -> Manifest:
    """Fills and finishes an open split. `relaxed_matching` records how `new_tags` were found."""
    pieces = _WordPieces(questions, tokenizer)
    embedding_source = embeddings.source if embeddings else None
    kept = writer.resume(
        word_pieces=pieces.by_word,
        new_tags=new_tags,
        embeddings=embedding_source,
        **(images.inputs if images else {}),
    )
    left = set(list(dict.fromkeys(question.image for question in questions))[kept:])
    tables = {task: _ItemTable() for task in TASKS}
    samples = itertools.count()
    done = sum(question.image not in left for question in questions)
    with progress(f"Sharding {split}", len(questions), "questions", done) as advance:
        for chunk in _chunks(questions, new_tags, distinct_names):
            for image in [image for image in chunk if image not in left]:
                sample = _Sample(next(samples), chunk[image], questions)
                for item in chunk.pop(image):  # its shard is kept, and only the tables lack it
                    tables[item.task].add(*sample.add(item, [*map(pieces.of, item.words)], None))
            if not chunk:
                continue
            items = [item for of_image in chunk.values() for item in of_image]
            split_items = [[pieces.of(words) for words in item.words] for item in items]
            pairs = [(query, r) for query, *responses in split_items for r in responses]
            embedded = iter(embeddings.embed(items, pairs)) if embeddings else None
            remaining = iter(split_items)
            for image, of_image in chunk.items():
                sample = _Sample(next(samples), of_image, questions)
                for item in of_image:
                    vectors = list(itertools.islice(embedded, CHOICES)) if embedded else None
                    tables[item.task].add(*sample.add(item, next(remaining), vectors))
                arrays = sample.arrays()
                if images:
                    arrays["features"] = sample.features(*images.read(image))
                    arrays |= images.members()
                writer.add(f"{image:012d}", {"image": image, "questions": sample.record()}, arrays)
                advance(len(sample.numbers))
    keys = np.array([question.image_key for question in questions], np.int64)
    columns = {task: table.columns() for task, table in tables.items()}
    columns[TASKS[0]]["image_key"] = keys  # this table has a row for each question
    return writer.finish(
        METHOD,
        columns,
        tokenizer,
        images.source if images else None,
        {
            "embedding_source": embedding_source,
            "distinct_names": distinct_names,
            "relaxed_matching": relaxed_matching,
            "new_tags": new_tags is not None,
            "new_tag_shares": _new_tag_shares(questions, new_tags) if new_tags else {},
            **(images.details if images else {}),
        },
    )


def _chunks(
    questions: Sequence[Question],
    new_tags: Sequence[Sequence[NewTags]] | None,
    distinct_names: bool,
) -> Iterator[dict[int, list[Item]]]:
    """The items of a few images at a time, by image number."""
    by_image = defaultdict(list)
    for number, question in enumerate(questions):
        by_image[question.image].append(number)
    chunk: dict[int, list[Item]] = {}
    for image, numbers in by_image.items():
        chunk[image] = [
            item
            for n in numbers
            for item in question_items(
                n, questions[n], new_tags[n] if new_tags else NO_NEW_TAGS, distinct_names
            )
        ]
        if sum(map(len, chunk.values())) >= CHUNK:
            yield chunk
            chunk = {}
    if chunk:
        yield chunk


class _WordPieces:
    """Each word is split alone, so each distinct word is split once."""

    def __init__(self, questions: Sequence[Question], tokenizer: Tokenizer) -> None:
        words = Counter(NAMES)
        for question in questions:
            tokens = itertools.chain(question.objects, *question.sentences)
            words.update([token for token in tokens if isinstance(token, str)])
        ids, offsets = tokenizer.encode(texts := sorted(words))
        tokenizer.report_unknown(ids, np.repeat([words[word] for word in texts], np.diff(offsets)))
        self.by_word = {
            word: ids[start:end].tolist()
            for word, (start, end) in zip(texts, itertools.pairwise(offsets), strict=True)
        }

    def of(self, words: list[str]) -> Pieces:
        split = [self.by_word[word] for word in words]
        return (
            np.fromiter(itertools.chain.from_iterable(split), np.int32),
            np.fromiter(map(len, split), np.int32),
        )


class _Sample:
    """Gathers the members of one image."""

    def __init__(self, index: int, items: list[Item], questions: Sequence[Question]) -> None:
        self.numbers = list(dict.fromkeys(item.question for item in items))
        self._index = index
        self._questions = questions
        self._first = questions[self.numbers[0]]
        self._detections = sorted({d for item in items for d in item.detections})
        self._parts: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self._sizes: dict[str, int] = defaultdict(int)

    def add(
        self, item: Item, pieces: list[Pieces], embedded: list[Embedded] | None
    ) -> tuple[list[int], list[int], list[int]]:
        """Returns the item's COLUMNS, lengths and piece lengths."""
        first_detection = 1 + len(self._first.objects)
        table = [first_detection + self._detections.index(d) for d in item.detections]
        table = item.attribute_rows + table
        tags = [tag for sequence in item.sequences for tag in item.tags[sequence]]
        ids = [pieces[sequence][0] for sequence in item.sequences]
        starts = (
            self._append(f"{item.task}_tags", [np.array(tags, np.int16)]),
            self._append(f"{item.task}_table", [np.array(table, np.int16)]),
            self._append(f"{item.task}_pieces", ids),
        )
        if embedded is not None:
            vectors = [pair[side] for side in (0, 1) for pair in embedded]
            halves = _half_precision(vectors)
            if [len(words) for words in vectors] != item.lengths or halves is None:
                raise InputError(
                    f"The {item.task} of question {self._questions[item.question].annot_id} needs "
                    f"one embedding a word, {FINITE}. Fetch or compute the embeddings again."
                )
            self._append(f"{item.task}_embeddings", [halves])
        row = [self._index, item.question, item.label, item.assumed, *starts, len(table)]
        return [*row, len(item.attribute_rows)], item.lengths, [len(part) for part in ids]

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.concatenate(parts) for name, parts in self._parts.items()}

    def features(self, attributes: NDArray[Any], detections: NDArray[Any] | None) -> NDArray[Any]:
        used = [] if detections is None else [detections[self._detections]]
        rows = _half_precision([attributes, *used])
        expected = 1 + len(self._first.objects) + len(self._detections)
        if rows is None or len(rows) != expected:
            raise InputError(
                f"The features of image {self._first.img_id}, for question {self._first.annot_id}, "
                f"must be {expected} rows, {FINITE}. Fetch or extract them again."
            )
        return rows

    def record(self) -> list[dict[str, Any]]:
        return [
            {
                "question": number,
                "annot_id": (question := self._questions[number]).annot_id,
                "objects": question.objects,
                "tokens": question.question,
                "answers": question.answer_choices,
                "rationales": question.rationale_choices,
            }
            for number in self.numbers
        ]

    def _append(self, member: str, parts: list[NDArray[Any]]) -> int:
        start = self._sizes[member]
        self._parts[member] += parts
        self._sizes[member] += sum(map(len, parts))
        return start


class _ItemTable:
    def __init__(self) -> None:
        self._rows = array("i")

    def add(self, row: list[int], lengths: list[int], piece_lengths: list[int]) -> None:
        self._rows.extend(row + lengths + piece_lengths)

    def columns(self) -> dict[str, NDArray[Any]]:
        """In file order, which need not be the samples'."""
        rows = np.array(self._rows, np.int32).reshape(-1, len(COLUMNS) + 4 * CHOICES)
        rows = rows[np.argsort(rows[:, COLUMNS.index("question")], kind="stable")]
        lengths, piece_lengths = np.hsplit(rows[:, len(COLUMNS) :], 2)
        columns = {name: rows[:, place] for place, name in enumerate(COLUMNS)}
        return columns | {"lengths": lengths, "piece_lengths": piece_lengths}


def _half_precision(parts: list[NDArray[Any]]) -> NDArray[np.float16] | None:
    """The parts joined, or None unless every value is finite."""
    rows = to_half(np.concatenate(parts))
    # Infinity and NaN have the largest magnitudes as integers; np.isfinite is far slower on halves.
    return rows if (rows.view(np.uint16) & 0x7FFF).max() < 0x7C00 else None


def _new_tag_shares(
    questions: Sequence[Question], new_tags: Sequence[Sequence[NewTags]]
) -> dict[str, float]:
    """The share of responses with a new tag: of all, and of the correct ones if known."""
    tagged = np.array([[bool(found) for found in nine[1:]] for nine in new_tags])
    shares = {}
    for task, responses in zip(TASKS, np.hsplit(tagged, 2), strict=True):
        shares[f"{task}s"] = float(responses.mean())
        labels = [getattr(question, f"{task}_label") for question in questions]
        if None not in labels:
            shares[f"correct_{task}s"] = float(responses[np.arange(len(labels)), labels].mean())
    return shares
