"""`add_norm` as scoring runs it, and with dropout and backward as training does."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.checks import require_close
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.ops.add_norm import add_norm

EPS, DROPOUT = 1e-12, 0.1
RESULTS = "output", "x's gradient", "bias's", "residual's", "gain's", "shift's"


def stock(
    x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor, eps: float, rate: float
) -> Tensor:
    total = (residual + functional.dropout(x + bias, rate)).float()
    return functional.layer_norm(total, gain.shape, gain, shift, eps).to(x.dtype)


def run(bench: Bench, name: str) -> Iterator[Row]:
    rows, width = bench.size.op_rows, bench.size.published.hidden_size
    inputs = [bench.randn(rows, width), bench.randn(width), bench.randn(rows, width)]
    inputs += [bench.randn(width, dtype=torch.float32) for _ in range(2)]
    seed = bench.randn(rows, width)
    ops: dict[str, Callable[..., Tensor]] = {"ours": add_norm, "peer": bench.compiled(stock)}

    def train(op: Callable[..., Tensor], tensors: list[Tensor], rate: float) -> Sequence[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = op(*leaves, EPS, rate)
        return out.detach(), *torch.autograd.grad(out, leaves, seed.to(out.dtype))

    exact = train(stock, [tensor.float() for tensor in inputs], 0.0)
    got, rounded = train(add_norm, inputs, 0.0), train(stock, inputs, 0.0)
    for what, *results in zip(RESULTS, got, exact, rounded, strict=True):
        require_close(what, results[0], results[1], results[2])
    scored = add_norm(inputs[0].clone(), inputs[1], inputs[2], inputs[3], inputs[4], EPS)
    require_close("output without gradients", scored, exact[0], rounded[0])

    forward = {label: functools.partial(op, *inputs, EPS, 0.0) for label, op in ops.items()}
    both = {label: functools.partial(train, op, inputs, DROPOUT) for label, op in ops.items()}
    for suffix, works in ("", forward), ("_backward", both):
        row = bench.op_row(name + suffix, works, {"rows": rows, "width": width})
        yield replace(row, target_ratio=1.0)  # it has a kernel on a CPU too
