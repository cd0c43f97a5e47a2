"""What the VCR models read: an object table per question, and its pairs of query and response."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.errors import InputError
from vlfast.ops.lstm import Packing


@dataclass(frozen=True)
class Text:
    """The sequences that pass through one recurrence."""

    packing: Packing
    words: Tensor  # [rows]: each word's row of the embeddings
    tags: Tensor  # [rows]: its row of the batch's objects


@dataclass(frozen=True)
class Inputs:
    """Sequences are numbered queries first, then responses, each by question and choice."""

    embeddings: Tensor  # [any, embedding width]
    objects: Tensor  # [rows, feature width]: the questions' tables, back to back
    texts: list[Text]  # all sequences as one, or the queries and the responses
    tables: Tensor | None  # [questions, longest table]: rows of `objects`, or -1; for R2C

    @classmethod
    def of_question(
        cls,
        objects: Tensor,
        sequences: Sequence[Tensor],
        tags: Sequence[Tensor],
        parts: int,
    ) -> "Inputs":
        lengths = torch.tensor([len(words) for words in sequences]).numpy()
        rows, texts = torch.cat(list(tags)), []
        for own, firsts in zip(
            lengths.reshape(parts, -1), starts(lengths).reshape(parts, -1), strict=True
        ):
            packing, owners, positions = Packing.of(own)
            words = torch.from_numpy(firsts[owners] + positions)
            texts.append(Text(packing, words, rows[words]))
        return cls(torch.cat(list(sequences)), objects, texts, torch.arange(len(objects))[None])


def starts(counts: Indices) -> Indices:
    """Where each of several runs begins, when they lie back to back."""
    return counts.cumsum() - counts


def checked_vectors(values: Any, width: int, name: str) -> Tensor:
    vectors = torch.as_tensor(values).cpu()
    if vectors.dim() != 2 or not len(vectors) or vectors.shape[1] != width:
        shape = list(vectors.shape)
        raise InputError(f"{name} has shape {shape}. Give [n, {width}], with n at least 1.")
    if not vectors.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity. Give finite values.")
    return vectors


def checked_tags(values: Any, words: int, objects: int, name: str) -> Tensor:
    tags = torch.as_tensor(values).cpu()
    if tags.shape != (words,) or tags.is_floating_point():
        raise InputError(f"{name} must hold {words} integers: a row of objects for each word.")
    if not 0 <= tags.min() <= tags.max() < objects:
        raise InputError(
            f"{name} holds {tags.tolist()}, but objects has rows 0 to {objects - 1}. Leave out "
            "padding, and give untagged words row 0, the whole image."
        )
    return tags.long()
