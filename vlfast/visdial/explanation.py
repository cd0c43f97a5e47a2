"""Where an option's tokens look: their attention over the image's regions and the dialog's words.

The kernels never store attention weights, so each layer's are computed again from its input.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.examples import Example
from vlfast.models.inputs import Layout
from vlfast.models.layers import Block, Connection, SelfLayer
from vlfast.models.model import Model
from vlfast.visdial.given_images import as_picture
from vlfast.visdial.questions import Question
from vlfast.visdial.scoring import ScoringBatch

if TYPE_CHECKING:
    from PIL import Image

    from vlfast.vision.images import Picture


class Word(NamedTuple):
    text: str
    weight: float
    utterance: int  # 0 is the caption, then each earlier question and answer, then the question


@dataclass(frozen=True, eq=False)
class Explanation:
    """Means over layers, heads and the option's tokens."""

    option: str
    score: float
    words: list[Word]  # that the model read, in order; their weights sum to 1
    regions: NDArray[np.float32]  # [n], in the order given; with `whole_image` they sum to 1
    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2 as fractions of the image's size
    whole_image: float
    picture: "Picture | None" = field(default=None, repr=False)

    def draw(self, picture: "str | Picture | None" = None) -> "Image.Image":
        """The picture, lit where the option looks, above the words, shaded likewise.

        By default it is the picture that was explained. Without any, the boxes are drawn on grey.
        """
        from vlfast.vision.drawing import draw_attention

        chosen = self.picture if picture is None else as_picture(picture)
        if chosen is None and picture is not None:
            raise InputError("draw() takes an image's path or a PIL image.")
        utterances = itertools.groupby(self.words, lambda word: word.utterance)
        lines = [[(word.text, word.weight) for word in words] for _, words in utterances]
        title = f"{self.option}  (score {self.score:.2f})"
        return draw_attention(chosen, self.boxes, self.regions, lines, title)


@torch.no_grad()
def explain(
    model: Model,
    batch: ScoringBatch,
    question: Question,
    example: Example,
    tokenizer: Tokenizer,
    picture: "Picture | None",
) -> Explanation:
    """`batch` holds `example` alone, with no filler, and that is `question` with one option."""
    context = example.round.context
    score, tokens, rows = _watch(model, batch, len(context))
    words = list(_words(question.dialog, context, tokens, tokenizer))
    total = sum(word.weight for word in words) or 1.0
    words = [word._replace(weight=word.weight / total) for word in words]
    boxes = np.array(example.image.boxes[1:, :4] if example.image else np.empty((0, 4)), np.float32)
    whole = float(rows[0]) if len(rows) else 0.0
    return Explanation(question.options[0], score, words, rows[1:], boxes, whole, picture)


def _watch(
    model: Model, batch: ScoringBatch, context: int
) -> tuple[float, NDArray[np.float32], NDArray[np.float32]]:
    """The score, and the mean attention over the text's rows in the context and the image's."""
    to_text: list[Tensor] = []
    to_image: list[Tensor] = []
    thread = threading.get_ident()  # others may be scoring with the model

    def of_text(layer: SelfLayer, rows: Tensor, layout: Layout, _: Any, last: bool = False) -> None:
        # The option's rows follow the context's, and see them all. The last layer runs one row.
        queries = rows[layout.kept] if last else rows[context:]
        to_text.append(_weights(layer, queries, layer, rows, layer.heads)[:context])

    def of_image(layer: Connection, text: Tensor, vision: Tensor, *_: Any) -> None:
        to_image.append(_weights(layer.text, text[context:], layer.vision, vision, layer.heads))

    def hook(layer: Any, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            (of_image if isinstance(layer, Connection) else of_text)(layer, *args, **kwargs)

    with ExitStack() as hooks:
        for layer in *model.encoder.text_layers, *getattr(model.encoder, "connections", ()):
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        score = batch.score(model).item()
    return score, _mean(to_text), _mean(to_image)


def _weights(asking: Block, queries: Tensor, seen: Block, keys: Tensor, heads: int) -> Tensor:
    def part(block: Block, rows: Tensor, which: int) -> Tensor:  # [heads, rows, head width]
        merged, _ = block.qkv.together(rows.clone())
        return merged.chunk(3, 1)[which].float().unflatten(1, (heads, -1)).transpose(0, 1)

    query, key = part(asking, queries, 0), part(seen, keys, 1)
    return (query @ key.mT * query.shape[2] ** -0.5).softmax(2).mean((0, 1))


def _mean(layers: list[Tensor]) -> NDArray[np.float32]:
    return torch.stack(layers).mean(0).numpy(force=True) if layers else np.empty(0, np.float32)


def _words(
    dialog: Sequence[str], context: NDArray[Any], weights: NDArray[Any], tokenizer: Tokenizer
) -> Iterator[Word]:
    """A long context has lost its oldest rounds, and perhaps its caption or an utterance's end."""
    ends = np.flatnonzero(context == tokenizer.sep).tolist()
    has_caption = 1 - len(ends) % 2
    kept = [0] * has_caption + list(range(len(dialog) - len(ends) + has_caption, len(dialog)))
    for utterance, (before, end) in zip(kept, itertools.pairwise([0, *ends]), strict=True):
        own = weights[before + 1 : end]
        for text, pieces in tokenizer.words(dialog[utterance]):
            if pieces.start < len(own):
                yield Word(text, float(own[pieces].sum()), utterance)
