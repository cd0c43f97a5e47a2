"""One bidirectional LSTM layer over ragged sequences: stepwise, fused on a CPU, or through cuDNN.

Rows lie step by step, the longest sequence first, as in torch's `PackedSequence`. To give batches
the same shapes, a step may end in filler rows, which follow their sequence's last word. One more
input shuts the input gate on them. The backward direction's state therefore stays exactly zero
until it meets the last real word, and filler adds nothing to any gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlfast.arrays import Indices
from vlfast.ops import dispatch, products
from vlfast.ops.lstm_cpu import lstm_cpu

SHUT = -1e4  # a gate's input whose sigmoid is 0 in every precision
MARK_WIDTH = 8  # of the input that marks filler; keeps rows aligned for tensor cores


class Envelope:
    """A few nested layouts, one of which fits any batch drawn from a set of sequences."""

    def __init__(self, lengths: Indices) -> None:
        self._shares = _running(lengths) / len(lengths)

    def around(self, running: Indices) -> Indices:
        """Rows per step: the expected number, plus as many deviations as this batch needs."""
        length = -(-len(running) // 8) * 8
        shares = np.pad(self._shares, (0, length))[:length]
        mean = running[0] * shares
        deviation = 2 * np.sqrt(mean * (1 - shares)) + 2  # a question's queries are equally long
        level = max(np.ceil(((np.pad(running, (0, length))[:length] - mean) / deviation).max()), 2)
        steps = np.minimum(np.ceil(mean + level * deviation), running[0]).astype(np.int64)
        return np.minimum.accumulate(steps)


@dataclass(frozen=True)
class Packing:
    """Where each word lies. Within one envelope, the tensors' shapes determine `steps`."""

    steps: tuple[int, ...]  # rows of each step
    has_filler: bool
    firsts: Tensor  # [steps]: each step's first row
    sequences: Tensor  # [rows]: each row's sequence, or on filler the number of sequences
    slots: Tensor  # [sequences]: each one's place within a step
    lengths: Tensor  # [sequences], at least 1

    @classmethod
    def of(
        cls, lengths: Indices, envelope: Envelope | None = None, alike: Sequence[Indices] = ()
    ) -> tuple["Packing", Indices, Indices]:
        """Also returns each row's sequence and position. Filler repeats the sequence's start.

        The layout also has room for each set of as many lengths in `alike`.
        """
        running = _running(np.sort([lengths, *alike]).max(0) if alike else lengths)
        steps = envelope.around(running) if envelope else running
        order, firsts = np.argsort(-lengths, kind="stable"), steps.cumsum() - steps
        positions = np.repeat(np.arange(len(steps)), steps)
        owners = order[np.arange(len(positions)) - firsts[positions]]
        real = positions < lengths[owners]
        arrays = firsts, np.where(real, owners, len(lengths)), order.argsort(), lengths
        packing = cls(
            tuple(steps.tolist()), bool(envelope or alike), *map(torch.from_numpy, arrays)
        )
        return packing, owners, positions * real

    def mean(self, rows: Tensor) -> Tensor:
        """[sequences, width], over real words."""
        sums = rows.new_zeros(len(self.lengths) + 1, rows.shape[1])
        return sums.index_add(0, self.sequences, rows)[:-1] / self.lengths[:, None]

    def pad(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[sequences, steps, width], and where that is real. The rest repeats row 0."""
        real = torch.arange(len(self.steps), device=rows.device) < self.lengths[:, None]
        places = (self.firsts + self.slots[:, None]) * real
        return rows.index_select(0, places.flatten()).unflatten(0, real.shape), real

    def unpad(self, padded: Tensor) -> Tensor:
        rows = torch.arange(len(self.sequences), device=padded.device)
        positions = torch.bucketize(rows, self.firsts, right=True) - 1
        owners = self.sequences.clamp(max=len(self.lengths) - 1)
        return padded.flatten(0, 1).index_select(0, owners * len(self.steps) + positions)


class Columns(NamedTuple):
    """Some of the input's columns. Kept apart, those that need no gradient cost none."""

    values: Tensor
    rows: Tensor | None = None  # where words share values, each word's row of them

    def per_word(self) -> Tensor:
        return self.values if self.rows is None else self.values.index_select(0, self.rows)


def lstm(
    inputs: Sequence[Columns], packing: Packing, weights: Sequence[Sequence[Tensor]]
) -> Tensor:
    """[rows, 2 * hidden], forward then backward, in the weights' precision.

    `weights` holds, per direction, `nn.LSTM`'s input and hidden matrices and their biases.
    """
    if packing.has_filler:
        filler = packing.sequences == len(packing.lengths)
        inputs = [*inputs, Columns(filler[:, None].expand(-1, MARK_WIDTH))]
        gates, hidden = weights[0][1].shape
        shut = weights[0][0].new_zeros(gates, MARK_WIDTH)
        shut[:hidden, 0].fill_(SHUT)
        weights = [[torch.cat([first, shut], 1), *rest] for first, *rest in weights]
    first = weights[0][0]
    gpu = dispatch.on_gpu(first)
    if (gpu or first.dtype in products.DTYPES) and dispatch.use_kernel("lstm", first):
        return (_lstm_cudnn if gpu else lstm_cpu)(inputs, packing.steps, weights)
    return lstm_reference(inputs, packing.steps, weights)


def lstm_reference(
    inputs: Sequence[Columns], steps: Sequence[int], weights: Sequence[Sequence[Tensor]]
) -> Tensor:
    directions = []
    for order, (input_matrix, matrix, input_bias, bias) in zip((1, -1), weights, strict=True):
        projected = _project(inputs, input_matrix, input_bias + bias).split(list(steps))
        state = cell = matrix.new_zeros(0, matrix.shape[1])
        states: list[Tensor] = []
        for gates in projected[::order]:
            if change := len(gates) - len(state):  # sequences start from zero, or have ended
                state, cell = (F.pad(values, (0, 0, 0, change)) for values in (state, cell))
            if states:
                gates = torch.addmm(gates, state, matrix.T)
            write, keep, update, show = gates.chunk(4, 1)
            cell = torch.addcmul(keep.sigmoid() * cell, write.sigmoid(), update.contiguous().tanh())
            state = show.sigmoid() * cell.tanh()
            states.append(state)
        directions.append(torch.cat(states[::order]))
    return torch.cat(directions, 1)


def _project(inputs: Sequence[Columns], matrix: Tensor, total: Tensor) -> Tensor:
    """Adds all words' products to the bias `total`, multiplying shared values once."""
    blocks = matrix.split([part.values.shape[1] for part in inputs], 1)
    for part, block in zip(inputs, blocks, strict=True):
        values = part.values.to(matrix.dtype)
        if total.dim() == 1:
            total = Columns(F.linear(values, block, total), part.rows).per_word()
        elif part.rows is None:
            total = total.addmm_(values, block.T)
        else:
            total = total.add_(Columns(values @ block.T, part.rows).per_word())
    return total


def _lstm_cudnn(
    inputs: Sequence[Columns], steps: Sequence[int], weights: Sequence[Sequence[Tensor]]
) -> Tensor:
    # cuDNN wants one buffer of its own, with the matrices before the biases. Parameters are views
    # of the optimiser's buffer, in another order, so every call lays out a copy.
    forward, backward = weights
    parts = [*forward[:2], *backward[:2], *forward[2:], *backward[2:]]
    flat = torch.cat([part.flatten() for part in parts])
    pieces = flat.split([part.numel() for part in parts])
    views = [pieces[index].view_as(parts[index]) for index in (0, 1, 4, 5, 2, 3, 6, 7)]

    rows = torch.cat([part.per_word().to(flat.dtype) for part in inputs], 1)
    zeros = flat.new_zeros(2, steps[0], forward[1].shape[1])
    return torch.lstm(
        rows,
        torch.tensor(steps, device="cpu"),
        (zeros, zeros),
        views,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=True,
    )[0]


def _running(lengths: Indices) -> Indices:
    """How many sequences reach each step."""
    return len(lengths) - np.bincount(lengths).cumsum()[:-1]
