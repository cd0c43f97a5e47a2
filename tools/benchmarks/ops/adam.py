"""One Adam update of a flat buffer, against torch's fused AdamW.

Ours also clears the gradient. In bf16, both write the copy of the weights that the model reads.
"""

from collections.abc import Iterator

import torch

from benchmarks.checks import require, require_close
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.ops.adam import AdamStep, adam, adam_reference

STEP = AdamStep(number=3, rate=1e-2, decay=0.1)


def run(bench: Bench, name: str) -> Iterator[Row]:
    count = bench.size.adam_values
    weights, grad, mean, square = (bench.randn(count, dtype=torch.float32) for _ in range(4))
    square.square_().add_(0.1)
    copy = None if bench.dtype == torch.float32 else weights.to(bench.dtype)
    healthy = torch.ones((), dtype=torch.bool, device=bench.device)
    parameter = torch.nn.Parameter(weights.clone())
    parameter.grad = grad.clone()

    def ours() -> None:
        adam(weights, grad, mean, square, copy, healthy, STEP)

    some = slice(None, None, count // 1_000_000 * 2 + 1)
    exact = [buffer[some].double() for buffer in (weights, grad, mean, square)]
    before = exact[0].clone()
    adam_reference(exact[0], exact[1], exact[2], exact[3], None, healthy, STEP)
    ours()
    require_close("update", weights[some] - before, exact[0] - before)
    require_close("first moment", mean[some], exact[2], tolerance=1e-6)
    require_close("second moment", square[some], exact[3], tolerance=1e-6)
    require(not grad.any(), "the gradient was not cleared.")
    require(copy is None or copy.equal(weights.to(copy.dtype)), "the copy is not the weights.")

    optimizer = torch.optim.AdamW([parameter], STEP.rate, fused=True, capturable=bench.on_gpu)

    def peer() -> None:
        optimizer.step()
        if copy is not None:
            copy.copy_(parameter.detach())

    times = bench.race_ops({"ours": ours, "peer": peer})
    yield Row(
        name,
        bench.device.type,
        "ms",
        times["ours"],
        "fused AdamW",
        times["peer"],
        target_ratio=1.0 if bench.on_gpu else None,
        sizes={"values": count},
    )
