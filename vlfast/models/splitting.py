"""Divides rounds among forward passes, so that each fits in memory."""

import itertools

import numpy as np
import torch

from vlfast.engine.device import spare_bytes
from vlfast.models.config import EncoderConfig
from vlfast.models.examples import Example, Piece
from vlfast.models.model import Model

# Beyond these, matrix products gain nothing on a GPU, and activations leave the cache on a CPU.
MOST_ROWS = {"cuda": 32_768, "cpu": 4_096}
# Scoring has no CUDA graphs, so it takes longer passes to hide the launches.
MOST_SCORED_ROWS = MOST_ROWS | {"cuda": 131_072}
# A masked word's logits are held three times in float32, and filler can add half as many again.
BYTES_A_WORD_LOGIT = 18
# The word head makes two copies of the word table, and a gradient for it in each precision.
BYTES_A_WORD_WEIGHT = 10


def row_budget(model: Model, dtype: torch.dtype, training: bool, masked: float = 0.0) -> int:
    """How many token and region rows one pass may have, if a share `masked` of tokens is.

    Call it before the optimiser exists.
    """
    config, spare = model.config, spare_bytes(model.device)
    if training and model.device.type == "cuda":
        # Two moments and a gradient in float32, a compute copy, and one pass's own gradient.
        spare -= sum(parameter.numel() for parameter in model.parameters()) * (
            12 + 2 * dtype.itemsize
        )
        spare -= config.vocab_size * config.hidden_size * BYTES_A_WORD_WEIGHT * (masked > 0)
    logits = int(masked * config.vocab_size * BYTES_A_WORD_LOGIT)
    if training and model.capturable(dtype):
        text, region = (values * dtype.itemsize for values in kept_values(config))
        text += logits
        # Each stream's memory is its own, and must hold that stream's largest share of any pass.
        # One pass may be nearly all text, and another over half regions.
        row_bytes = max(text, region) + min(text, region) // 2
    else:
        layers, width = config.num_hidden_layers, config.hidden_size
        if config.two_stream:
            layers, width = layers + len(config.t_biattention_id), max(width, config.bi_hidden_size)
        # Values that a layer keeps per row, allowing for the padding of the stock attention path.
        values = 6 * config.hidden_size + 10 * width + 2 * config.intermediate_size
        row_bytes = values * dtype.itemsize * (layers if training else 2) + logits
    most = MOST_ROWS if training else MOST_SCORED_ROWS
    return int(np.clip(spare // row_bytes, 512, most[model.device.type]))


def kept_values(config: EncoderConfig) -> tuple[int, int]:
    """What the kernels keep for the backward pass, for a token and for a region.

    A stream's last layer keeps less. Counting it whole leaves room for the backward pass's own.
    """

    def stream(layers: int, width: int, inner: int) -> int:
        # Each norm's rows before and after its gain; Q, K, V and their result; both sides of GELU.
        connections = len(config.t_biattention_id) * config.two_stream
        attended = layers * width + connections * config.bi_hidden_size
        return (layers + connections) * (4 * width + 2 * inner) + 4 * attended

    text = stream(config.num_hidden_layers, config.hidden_size, config.intermediate_size)
    region = stream(config.v_num_hidden_layers, config.v_hidden_size, config.v_intermediate_size)
    return text, region * config.two_stream


def split_rounds(examples: list[Example], shared: bool, max_rows: int) -> list[list[list[Piece]]]:
    """Passes, in order, each a list of chunks that go through the model one at a time.

    A pass is one chunk of whole rounds, or one round that is too large, in several chunks. A
    chunk exceeds `max_rows` only if a single option does. A round's chunks have equally many
    options, to within one, so that they take few shapes.
    """
    passes: list[list[list[Piece]]] = []
    room = 0
    for example in examples:
        offsets = example.round.option_offsets
        common = len(example.round.context) + (len(example.image.boxes) if example.image else 0)
        # Options i to j take fixed + rows[j] - rows[i] rows.
        fixed, rows = (
            (common, offsets) if shared else (0, offsets + common * np.arange(len(offsets)))
        )
        count, total = len(offsets) - 1, fixed + int(rows[-1])
        if total <= max_rows:
            if total > room:
                passes.append([[]])
                room = max_rows
            passes[-1][0].append(Piece(example, 0, count))
            room -= total
            continue

        room, fewest = 0, -(-int(rows[-1]) // max(max_rows - fixed, 1))
        for parts in range(min(fewest, count), count + 1):
            bounds = np.arange(parts + 1) * count // parts
            if fixed + np.diff(rows[bounds]).max() <= max_rows:
                break
        passes.append([[Piece(example, *span)] for span in itertools.pairwise(bounds.tolist())])
    return passes
