"""`lstm` on a CPU: one product for all words' inputs, then a product and one fused pass a step.

The cell's state stays in float32, whatever the weights' precision.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlfast.ops import products
from vlfast.ops.bias_gelu import bias_backward
from vlfast.ops.dispatch import address, extension
from vlfast.ops.gradient_sums import GradientSum, needs_grad

# Values, and each word's row of them if words share them: `vlfast.ops.lstm.Columns`.
Part = tuple[Tensor, Tensor | None]


class _Step(NamedTuple):
    rows: slice
    before: slice  # the previous step's rows whose sequences go on, as this step's first rows

    @property
    def carried(self) -> int:
        return self.before.stop - self.before.start

    def over(self, gates: Tensor, cells: Tensor, states: Tensor) -> Any:
        """What both of the cell's kernels take."""
        tensors = gates[self.rows], cells[self.before], cells[self.rows], states[self.rows]
        sizes = len(tensors[0]), self.carried, cells.shape[1], gates.dtype == torch.bfloat16
        return extension.LstmStep(*map(address, tensors), *sizes, torch.get_num_threads())


def lstm_cpu(
    inputs: Sequence[Part], steps: Sequence[int], weights: Sequence[Sequence[Tensor]]
) -> Tensor:
    parameters = [*weights[0], *weights[1]]
    dtype = parameters[0].dtype
    if any(len(values if rows is None else rows) != sum(steps) for values, rows in inputs):
        raise ValueError(f"Each input of the LSTM must have its steps' {sum(steps)} rows.")
    training = needs_grad(*parameters, *(values for values, _ in inputs))
    parts: list[Tensor] = []
    shared = index = None
    for values, rows in inputs:
        if rows is not None and parts and index is None and not training:
            # The cell looks these products up, so they are made once. `index_select` checks bounds.
            shared, index = len(parts), torch.arange(len(values)).index_select(0, rows)
        elif rows is not None:
            values = values.index_select(0, rows)
        parts.append(values.to(dtype))
    if training:
        return _Lstm.apply(steps, *parameters, *parts)
    return _forward(parts, steps, parameters, shared, index)[0]


def _forward(
    values: Sequence[Tensor],
    steps: Sequence[int],
    parameters: Sequence[Tensor],
    shared: int | None = None,
    index: Tensor | None = None,
) -> list[Tensor]:
    """The states, then each direction's gates, after their activations, and cells."""
    hidden = parameters[1].shape[1]
    out = parameters[0].new_empty(sum(steps), 2 * hidden)
    results = [out]
    for side, states in enumerate(out.chunk(2, 1)):
        input_matrix, matrix, input_bias, bias = parameters[4 * side : 4 * side + 4]
        blocks = input_matrix.split([part.shape[1] for part in values], 1)
        gates, table = products.product(values[0], blocks[0], input_bias + bias), None
        for at in range(1, len(values)):
            if at == shared:
                table = products.product(values[at], blocks[at])
            else:
                products.add_product(gates, values[at], blocks[at])

        cells = torch.empty(states.shape, dtype=torch.float32)
        recur = _repeated(matrix)
        for step in _order(steps, side):
            added = recur(states[step.before]), table, None if index is None else index[step.rows]
            extension.lstm_cell(step.over(gates, cells, states), *map(address, added))
        results += gates, cells
    return results


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Sequence[int], *tensors: Tensor) -> Tensor:
        """`tensors` are the eight parameters, then the inputs."""
        ctx.steps, ctx.parameters = steps, tensors[:8]
        results = _forward(tensors[8:], steps, tensors[:8])
        ctx.save_for_backward(*results, *tensors[8:])
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, *saved = ctx.saved_tensors
        values, grads = saved[4:], grad.contiguous().chunk(2, 1)
        widths = [part.shape[1] for part in values]
        sums = [GradientSum(parameter) for parameter in ctx.parameters]
        value_grads: list[Tensor | None] = [None] * len(values)
        for side, states in enumerate(out.chunk(2, 1)):
            input_matrix, matrix = ctx.parameters[4 * side : 4 * side + 2]
            input_total, total, *bias_totals = (one.total for one in sums[4 * side : 4 * side + 4])
            order = _order(ctx.steps, side)
            gates, cells = saved[2 * side : 2 * side + 2]
            gate_grads = _gate_grads(grads[side], gates, cells, matrix, order)

            entering = torch.zeros(states.shape, dtype=states.dtype)
            for step in order:
                entering[step.rows][: step.carried] = states[step.before]
            products.add_weight_gradient(total, gate_grads, entering)
            bias_backward(gate_grads, None, column_sums := torch.zeros_like(bias_totals[0]))
            for bias_total in bias_totals:
                bias_total += column_sums

            blocks = zip(input_matrix.split(widths, 1), input_total.split(widths, 1), strict=True)
            for at, (block, block_total) in enumerate(blocks):
                products.add_weight_gradient(block_total, gate_grads, values[at])
                if ctx.needs_input_grad[9 + at]:
                    value_grads[at] = products.add_product(value_grads[at], gate_grads, block.T)
        return None, *(one.for_autograd() for one in sums), *value_grads


def _gate_grads(
    grad: Tensor, gates: Tensor, cells: Tensor, matrix: Tensor, order: Sequence[_Step]
) -> Tensor:
    """The gradient before the gates' activations, from the last step to the first."""
    gate_grads, hidden = torch.empty_like(gates), cells.shape[1]
    cell_grads = cells.new_empty(max(rows.stop - rows.start for rows, _ in order), hidden)
    recur, handed = _repeated(matrix.T), gate_grads[:0]
    for step in reversed(order):
        tensors = recur(handed), cell_grads, gate_grads[step.rows]
        extension.lstm_cell_backward(
            step.over(gates, cells, grad), len(handed), *map(address, tensors)
        )
        handed = gate_grads[step.rows][: step.carried]
    return gate_grads


def _order(steps: Sequence[int], side: int) -> list[_Step]:
    ends = itertools.accumulate(steps)
    spans = [slice(end - count, end) for count, end in zip(steps, ends, strict=True)]
    order = []
    for last, rows in itertools.pairwise([slice(0, 0), *spans[:: -1 if side else 1]]):
        carried = min(last.stop - last.start, rows.stop - rows.start)
        order.append(_Step(rows, slice(last.start, last.start + carried)))
    return order


def _repeated(weight: Tensor) -> Callable[[Tensor], Tensor]:
    packed = products.packed_product(weight)
    return lambda x: packed(x, None, False) if packed else products.product(x, weight)
