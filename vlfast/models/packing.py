"""Packs pieces of rounds into the encoder's inputs and the labels of its masked rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.models.examples import Image, Piece
from vlfast.models.inputs import Inputs, Layout, Narrowing, RegionInputs, TextInputs
from vlfast.ops.average import Runs
from vlfast.ops.dispatch import extension
from vlfast.ops.plan import AttentionPlan

NO_LABEL = -1
SIZE_STEPS = 16  # per doubling, the sizes to which rows are rounded up for CUDA graphs
SPARE_ROWS = 64  # the least filler among narrowed rows, which the wide filler is averaged into
Ints = NDArray[np.int32]

# The columns of a stream's groups.
START, COMMON_END, END, KEPT_START, KEPT_END = range(5)


@dataclass(frozen=True)
class Masking:
    tokenizer: Tokenizer
    token_rate: float
    region_rate: float
    # With a limit per sequence, the rule is BERT's: a fixed share of the tokens is chosen, of
    # which 80% become [MASK] and 10% a random token. Without, each becomes [MASK] at the rate.
    most_masked: int | None = None
    # ViLBERT's rule: tokens are chosen at the rate, then treated as by BERT. No region is forced,
    # and the whole-image row is the mean of the others after their zeroing.
    as_vilbert: bool = False
    predict_words: bool = True  # without it, tokens are hidden but the word head does not run


@dataclass(frozen=True)
class Chunk:
    """What goes through the model at once."""

    inputs: Inputs
    word_labels: Tensor  # [masked tokens]; filler is NO_LABEL
    region_targets: Tensor | None  # [masked regions, classes]; filler is zero
    masked_words: int
    masked_regions: int


def bucket(count: int, steps: int) -> int:
    """Rounds up to one of `steps` sizes per doubling."""
    step = max(64, 2 ** count.bit_length() // (2 * steps))
    return -(-count // step) * step


def pack(
    pieces: list[Piece],
    shared: bool,
    masking: Masking | None = None,
    bucketed: bool = False,
    steps: int = SIZE_STEPS,
    option_layers: int | None = None,
) -> Chunk:
    """`bucketed` adds filler so that chunks take few distinct shapes, as CUDA graphs need.

    After `option_layers` layers, each shared option is narrowed to one row.
    """

    def size(count: int, steps: int = steps) -> int:
        return bucket(count, steps) if bucketed else count

    images, fields = _region_table(pieces, distinct=masking is None)
    specials, rates = (0, 0, 0), (0.0, 0.0)
    bert_rule = {}
    if masking:
        specials = masking.tokenizer.cls, masking.tokenizer.sep, masking.tokenizer.mask
        rates = masking.token_rate, masking.region_rate
        bert_rule = {
            "most_masked": masking.most_masked or 0,
            "vocabulary": masking.tokenizer.size,
            "as_vilbert": masking.as_vilbert,
            "predict_words": masking.predict_words,
        }
    packed = extension.pack_rounds(fields, shared, *specials, *rates, **bert_rule)
    if bucketed and masking and len({piece.end - piece.first for piece in pieces}) > 1:
        _add_filler_options(packed, shared)

    rows, words = size(len(packed["tokens"])), packed["text"]["labels"]
    own = _padded(packed["own"], rows) if shared else None
    text = TextInputs(
        tokens=_tensor(packed["tokens"], rows),
        segments=_tensor(packed["segments"], rows),
        positions=_tensor(packed["positions"], rows),
        layout=_layout(packed["text"], rows, own, size(len(words), 2)),
    )
    word_labels = _tensor(words, len(text.layout.masked), NO_LABEL).long()

    def inputs(regions: RegionInputs | None) -> Inputs:
        if option_layers is None:
            return Inputs(text, regions)
        context = size(len(packed["context_rows"]) + SPARE_ROWS * bucketed, steps // 4)
        return Inputs(text, regions, _narrowing(packed, option_layers, context, text, regions))

    if not images:
        return Chunk(inputs(None), word_labels, None, len(words), 0)

    chosen = packed["vision"]["labels"]
    most = max(len(image.boxes) for image in images)
    # Images of one size need no filler.
    table_rows = min(len(images) * most, size(sum(len(image.boxes) for image in images)))
    vision_rows = min(len(packed["vision"]["groups"]) * most, size(len(packed["sources"])))
    features = stack_rows([image.features for image in images], table_rows)
    features[packed["zeroed"]] = 0
    if masking and masking.as_vilbert:
        _average_regions(features, images)

    text_groups, vision_groups = packed["text"]["groups"], packed["vision"]["groups"]
    visible, visible_rows, seen = None, rows, text_groups[:, [START, COMMON_END]]
    if shared:  # regions never see an option, so only context rows need keys and values
        visible_rows = size(len(packed["context_rows"]), 2)
        visible = _tensor(packed["context_rows"], visible_rows)
        lengths = seen[:, 1] - seen[:, 0]
        ends = lengths.cumsum(dtype=np.int32)
        seen = np.stack([ends - lengths, ends], 1)
    image_rows = vision_groups[:, [START, END]]
    regions = RegionInputs(
        features=torch.from_numpy(features),
        boxes=torch.from_numpy(stack_rows([image.boxes for image in images], table_rows)),
        sources=_tensor(packed["sources"], vision_rows),
        layout=_layout(packed["vision"], vision_rows, None, size(len(chosen), 2)),
        option_images=torch.from_numpy(packed["option_images"]),
        visible_text=visible,
        to_text=_plan(image_rows, seen, None, vision_rows, visible_rows),
        from_text=_plan(text_groups[:, [START, END]], image_rows, None, rows, vision_rows),
    )
    targets = _targets(images, chosen, len(regions.layout.masked)) if len(chosen) else None
    return Chunk(inputs(regions), word_labels, targets, len(words), len(chosen))


def _narrowing(
    packed: dict[str, Any], layer: int, context: int, text: TextInputs, regions: RegionInputs | None
) -> Narrowing:
    """The rows are one for each option, and `context` for the contexts and the filler."""
    wide, own = packed["text"], packed["own"]
    rows = len(wide["pooled"]) + context
    opens = np.zeros(len(own) + 1, bool)  # whether a row starts a run
    opens[packed["context_rows"]] = opens[own[:, 0]] = opens[-1] = True
    places = opens.cumsum(dtype=np.int32) - 1  # of each wide row, and of their end
    bounds = np.flatnonzero(opens)
    groups = wide["groups"].copy()
    groups[:, :KEPT_START] = places[groups[:, :KEPT_START]]
    narrow = wide | {"groups": groups, "kept": places[wide["kept"]]}
    layout = _layout(narrow, rows, _padded(places[own[bounds[:-1]]], rows), len(text.layout.masked))
    runs = Runs.of(np.diff(bounds), len(text.tokens), rows)
    if regions is None or regions.visible_text is None:
        return Narrowing(layer, runs, layout, None, None)
    visible = _tensor(places[packed["context_rows"]], len(regions.visible_text))
    images = packed["vision"]["groups"][:, [START, END]]
    from_text = _plan(groups[:, [START, END]], images, None, rows, len(regions.sources))
    return Narrowing(layer, runs, layout, visible, from_text)


def _region_table(pieces: list[Piece], distinct: bool) -> tuple[list[Image], list[tuple[Any, ...]]]:
    """The images in table order, and each piece as the extension takes it.

    With `distinct`, neighbouring rounds share their image's rows; masking needs a copy for each.
    """
    images: list[Image] = []
    fields = []
    start = count = 0
    for piece in pieces:
        image = piece.example.image
        if image and not (distinct and images and images[-1] is image):
            images.append(image)
            start, count = start + count, len(image.boxes)
        fields.append((piece.example.round, piece.first, piece.end, start, count))
    return images, fields


def _layout(stream: dict[str, Ints], rows: int, own: Ints | None, masked: int) -> Layout:
    groups = stream["groups"]
    keys = groups[:, [START, COMMON_END]]
    kept = _padded(stream["kept"], len(stream["pooled"]) + masked)
    kept_own = None if own is None else own[kept]
    return Layout(
        plan=_plan(groups[:, [START, END]], keys, own, rows, rows),
        kept=torch.from_numpy(kept),
        kept_plan=_plan(groups[:, [KEPT_START, KEPT_END]], keys, kept_own, len(kept), rows),
        pooled=torch.from_numpy(stream["pooled"]),
        masked=_tensor(stream["masked"], masked),
    )


def _add_filler_options(packed: dict[str, Any], shared: bool) -> None:
    """Training rounds of different lengths get a few logits more, which no loss may read."""
    options = bucket(len(packed["text"]["pooled"]), 2)
    packed["option_images"] = _padded(packed["option_images"], options)
    for stream in (packed[name] for name in (["text"] if shared else ["text", "vision"])):
        stream["pooled"] = _padded(stream["pooled"], options)
        if not shared and len(groups := stream["groups"]):  # each option is a sequence
            empty = groups[-1:, [END, END, END, KEPT_END, KEPT_END]]
            stream["groups"] = np.vstack([groups, empty.repeat(options - len(groups), 0)])


def _plan(queries: Ints, keys: Ints, own: Ints | None, rows: int, key_rows: int) -> AttentionPlan:
    return AttentionPlan.build(
        np.ascontiguousarray(np.hstack([queries, keys])), own, rows, key_rows
    )


def _targets(images: list[Image], chosen: Ints, rows: int) -> Tensor:
    tables = [image.classes for image in images if image.classes is not None]
    starts = np.cumsum([0, *map(len, tables)])
    owners = starts.searchsorted(chosen, "right") - 1
    places = zip(owners.tolist(), (chosen - starts[owners]).tolist(), strict=True)
    return torch.from_numpy(stack_rows([tables[at][row : row + 1] for at, row in places], rows))


def _average_regions(features: NDArray[Any], images: list[Image]) -> None:
    """Sets each whole-image row to its regions' mean. NumPy is far slower at this in float16."""
    counts = np.array([len(image.boxes) - 1 for image in images])
    firsts = counts.cumsum() - counts
    wholes = firsts + np.arange(len(images))
    regions = np.delete(np.arange(len(images) + counts.sum()), wholes)
    shares = (1 / counts.repeat(counts)).astype(features.dtype)  # a plain sum could overflow
    rows, table, offsets, weights = map(torch.from_numpy, (regions, features, firsts, shares))
    means = functional.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights)
    features[wholes[counts > 0]] = means.numpy()[counts > 0]


def stack_rows(arrays: list[NDArray[Any]], rows: int) -> NDArray[Any]:
    """The arrays back to back, then zeros up to `rows`."""
    filler = np.zeros((rows - sum(map(len, arrays)), arrays[0].shape[1]), arrays[0].dtype)
    return np.concatenate([*arrays, filler])


def _padded(array: NDArray[Any], rows: int, fill: int = 0) -> NDArray[Any]:
    if len(array) == rows:
        return array
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)]
    )


def _tensor(array: NDArray[Any], rows: int, fill: int = 0) -> Tensor:
    return torch.from_numpy(_padded(array, rows, fill))
