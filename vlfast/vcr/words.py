"""A question's tokens to what the models read: words, and the object each word points to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.vcr.annotations import CHOICES, NewTags, Question, Sentence

# Peyton comes twice, as in the released code.
NAMES = (
    *("Casey", "Riley", "Jessie", "Jackie", "Avery", "Jaime", "Peyton", "Kerry"),
    *("Jody", "Kendall", "Peyton", "Skyler", "Frankie", "Pat", "Quinn"),
)
PERSON = "person"
EVERYONE = frozenset({"everyone", "everyones"})
NO_NEW_TAGS: Sequence[NewTags] = ({},) * (1 + 2 * CHOICES)


@dataclass(frozen=True)
class Item:
    """A query and four responses. `words` and `tags` hold the query's, then each response's."""

    question: int  # its place in the file, from 0
    task: str
    label: int  # -1 in a test split
    assumed: int  # the answer that a test rationale assumes, else -1
    words: list[list[str]]
    tags: list[list[int]]  # each word's row in the object table
    # The object table:
    attribute_rows: list[int]  # 0 is the whole image, and j + 1 is object j
    detections: list[int]  # then the first detection of each label that a word matched

    @property
    def sequences(self) -> list[int]:
        """Indices into `words` of query 0..3 and response 0..3."""
        return [0] * CHOICES + [*range(1, CHOICES + 1)]

    @property
    def lengths(self) -> list[int]:
        return [len(self.words[sequence]) for sequence in self.sequences]


def question_items(
    number: int,
    question: Question,
    new_tags: Sequence[NewTags] = NO_NEW_TAGS,
    distinct_names: bool = False,
) -> Iterator[Item]:
    """The answer item, then the rationale item, or in a test split one for each answer.

    `new_tags` are those of `question.sentences`. In the released embeddings, each response names
    the people that its query lacks from the first name again, so two can share a name;
    `distinct_names` continues after the query's names.
    """

    def item(task: str, label: int | None, assumed: int, query: list[int], first: int) -> Item:
        """`query` lists the query's sentences, and `first` is that of response 0."""
        groups = [query, *([first + choice] for choice in range(CHOICES))]
        tagged = [[(given[s], new_tags[s]) for s in group] for group in groups]
        grounded = ground(tagged, question.objects, distinct_names)
        return Item(number, task, -1 if label is None else label, assumed, *grounded)

    given = question.sentences
    yield item("answer", question.answer_label, -1, [0], 1)
    if question.answer_label is None:
        for answer in range(CHOICES):
            yield item("rationale", None, answer, [0, 1 + answer], 1 + CHOICES)
    else:
        query = [0, 1 + question.answer_label]
        yield item("rationale", question.rationale_label, -1, query, 1 + CHOICES)


def ground(
    groups: Sequence[Sequence[tuple[Sentence, NewTags]]], names: Sequence[str], distinct: bool
) -> tuple[list[list[str]], list[list[int]], list[int], list[int]]:
    """An `Item`'s last four fields, from the sentences of a query and then of each response."""
    sentences = [[token for sentence, _ in group for token in sentence] for group in groups]
    matches = [[first for one in group for first in _firsts(*one)] for group in groups]
    objects = _table_objects(sentences, names)
    detections = sorted({d for matched in matches for d in matched} - {-1})
    object_rows = {index: row for row, index in enumerate(objects, 1)}
    rows = {-1: 0} | {d: row for row, d in enumerate(detections, 1 + len(objects))}
    tags: list[list[int]] = [[] for _ in groups]
    for pointed, sentence, matched in zip(tags, sentences, matches, strict=True):
        for token, detection in zip(sentence, matched, strict=True):
            if isinstance(token, str):
                pointed.append(rows[detection])
            else:
                pointed += [object_rows[index] for index in token]
    attribute_rows = [0, *(index + 1 for index in objects)]
    return _words(sentences, names, distinct), tags, attribute_rows, detections


def _firsts(sentence: Sentence, new_tags: NewTags) -> list[int]:
    """Each token's first detection, or -1."""
    firsts = [-1] * len(sentence)
    for position, detections in new_tags.items():
        firsts[position] = min(detections)
    return firsts


def _table_objects(sentences: list[Sentence], objects: Sequence[str]) -> list[int]:
    tokens = [token for sentence in sentences for token in sentence]
    used = {index for token in tokens if not isinstance(token, str) for index in token}
    if not used or EVERYONE & {token.lower() for token in tokens if isinstance(token, str)}:
        used.update(index for index, name in enumerate(objects) if name == PERSON)
    return sorted(used)


def _words(sentences: list[Sentence], objects: Sequence[str], distinct: bool) -> list[list[str]]:
    def spell(sentence: Sentence, names: dict[int, str], people: int) -> list[str]:
        words = []
        for token in sentence:
            if isinstance(token, str):
                words.append(token)
                continue
            for index in token:
                if objects[index] == PERSON and index not in names:
                    names[index] = NAMES[people % len(NAMES)]
                    people += 1
                words.append(names.get(index, objects[index]))
        return words

    named: dict[int, str] = {}
    query = spell(sentences[0], named, 0)
    start = len(named) if distinct else 0
    return [query, *(spell(response, dict(named), start) for response in sentences[1:])]


def require_separate_words(tokenizer: Tokenizer) -> None:
    """Words are split into pieces one at a time, which must give the pieces of their sentence."""
    words = ["she", "is", "here"]
    if tokenizer.encode(words)[0].tolist() != tokenizer.encode([" ".join(words)])[0].tolist():
        raise InputError(
            f"The tokenizer of {tokenizer.name} splits a word differently after a space, as "
            "RoBERTa's does, but VCR's words are split one at a time. Choose a BERT, DistilBERT "
            "or XLM-RoBERTa model."
        )
