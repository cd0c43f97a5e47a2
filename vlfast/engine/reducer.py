"""Sums the optimiser's flat gradient over the ranks, in buckets, during the backward pass.

No CUDA graph holds one of these all-reduces. A graph records an event as each bucket fills, and
the all-reduce, queued after the replay, waits for that event alone. So the ranks may capture
different graphs at different steps, and run different numbers of passes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vlfast.engine import ranks
from vlfast.engine.optimizer import Adam
from vlfast.ops import streams
from vlfast.ops.dispatch import use_kernel

BUCKET_BYTES = 32 << 20


@dataclass
class _Bucket:
    grad: Tensor
    parameters: int
    filled: torch.cuda.Event | None


class Reducer:
    def __init__(self, optimizer: Adam) -> None:
        self._optimizer = optimizer
        grad = optimizer.grad
        by_events = grad.is_cuda and use_kernel("bucket_events", grad)
        self._stream = streams.kept("reducer", grad.device) if by_events else None
        self._buckets: list[_Bucket] = []
        self._bucket_of: list[int] = []  # per parameter
        start = 0
        for index, end in enumerate(optimizer.ends):
            if grad[start:end].nbytes >= BUCKET_BYTES or index + 1 == len(optimizer.ends):
                members = index + 1 - len(self._bucket_of)
                event = torch.cuda.Event(external=True) if by_events else None
                self._bucket_of += [len(self._buckets)] * members
                self._buckets.append(_Bucket(grad[start:end], members, event))
                start = end

        # Every rank sends in one order: that in which the first rank's first update filled them.
        self._order: list[int] = []
        self._filled: list[int] = []
        self._missing: list[int] = []  # per bucket, the gradients that this pass has yet to add
        self._waits: list[Callable[[], None]] = []
        self._agreed = 0  # the number of reached parameters, as last agreed
        self.sending = False  # set for an update's last pass, unless a graph may capture it
        optimizer.add_eagerly(self._added)

        # All start from the first rank's weights: unlike processors draw unlike ones from a seed.
        ranks.total()
        with ranks.lockstep():
            ranks.start_sum(optimizer.master if ranks.first() else optimizer.master.zero_())()
        optimizer.refresh()

    def accumulate(self, loss: Tensor) -> None:
        self._filled, self._missing = [], [bucket.parameters for bucket in self._buckets]
        self._optimizer.accumulate(loss)
        for number, missing in enumerate(self._missing):
            if missing:  # it has parameters that this loss does not reach
                self._fill(number)

    def finish(self, losses: Tensor) -> None:
        """Sends what is left, and sums `losses` too."""
        for number in (self._order or range(len(self._buckets)))[len(self._waits) :]:
            self._send(self._buckets[number])
        for wait in [*self._waits, ranks.start_sum(losses)]:
            wait()
        self._waits = []

    def agree(self) -> None:
        """After `finish`, on the order of buckets and on the parameters that a loss has reached."""
        optimizer = self._optimizer
        if not self._order:
            self._order = ranks.gather(self._filled)[0]
        # The ranks were alike before this update, so any difference shows as a rank's gain.
        gained = sum(optimizer.reached) != self._agreed
        if self._agreed < len(optimizer.reached) and ranks.total(gained)[0]:
            optimizer.reached = [*map(any, zip(*ranks.gather(optimizer.reached), strict=True))]
            self._agreed = sum(optimizer.reached)

    def _added(self, parameter: int) -> None:
        number = self._bucket_of[parameter]
        self._missing[number] -= 1
        if not self._missing[number]:
            self._fill(number)

    def _fill(self, number: int) -> None:
        self._missing[number] = 0
        self._filled.append(number)
        if event := self._buckets[number].filled:
            event.record()
        for waiting in self._order[len(self._waits) :] if self.sending else ():
            if self._missing[waiting]:
                break
            self._send(self._buckets[waiting])

    def _send(self, bucket: _Bucket) -> None:
        if not (self._stream and bucket.filled):
            self._waits.append(ranks.start_sum(bucket.grad))
            return
        with torch.cuda.stream(self._stream):  # NCCL would wait for all of the current stream
            self._stream.wait_event(bucket.filled)
            self._waits.append(ranks.start_sum(bucket.grad))
