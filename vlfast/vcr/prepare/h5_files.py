"""The released H5 files: region features by image number, and BERT embeddings by line number.

Neither key says which split it belongs to, so everything that can be is checked against the
questions.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.console import progress
from vlfast.data.files.limits import require_size
from vlfast.data.workers import in_order
from vlfast.errors import InputError
from vlfast.extras import needs_extra
from vlfast.vcr.annotations import CHOICES, TASKS, Question
from vlfast.vcr.prepare.detections import Detections
from vlfast.vcr.prepare.samples import Embedded, Pair
from vlfast.vcr.words import Item, question_items

SAME_SPLIT = "Give the complete file of the split that the questions are from."
SAME_LINES = (
    "The released embeddings are found by line number, so they need the split's whole question "
    "file, unedited and in its order. For other questions, compute embeddings with --bert."
)
CHECKED_AT_ONCE = 256  # images, by a worker process
SPOT_CHECKS = 100  # questions whose embeddings are checked at once; the rest are, as they are read


class _Array:
    """Uses h5py's low-level calls: an array is small, and its `Dataset` costs five reads of it."""

    def __init__(self, dataset: Any, space: Any) -> None:
        self._dataset, self._space = dataset, space
        self.shape: tuple[int, ...] = dataset.shape or ()
        self.dtype: np.dtype[Any] = dataset.dtype

    def read(self) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        self._dataset.read(self._space, self._space, values, _memory_type(self.dtype))
        return values


@functools.cache
def _memory_type(dtype: np.dtype[Any]) -> Any:
    import h5py

    return h5py.h5t.py_create(dtype)


class _H5File:
    """A file whose arrays are all [rows, width], with one width."""

    def __init__(self, path: Path, files: ExitStack, remedy: str) -> None:
        with needs_extra("formats", f"Reading {path}"):
            import h5py
        if not path.is_file():
            raise InputError(f"{path} is not a file. Check the path.")
        try:
            file = files.enter_context(h5py.File(path, "r", locking=False))
        except OSError as error:
            raise InputError(
                f"{path} is not a complete H5 file ({error}). Fetch it again."
            ) from None
        self.path, self.groups, self._remedy = path, len(file), remedy
        self.width: int | None = None
        self._open, self._all = functools.partial(h5py.h5d.open, file.id), h5py.h5s.ALL

    def array(self, name: str, what: str, rows: int | None = None, why: str = "") -> _Array:
        """The array, unread. `what` names its owner, and `why` accounts for its `rows`."""
        try:
            array = _Array(self._open(name.encode()), self._all)
        except KeyError:
            raise self.error(f"has no {name} for {what}") from None
        if (shape := array.shape) != (0,):  # how an empty list is saved
            self.width = self.width or (shape[-1] if shape else None)
            if len(shape) != 2 or shape[1] != self.width or array.dtype.kind not in "fiu":
                raise self.error(f"has no [rows, {self.width}] numbers as {name}, for {what}")
        if rows is not None and shape[0] != rows:
            raise self.error(f"has {shape[0]} rows in {name}, but {what} needs {rows}: {why}")
        require_size(f"In {self.path}, {name}", shape, array.dtype.itemsize)
        return array

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path} {problem}. {self._remedy}")


class FeatureFiles:
    """Checks at once that the files fit every question."""

    def __init__(
        self,
        files: ExitStack,
        questions: Sequence[Question],
        attributes: Path,
        new_tags: Path | None,
        detections: Detections | None,
        average: bool,
    ) -> None:
        self._attributes = _H5File(attributes, files, SAME_SPLIT)
        self._new_tags = _H5File(new_tags, files, SAME_SPLIT) if new_tags else None
        self._detections, self._average = detections, average
        self._questions = {question.image: question for question in reversed(questions)}
        self.counts: dict[int, int] = {}  # of detections, by image
        images = list(reversed(self._questions))
        self._arrays(images[0])  # which sets the width that workers expect
        shapes = in_order(self._detections_shape, images, CHECKED_AT_ONCE)
        with progress("Checking features", len(images), "images") as advance, closing(shapes):
            for image, shape in zip(images, shapes, strict=True):
                if shape is not None:
                    self.counts[image] = shape[0]
                    if self._new_tags and shape[1:] not in ((), (self._new_tags.width,)):
                        self._arrays(image)  # the first with any detection sets the width
                advance()
        if (ours := self._new_tags) is None:
            return
        if ours.groups != self._attributes.groups:
            raise ours.error(
                f"has {ours.groups:,} images, but {attributes} has {self._attributes.groups:,}"
            )
        if ours.width not in (None, self._attributes.width):
            raise InputError(
                f"{new_tags} has {ours.width} features a row, but {attributes} has "
                f"{self._attributes.width}. Use files from one detector."
            )

    def read(self, image: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
        attributes, detections = self._arrays(image)
        if detections is None or not detections.shape[0]:
            return attributes.read(), None
        rows = detections.read()
        if self._average and self._detections:
            classes = np.array(self._detections.classes[image])
            rows = np.stack([rows[classes == k].mean(0, np.float32) for k in classes])
        return attributes.read(), rows

    def _detections_shape(self, image: int) -> tuple[int, ...] | None:
        detections = self._arrays(image)[1]
        return detections.shape if detections else None

    def _arrays(self, image: int) -> tuple[_Array, _Array | None]:
        question, name = self._questions[image], f"{image}/features"
        what = f"image {question.img_id} of question {question.annot_id}"
        why = f"the whole image and {len(question.objects)} objects"
        attributes = self._attributes.array(name, what, 1 + len(question.objects), why)
        if self._new_tags is None:
            return attributes, None
        if self._detections is None:
            return attributes, self._new_tags.array(name, what)
        count, why = len(self._detections.classes[image]), f"as in {self._detections.path}"
        return attributes, self._new_tags.array(name, what, count, why)


class EmbeddingFiles:
    """`paths` are the answer file and the rationale file."""

    def __init__(
        self, files: ExitStack, questions: Sequence[Question], paths: Sequence[Path]
    ) -> None:
        self._questions = questions
        self._files = {
            task: _H5File(path, files, SAME_LINES) for task, path in zip(TASKS, paths, strict=True)
        }
        for file in self._files.values():
            if file.groups != len(questions):
                raise file.error(f"has {file.groups:,} questions, not {len(questions):,}")
        for number in range(0, len(questions), 1 + len(questions) // SPOT_CHECKS):
            for item in question_items(number, questions[number]):
                list(self._arrays(item))
        answers, rationales = self._files.values()
        if answers.width != rationales.width:
            raise InputError(
                f"{answers.path} has {answers.width} values a word, but {rationales.path} has "
                f"{rationales.width}. Use files from one BERT."
            )

    def embed(self, items: Sequence[Item], _: Sequence[Pair]) -> Iterator[Embedded]:
        for item in items:
            for query, response in self._arrays(item):
                yield query.read(), response.read()

    def _arrays(self, item: Item) -> Iterator[tuple[_Array, _Array]]:
        file, what = self._files[item.task], f"question {self._questions[item.question].annot_id}"
        task = f"{item.task}{item.assumed}" if item.assumed >= 0 else item.task
        for choice in range(CHOICES):
            query, response = (
                file.array(f"{item.question}/{side}_{task}{choice}", what, len(words), "one a word")
                for side, words in (("ctx", item.words[0]), ("answer", item.words[1 + choice]))
            )
            yield query, response
