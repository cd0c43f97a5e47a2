"""Divides rounds among forward passes, so that each fits in memory."""

import numpy as np
import torch

from vlfast.engine.device import spare_bytes
from vlfast.models.examples import Example, Piece
from vlfast.models.model import Model

# Beyond these, matrix products gain nothing on a GPU, and activations leave the cache on a CPU.
MOST_ROWS = {"cuda": 32_768, "cpu": 4_096}
# Scoring has no CUDA graphs, so it takes longer passes to hide the launches.
MOST_SCORED_ROWS = MOST_ROWS | {"cuda": 131_072}


def row_budget(model: Model, dtype: torch.dtype, training: bool) -> int:
    """How many token and region rows one pass may have. Call it before the optimiser exists."""
    config = model.config
    layers, width = config.num_hidden_layers, config.hidden_size
    if config.two_stream:
        layers, width = layers + len(config.t_biattention_id), max(width, config.bi_hidden_size)
    # Values that a layer keeps per row, allowing for the padding of the stock attention path.
    values = 6 * config.hidden_size + 10 * width + 2 * config.intermediate_size
    spare = spare_bytes(model.device)
    if training and model.device.type == "cuda":
        # Two moments and a gradient in float32, a compute copy, and one pass's own gradient.
        spare -= sum(parameter.numel() for parameter in model.parameters()) * (
            12 + 2 * dtype.itemsize
        )
    rows = spare // (values * dtype.itemsize * (layers if training else 2))
    most = MOST_ROWS if training else MOST_SCORED_ROWS
    return int(np.clip(rows, 512, most[model.device.type]))


def split_rounds(examples: list[Example], shared: bool, max_rows: int) -> list[list[list[Piece]]]:
    """Passes, in order, each a list of chunks that go through the model one at a time.

    A pass is one chunk of whole rounds, or one round that is too large, in several chunks. A
    chunk exceeds `max_rows` only if a single option does.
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

        chunks, first, room = [], 0, 0
        while first < count:
            end = int(np.searchsorted(rows, rows[first] + max_rows - fixed, "right")) - 1
            chunks.append([Piece(example, first, max(end, first + 1))])
            first = chunks[-1][0].end
        passes.append(chunks)
    return passes
