"""`linear` with GELU, as scoring runs it."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from benchmarks.checks import require_close
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.ops.linear import linear


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(x, weight, bias, gelu=True)[0]


def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def run(bench: Bench, name: str) -> Iterator[Row]:
    rows, config = bench.size.op_rows, bench.size.published
    width, inner = config.hidden_size, config.intermediate_size
    inputs = bench.randn(rows, width), bench.randn(inner, width) / width**0.5, bench.randn(inner)
    exact = stock(*(tensor.float() for tensor in inputs))
    require_close("output", linear_gelu(*inputs), exact, stock(*inputs))

    peer = bench.compiled(stock)
    works = {"ours": lambda: linear_gelu(*inputs), "peer": lambda: peer(*inputs)}
    sizes = {"rows": rows, "width": width, "inner": inner}
    yield bench.op_row(name, works, sizes, flops=2 * rows * width * inner)
