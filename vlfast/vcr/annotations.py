"""VCR's question files, checked."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from vlfast.data.files.documents import decode_json, parse_image_id, read_lines
from vlfast.data.workers import in_order
from vlfast.errors import InputError

TASKS = ("answer", "rationale")
CHOICES = 4
AT_ONCE = 512  # lines that a worker process parses
LAYOUT = (
    'Each line is {"annot_id", "img_id", "objects": [class], "question": [token], '
    '"answer_choices": four token lists, "rationale_choices": four more, "answer_label", '
    '"rationale_label"}. A token is a string or a list of indices into objects, and a label is '
    "0 to 3, or absent in a test file."
)

Token = str | list[int]  # a word, or a tag: indices into the question's objects
Sentence = list[Token]
NewTags = Mapping[int, Sequence[int]]  # of one sentence: token position -> a label's detections

_Choices = Annotated[list[Sentence], msgspec.Meta(min_length=CHOICES, max_length=CHOICES)]
_Label = Annotated[int, msgspec.Meta(ge=0, lt=CHOICES)]
if TYPE_CHECKING:
    _Name = str
else:
    _Name = int | str  # in a file; `read_questions` makes it text


class Question(msgspec.Struct, gc=False):
    annot_id: _Name
    img_id: int | str
    objects: list[str]
    question: Sentence
    answer_choices: _Choices
    rationale_choices: _Choices
    answer_label: _Label | None = None
    rationale_label: _Label | None = None
    img_fn: str | None = None

    @property
    def image(self) -> int:
        """The number that ends `img_id`, under which the feature files hold the image."""
        return image_number(self.img_id)

    @property
    def image_key(self) -> int:
        """The same for one image in any split, unlike its number."""
        name = (self.img_fn or str(self.img_id)).strip().replace("\\", "/")
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest())

    @property
    def sentences(self) -> list[Sentence]:
        """All nine: the question, the answers, the rationales."""
        return [self.question, *self.answer_choices, *self.rationale_choices]


def image_number(img_id: int | str) -> int:
    return parse_image_id(str(img_id).rpartition("-")[2])


def read_questions(path: Path) -> list[Question]:
    def named(line: int, question: Question, error: InputError) -> InputError:
        return InputError(f"{path}, line {line}, question {question.annot_id}: {error}")

    def parse(numbered: tuple[int, bytes]) -> tuple[int, Question]:
        line, text = numbered
        question: Question = decode_json(text, Question, f"{path}, line {line}", LAYOUT)
        question.annot_id = str(question.annot_id).strip()
        question.objects = [name.strip().lower() for name in question.objects]  # as in COCO
        try:
            _check(question)
        except InputError as error:
            raise named(line, question, error) from None
        for tokens in question.objects, *question.sentences:  # train has 25 million words
            tokens[:] = [sys.intern(t) if isinstance(t, str) else t for t in tokens]  # type: ignore
        return line, question

    questions = []
    lines: dict[str, int] = {}  # by annot_id
    firsts: dict[int, Question] = {}  # by image
    for line, question in in_order(parse, [one for one in read_lines(path) if one[1]], AT_ONCE):
        try:
            if lines.setdefault(question.annot_id, line) != line:
                raise InputError(
                    f"Line {lines[question.annot_id]} has the same annot_id. Give each its own."
                )
            _check_same_image(question, firsts.setdefault(question.image, question))
            questions.append(question)
            _check_labels(question, questions[0])
        except InputError as error:
            raise named(line, question, error) from None
    if not questions:
        raise InputError(f"{path} has no questions. {LAYOUT}")
    return questions


def check_tags(sentence: Sequence[Token], objects: Sequence[str]) -> None:
    for token in sentence:
        if not isinstance(token, str) and not (
            token and min(token) >= 0 and max(token) < len(objects)
        ):
            raise InputError(
                f"The tag {token} does not point into the {len(objects)} objects. A tag lists "
                "one or more indices into `objects`, from 0."
            )


def _check(question: Question) -> None:
    for sentence in question.sentences:
        if not sentence:
            raise InputError("One of its sentences is empty. Each needs at least one token.")
        check_tags(sentence, question.objects)


def _check_labels(question: Question, first: Question) -> None:
    given = {label is None for label in (question.answer_label, question.rationale_label)}
    if given != {first.answer_label is None}:
        raise InputError(
            "Either every question has both answer_label and rationale_label, or none has "
            "either. Put unlabelled questions in a split of their own."
        )


def _split_name(question: Question) -> str:
    """What comes before the number in `img_id`, so that 7, "7" and "007" are one image."""
    return str(question.img_id).strip().removesuffix(".0").rstrip("0123456789")


def _check_same_image(question: Question, first: Question) -> None:
    if _split_name(question) != _split_name(first):
        raise InputError(
            f"Its image {question.img_id} has the same number as {first.img_id}, and features "
            "are found by that number alone. Shard each split's questions separately."
        )
    if question.objects != first.objects:
        raise InputError(
            f"Its objects differ from those of {first.annot_id}, which is about the same image, "
            f"{first.img_id}. Give different images different numbers."
        )
