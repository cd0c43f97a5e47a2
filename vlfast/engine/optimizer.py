"""Adam on flat buffers, with float32 master weights behind parameters that compute in bf16."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vlfast.engine.settings import AdamRule
from vlfast.engine.task import Group
from vlfast.ops.adam import AdamStep, adam
from vlfast.ops.gradient_sums import summing_into

ALIGNMENT = 64  # values; keeps every parameter aligned for tensor cores


@dataclass
class _Span:
    """A stretch of the flat buffers that is updated in one way."""

    start: int
    end: int
    group: Group
    copied: bool  # the model computes with a low-precision copy


class Adam:
    """Takes over the model's parameters: each becomes a view of the masters or of their copy."""

    def __init__(
        self,
        model: nn.Module,
        group: Callable[[str], Group],
        compute_parameters: Iterable[nn.Parameter] = (),
        dtype: torch.dtype = torch.float32,
        clip_norm: float | None = None,
        rule: AdamRule = "decoupled",
    ) -> None:
        """The rule "decoupled" is that of `vlfast.ops.adam`, and "l2" is `torch.optim.Adam`.

        "bert" clips each tensor by itself. If the model has a method `stacked`, that gives the
        number of equal tensors in a parameter, by its name.
        """
        self._rule, self._clip_norm = rule, clip_norm
        copied = set(compute_parameters) if dtype == torch.bfloat16 else set()
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        # Frozen parameters stay out of the buffers, and are saved as they came.
        self._frozen: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                self._frozen[name] = parameter.data
                if parameter in copied:
                    parameter.data = parameter.data.to(dtype)
                    copied.remove(parameter)
        named.sort(key=lambda entry: (entry[1] not in copied, group(entry[0])))
        self.names = [name for name, _ in named]
        self.parameters = [parameter for _, parameter in named]

        self._spans: list[_Span] = []
        end = 0
        for name, parameter in named:
            start, end = end, end + -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
            self._spans.append(_Span(start, end, group(name), parameter in copied))
        self.ends = [span.end for span in self._spans]  # of each parameter, in the flat buffers
        first = self.parameters[0]
        self.master = first.new_zeros(end)
        copy_end = max((span.end for span in self._spans if span.copied), default=0)
        self._copy = first.new_zeros(copy_end, dtype=dtype)

        copies = iter(self._views(self._copy, len(copied)))
        for parameter, master in zip(self.parameters, self._views(self.master), strict=True):
            master.copy_(parameter.detach())
            parameter.data = next(copies).copy_(master) if parameter in copied else master

        self.grad, self._mean, self._square = (torch.zeros_like(self.master) for _ in range(3))
        self._grads = self._views(self.grad)
        self._indices: dict[Tensor, int] = {p: index for index, p in enumerate(self.parameters)}
        self._clipper = None
        if rule == "bert" and clip_norm is not None:
            stacked = getattr(model, "stacked", lambda _: 1)
            starts = [
                span.start + part * parameter.numel() // stacked(name)
                for span, (name, parameter) in zip(self._spans, named, strict=True)
                for part in range(stacked(name))
            ]
            self._clipper = _TensorClipper(self.grad, starts, clip_norm)
        # A parameter that no loss has reached is skipped, so that it does not even decay.
        self.reached = [False] * len(named)
        self._eager = False
        self.healthy = torch.ones((), dtype=torch.bool, device=first.device)

    def accumulate(self, loss: Tensor) -> None:
        """Adds the gradient of `loss` to the float32 sum."""
        with summing_into(self._sum_of):
            grads = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        for index, grad in enumerate(grads):
            if grad is not None and not self._eager:
                self._add(index, grad)

    def add_eagerly(self, added: Callable[[int], None]) -> None:
        """Makes `accumulate` add each gradient during the backward pass, and report its index."""

        def add(index: int, grad: Tensor | None) -> None:
            if grad is not None:  # or a kernel has added it already
                self._add(index, grad)
            added(index)

        self._eager = True
        for index, parameter in enumerate(self.parameters):
            parameter.register_hook(functools.partial(add, index))

    def step(self, number: int, rate: Callable[[float], float], loss: Tensor) -> Tensor:
        """Applies and clears the gradient, and returns its norm before clipping.

        `rate` maps a group's peak rate to this update's. From the first non-finite loss or
        gradient on, `healthy` is false and nothing changes.
        """
        norm = torch.dot(self.grad, self.grad).sqrt()
        self.healthy &= (norm + loss).isfinite()
        if self._clipper:
            self._clipper.clip()
        elif self._clip_norm is not None:
            self.grad *= (self._clip_norm / (norm + 1e-6)).clamp(max=1)
        for span in self._merged_spans():
            where = slice(span.start, span.end)
            step = AdamStep(number, rate(span.group.peak_rate), span.group.decay)
            if self._rule == "l2":
                # The decay joins the gradient, and epsilon the bias-corrected √v.
                self.grad[where].add_(self.master[where], alpha=step.decay)
                step = replace(step, decay=0.0, eps=1e-8 * math.sqrt(1 - step.beta2**number))
            elif self._rule == "bert":
                step = _uncorrected(step)
            adam(
                self.master[where],
                self.grad[where],
                self._mean[where],
                self._square[where],
                self._copy[where] if span.copied else None,
                self.healthy,
                step,
            )
        return norm

    def refresh(self) -> None:
        """Rounds the masters into their copy again, after a change from outside."""
        self._copy.copy_(self.master[: len(self._copy)])

    def weights(self) -> dict[str, Tensor]:
        return self._frozen | self._named(self.master)

    def gradients(self) -> dict[str, Tensor]:
        return self._named(self.grad)

    def state(self) -> dict[str, Tensor]:
        """The moments by name, so that they load whatever the precision or layout."""
        reached = [name for name, flag in zip(self.names, self.reached, strict=True) if flag]
        moments = {"mean": self._named(self._mean), "square": self._named(self._square)}
        return {f"{kind}.{name}": moments[kind][name] for kind in moments for name in reached}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.reached = [f"mean.{name}" in state for name in self.names]
        for key, moment in self.state().items():
            moment.copy_(state[key])

    def _sum_of(self, parameter: Tensor) -> Tensor | None:
        if (index := self._indices.get(parameter)) is None:
            return None
        self.reached[index] = True
        return self._grads[index]

    def _add(self, index: int, grad: Tensor) -> None:
        self._grads[index].add_(grad)
        self.reached[index] = True

    def _views(self, flat: Tensor, count: int | None = None) -> Sequence[Tensor]:
        return [
            flat[span.start : span.start + parameter.numel()].view(parameter.shape)
            for span, parameter in zip(self._spans[:count], self.parameters, strict=False)
        ]

    def _named(self, flat: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, self._views(flat), strict=True))

    def _merged_spans(self) -> list[_Span]:
        merged: list[_Span] = []
        for span, reached in zip(self._spans, self.reached, strict=True):
            if not reached:
                continue
            last = merged[-1] if merged else None
            if last and (last.end, last.group, last.copied) == (
                span.start,
                span.group,
                span.copied,
            ):
                last.end = span.end
            else:
                merged.append(_Span(span.start, span.end, span.group, span.copied))
        return merged


class _TensorClipper:
    """Clips each tensor of a flat gradient by itself, in a few launches however many they are."""

    def __init__(self, grad: Tensor, starts: Sequence[int], largest: float) -> None:
        """Tensor i lies from `starts[i]` to the next start. Any gap before that holds zeros."""
        block = math.gcd(*starts, len(grad))
        bounds = torch.tensor([*starts, len(grad)]) // block
        self._blocks, self._largest = grad.view(-1, block), largest
        self._bounds = bounds.to(grad.device)
        self._owners = torch.repeat_interleave(bounds.diff()).to(grad.device)  # [blocks]

    def clip(self) -> None:
        squares = torch.linalg.vector_norm(self._blocks, dim=1).double().square_()
        # Unlike index_add, this sums in a fixed order, so the ranks' weights stay identical.
        norms = torch.segment_reduce(squares, "sum", offsets=self._bounds, unsafe=True).sqrt_()
        scales = (self._largest / (norms + 1e-6)).clamp_(max=1).to(self._blocks.dtype)
        self._blocks.mul_(scales.index_select(0, self._owners)[:, None])


def _uncorrected(step: AdamStep) -> AdamStep:
    """The step that makes the op compute θ ← θ - rate·(m/(√v + ε) + decay·θ)."""
    factor = replace(step, rate=1.0).size * (1 - step.rate * step.decay)
    return replace(step, rate=step.rate / factor, decay=step.decay * factor)
