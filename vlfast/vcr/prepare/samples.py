"""Questions to a split: one sample an image, and an item table for each task.

An item's eight sequences are query 0..3 and response 0..3. BERT reads each choice with the query,
so the query's words are stored four times, each with its own embeddings.
"""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.console import progress
from vlfast.data.features.regions import to_half
from vlfast.data.manifest import Manifest
from vlfast.data.samples import Sample, encode
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.workers import in_order, slices
from vlfast.data.writer import SplitWriter, write_split
from vlfast.errors import InputError
from vlfast.vcr.annotations import CHOICES, TASKS, NewTags, Question
from vlfast.vcr.settings import METHOD
from vlfast.vcr.words import NAMES, NO_NEW_TAGS, Item, question_items

CHUNK = 256  # items embedded at a time, rounded up to whole images
IMAGES_AT_ONCE = 8  # that a worker process makes; with embeddings, each has about 2 MB
COUNTED_AT_ONCE = 1000  # questions
FINITE = "without NaN or values beyond float16 (65,504)"
COLUMNS = (
    *("sample", "question", "label", "assumed"),
    *("first_word", "first_row", "first_piece", "rows", "attribute_rows"),
)

Pieces = tuple[NDArray[np.int32], NDArray[np.int32]]  # word pieces, and how many each word has
Pair = tuple[Pieces, Pieces]  # query, response
Embedded = tuple[NDArray[Any], NDArray[Any]]  # query, response: [words, width]
Made = tuple[dict[str, "array[int]"], Sample | None]  # an image's rows by task, and its bytes


@dataclass(frozen=True)
class Images:
    """`read(image number)` gives [1 + objects, width], and [detections, width] or None."""

    source: str
    read: Callable[[int], tuple[NDArray[Any], NDArray[Any] | None]]
    members: Callable[[], Mapping[str, NDArray[Any]]] = dict  # more, of the image last read
    details: Mapping[str, Any] = field(default_factory=dict)  # for the manifest
    inputs: Mapping[str, Any] = field(default_factory=dict)  # whose change forbids resuming
    forkable: bool = False  # whether worker processes may read, in any order


@dataclass(frozen=True)
class Embeddings:
    """`embed(items, pairs)` embeds each pair. Item i has pairs 4i to 4i + 3."""

    source: str
    embed: Callable[[Sequence[Item], Sequence[Pair]], Iterable[Embedded]]
    forkable: bool = False  # as for `Images`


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
    maker = _Maker(questions, pieces, images, embeddings, new_tags, distinct_names, kept)
    tables = {task: _ItemTable() for task in TASKS}
    done = sum(map(len, maker.numbers[:kept]))
    with (
        progress(f"Sharding {split}", len(questions), "questions", done) as advance,
        closing(maker.all()) as made,
    ):
        for numbers, (rows, sample) in zip(maker.numbers, made, strict=True):
            for task, table in tables.items():
                table.rows += rows[task]
            if sample:
                writer.append(sample)
                advance(len(numbers))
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


class _Maker:
    """Makes each sample's rows of the item tables, and its bytes unless they are `kept`."""

    def __init__(
        self,
        questions: Sequence[Question],
        pieces: "_WordPieces",
        images: Images | None,
        embeddings: Embeddings | None,
        new_tags: Sequence[Sequence[NewTags]] | None,
        distinct_names: bool,
        kept: int,
    ) -> None:
        self._questions, self._pieces, self._kept = questions, pieces, kept
        self._images, self._embeddings = images, embeddings
        self._new_tags, self._distinct_names = new_tags, distinct_names
        by_image = defaultdict(list)
        for number, question in enumerate(questions):
            by_image[question.image].append(number)
        self._image_numbers = list(by_image)
        self.numbers = list(by_image.values())  # of each sample's questions

    def all(self) -> Generator[Made, None, None]:
        samples = range(len(self.numbers))
        if all(source.forkable for source in (self._images, self._embeddings) if source):
            yield from in_order(self._alone, samples, IMAGES_AT_ONCE)
            return
        chunk: dict[int, list[Item]] = {}
        for sample in samples:
            chunk[sample] = self._items(sample)
            if sum(map(len, chunk.values())) >= CHUNK or sample == samples[-1]:
                yield from self._together(chunk)
                chunk = {}

    def _items(self, sample: int) -> list[Item]:
        tags, distinct = self._new_tags, self._distinct_names
        return [
            item
            for n in self.numbers[sample]
            for item in question_items(
                n, self._questions[n], tags[n] if tags else NO_NEW_TAGS, distinct
            )
        ]

    def _alone(self, sample: int) -> Made:
        return next(self._together({sample: self._items(sample)}))

    def _together(self, chunk: dict[int, list[Item]]) -> Iterator[Made]:
        """One call embeds the items of all these samples."""
        pieces = {
            index: [[*map(self._pieces.of, item.words)] for item in items]
            for index, items in chunk.items()
        }
        embedded = None
        if self._embeddings and (new := [index for index in chunk if index >= self._kept]):
            pairs = [(query, r) for i in new for query, *rest in pieces[i] for r in rest]
            embedded = iter(self._embeddings.embed([item for i in new for item in chunk[i]], pairs))
        for index, items in chunk.items():
            sample, is_new = _Sample(index, items, self._questions), index >= self._kept
            rows = {task: array("i") for task in TASKS}
            for item, own in zip(items, pieces[index], strict=True):
                vectors = list(itertools.islice(embedded, CHOICES)) if embedded and is_new else None
                rows[item.task].extend(sample.add(item, own, vectors))
            yield rows, self._encode(self._image_numbers[index], sample) if is_new else None

    def _encode(self, image: int, sample: "_Sample") -> Sample:
        arrays = sample.arrays()
        if self._images:
            arrays["features"] = sample.features(*self._images.read(image))
            arrays |= self._images.members()
        return encode(f"{image:012d}", {"image": image, "questions": sample.record()}, arrays)


class _WordPieces:
    """Each word is split alone, so each distinct word is split once."""

    def __init__(self, questions: Sequence[Question], tokenizer: Tokenizer) -> None:
        def count(part: slice) -> Counter[str]:
            texts = (itertools.chain(one.objects, *one.sentences) for one in questions[part])
            return Counter([token for text in texts for token in text if isinstance(token, str)])

        words = Counter(NAMES)
        for counts in in_order(count, slices(len(questions), COUNTED_AT_ONCE)):
            words.update(counts)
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

    def add(self, item: Item, pieces: list[Pieces], embedded: list[Embedded] | None) -> list[int]:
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
        return [*row, len(item.attribute_rows), *item.lengths, *map(len, ids)]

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
        self.rows = array("i")  # as `_Sample.add` gives them

    def columns(self) -> dict[str, NDArray[Any]]:
        """In file order, which need not be the samples'."""
        rows = np.array(self.rows, np.int32).reshape(-1, len(COLUMNS) + 4 * CHOICES)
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
