"""Each use of the attention op, against the fastest stock attention that supports it.

There is no dropout, which only SDPA has. A peer's inputs are laid out for it before timing.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.checks import flat, require_close
from benchmarks.harness import Bench, Work
from benchmarks.models.padding import Sequences
from benchmarks.models.scoring import whole
from benchmarks.report import Row
from vlfast.console import say
from vlfast.engine.loader import to_device
from vlfast.ops.attention import Projection, attention, co_attention, split_projection
from vlfast.ops.plan import AttentionPlan

SDPA = "masked SDPA"
CONTEXT, OPTION = 70, 6  # typical tokens, with separators


@dataclass(frozen=True)
class Peer:
    """One direction of attention. Packed rows are [rows, heads, head width]."""

    lay_out: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
    attend: Callable[..., Tensor]
    pack: Callable[[Tensor], Tensor]


def sdpa(bench: Bench, plan: AttentionPlan) -> Peer:
    padded = to_device(Sequences.of(plan), bench.device)
    rows, keys = padded.rows, padded.key_rows
    mask = padded.keys.mask()

    @functools.cache
    def bias(dtype: torch.dtype) -> Tensor | None:  # or SDPA would convert it on every call
        if mask is None:
            return None
        count = mask.shape[-1]  # on a GPU it also copies a mask whose rows are not aligned
        aligned = functional.pad(torch.where(mask, 0.0, -torch.inf).to(dtype), (0, -count % 16))
        return aligned[..., :count]

    return Peer(
        lambda q, k, v: [x.transpose(1, 2) for x in (q[rows], k[keys], v[keys])],
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, bias(q.dtype)),
        lambda out: out.transpose(1, 2).flatten(0, 1)[padded.places],
    )


def varlen(bench: Bench, plan: AttentionPlan) -> Peer:
    """For plans without own ranges, whose runs tile the queries and the keys."""
    from torch.nn.attention.varlen import varlen_attn

    ends = [np.append(0, plan.runs[:, column]) for column in (1, 3)]
    queries, keys = (torch.tensor(end, dtype=torch.int32, device=bench.device) for end in ends)
    most_queries, most_keys = (int(np.diff(end).max()) for end in ends)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = varlen_attn(q, k, v, queries, keys, most_queries, most_keys)
        assert isinstance(out, Tensor)
        return out

    return Peer(lambda *rows: [x.contiguous() for x in rows], attend, lambda out: out)


def flex(bench: Bench, plan: AttentionPlan) -> Peer:
    """All packed rows as one sequence, whose block mask skips what is hidden."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    common = np.repeat(plan.runs[:, 2:], plan.runs[:, 1] - plan.runs[:, 0], 0)
    ranges = np.hstack([common, common if plan.own is None else plan.own])
    start, end, low, high = (
        torch.tensor(column.copy(), device=bench.device) for column in ranges.T
    )

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_common = (k >= start[q]) & (k < end[q])
        return in_common if plan.own is None else in_common | (k >= low[q]) & (k < high[q])

    blocks = create_block_mask(sees, None, None, plan.query_rows, plan.key_rows, bench.device)
    attend: Callable[..., Tensor] = bench.compiled(flex_attention)
    return Peer(
        lambda *rows: [x.transpose(0, 1)[None].contiguous() for x in rows],
        functools.partial(attend, block_mask=blocks),
        lambda out: out[0].transpose(0, 1),
    )


def run(bench: Bench, name: str) -> Iterator[Row]:
    use = name.removeprefix("attention_")
    world, config, shared = bench.world, bench.size.published, "shared" in use
    if not (use.endswith("text") or world.has_images):
        say(f"Skipped: {world.split.folder} has no images.")
        return
    reader = world.reader(config, shared)
    rows_a_round = CONTEXT * (1 if shared else reader.options) + OPTION * reader.options
    inputs = whole(reader, world.rounds(-(-bench.size.op_rows // rows_a_round))).chunks[0].inputs
    plans = [inputs.text.layout.plan]
    width, heads = config.hidden_size, config.num_attention_heads
    if inputs.regions and use == "regions":
        plans = [inputs.regions.layout.plan]
        width, heads = config.v_hidden_size, config.v_num_attention_heads
    elif inputs.regions and use.startswith("co_"):
        plans = [inputs.regions.from_text, inputs.regions.to_text]
        width, heads = config.bi_hidden_size, config.bi_num_attention_heads

    problem = Problem(bench, plans, width, heads)
    makers = {SDPA: sdpa}
    if bench.on_gpu:
        makers["flex_attention"] = flex
        if plans[0].own is None and bench.dtype == torch.bfloat16:
            makers["flash varlen"] = varlen
    peers = {label: [make(bench, plan) for plan in plans] for label, make in makers.items()}
    problem.check(peers)

    for backward in False, True:
        works = {label: problem.peer_work(peer, backward) for label, peer in peers.items()}
        times = bench.race_ops(works | {"ours": problem.our_work(backward)})
        best = min(peers, key=times.__getitem__)
        target = 1.0 if bench.on_gpu and use != "shared_text" and len(plans) == 1 else 2.0
        yield Row(
            name + ("_backward" if backward else ""),
            bench.device.type,
            "ms",
            times["ours"],
            best,
            times[best],
            target_ratio=target,
            sizes={"rows": sum(plan.query_rows for plan in plans), "width": width, "heads": heads},
        )


class Problem:
    """Random projections for one plan, or for the two directions of co-attention."""

    def __init__(self, bench: Bench, plans: list[AttentionPlan], width: int, heads: int) -> None:
        self.bench, self.heads = bench, heads
        self.plans = to_device(plans, bench.device)
        self.projections: list[Projection] = []
        self.leaves: list[Tensor] = []
        for plan, other in zip(plans, reversed(plans), strict=True):
            shapes = [(plan.query_rows, width), (other.key_rows, 2 * width)]
            if plan.query_rows == other.key_rows:
                shapes = [(plan.query_rows, 3 * width)]
            new = [bench.randn(*shape).requires_grad_() for shape in shapes]
            self.projections.append(new[0] if len(new) == 1 else (new[0], new[1]))
            self.leaves += new
        self.seeds = [bench.randn(plan.query_rows, width) for plan in plans]

    def check(self, peers: dict[str, list[Peer]]) -> None:
        """Ours and the other peers, against SDPA in float32."""
        dtype = self.bench.dtype
        exact = self._results(self._through(peers[SDPA], torch.float32))
        rounded: Sequence[Tensor | None] = [None, None]
        if dtype != torch.float32:
            rounded = self._results(self._through(peers[SDPA], dtype))
        for label in ["vlfast", *list(peers)[1:]]:
            got = self._results(
                self._through(peers[label], dtype) if label in peers else self._ours()
            )
            for i, what in enumerate(("output", "gradient")):
                require_close(f"{label}'s {what}", got[i], exact[i], rounded[i])

    def our_work(self, backward: bool) -> Work:
        return _work(self._ours, self.leaves, self.seeds, backward)

    def peer_work(self, peers: list[Peer], backward: bool) -> Work:
        laid = [[x.detach().requires_grad_() for x in each] for each in self._laid_out(peers)]

        def forward() -> list[Tensor]:
            return [peer.attend(*each) for peer, each in zip(peers, laid, strict=True)]

        seeds = [torch.randn_like(out) for out in forward()]
        return _work(forward, [x for each in laid for x in each], seeds, backward)

    def _ours(self) -> Sequence[Tensor]:
        rows, plans = self.projections, self.plans
        if len(plans) == 1:
            return [attention(rows[0], plans[0], self.heads)]
        return co_attention(rows[0], rows[1], plans[0], plans[1], self.heads)

    def _laid_out(
        self, peers: list[Peer], dtype: torch.dtype | None = None
    ) -> list[Sequence[Tensor]]:
        split = [
            [x.to(dtype or x.dtype).unflatten(1, (self.heads, -1)) for x in split_projection(rows)]
            for rows in self.projections
        ]
        return [
            peer.lay_out(own[0], other[1], other[2])
            for peer, own, other in zip(peers, split, reversed(split), strict=True)
        ]

    def _through(self, peers: list[Peer], dtype: torch.dtype) -> list[Tensor]:
        pairs = zip(peers, self._laid_out(peers, dtype), strict=True)
        return [peer.pack(peer.attend(*each)).flatten(1) for peer, each in pairs]

    def _results(self, outs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        seeds = [seed.to(outs[0].dtype) for seed in self.seeds]
        return flat(outs), flat(torch.autograd.grad(outs, self.leaves, seeds))


def _work(
    forward: Callable[[], Sequence[Tensor]],
    leaves: list[Tensor],
    seeds: list[Tensor],
    backward: bool,
) -> Work:
    if backward:
        return lambda: torch.autograd.grad(forward(), leaves, seeds)
    return torch.no_grad()(forward)
