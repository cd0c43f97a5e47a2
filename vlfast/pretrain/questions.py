"""VQA v2's files: questions, and ten people's answers to each."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from vlfast.data.files.documents import listing, parse_image_id, read_json
from vlfast.errors import InputError
from vlfast.pretrain.answers import ANNOTATORS

QuestionId = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Record(msgspec.Struct, gc=False):
    question_id: QuestionId
    image_id: int | str  # a number, once it is read


class Question(Record, gc=False):
    question: str


class Vote(msgspec.Struct, gc=False):
    answer: str


class Annotation(Record, gc=False):
    multiple_choice_answer: str
    answers: Annotated[list[Vote], msgspec.Meta(min_length=ANNOTATORS, max_length=ANNOTATORS)]
    answer_type: str = "other"


class _Questions(msgspec.Struct):
    questions: Annotated[list[Question], msgspec.Meta(min_length=1)]


class _Annotations(msgspec.Struct):
    annotations: list[Annotation]


R = TypeVar("R", bound=Record)


def read_questions(paths: Sequence[Path]) -> list[list[Question]]:
    """Each file's questions."""
    expected = '--questions takes {"questions": [{"question_id", "image_id", "question"}, ...]}.'
    files = [read_json(path, _Questions, expected).questions for path in paths]
    _by_id(zip(paths, files, strict=True))
    return files


def read_annotations(paths: Sequence[Path], questions: Sequence[Question]) -> dict[int, Annotation]:
    """By question id. Those of other questions are left out."""
    expected = (
        '--annotations takes {"annotations": [{"question_id", "image_id", '
        f'"multiple_choice_answer", "answers": [{ANNOTATORS} of {{"answer"}}]}}, ...]}}.'
    )
    found = _by_id((path, read_json(path, _Annotations, expected).annotations) for path in paths)
    if missing := [one.question_id for one in questions if one.question_id not in found]:
        raise InputError(
            f"{len(missing):,} of {len(questions):,} questions have no annotation in "
            f"{listing(paths)}. Give --annotations a file for each of --questions. The missing "
            f"ids: {listing(missing)}."
        )
    for one in questions:
        if (image := found[one.question_id].image_id) != one.image_id:
            raise InputError(
                f"Question {one.question_id} is about image {one.image_id}, but its annotation in "
                f"{listing(paths)} is about image {image}. Use files of one release."
            )
    return {one.question_id: found[one.question_id] for one in questions}


def _by_id(files: Iterable[tuple[Path, list[R]]]) -> dict[int, R]:
    """Also turns each image's name into its number."""
    found: dict[int, R] = {}
    for path, records in files:
        for record in records:
            try:
                record.image_id = parse_image_id(record.image_id)
            except InputError as error:
                raise InputError(f"{path}, question {record.question_id}: {error}") from None
            if found.setdefault(record.question_id, record) is not record:
                raise InputError(
                    f"{path} repeats question {record.question_id}. Give each question once: "
                    "test-dev's, for one, are all in test's file."
                )
    return found
