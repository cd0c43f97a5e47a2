"""Runs a use of attention through the op and through the dense definition."""

import dataclasses

import torch

from support.attention_cases import dense_attention, visibility
from vlfast.ops.attention import attention, co_attention
from vlfast.ops.attention_kernel import dropout_mask
from vlfast.ops.dispatch import dropout_seed

HEADS = 2


def on(device, plan):
    return dataclasses.replace(plan, work=plan.work.to(device))


def seed_of_next_call(device, rate):
    torch.manual_seed(1)
    seed = dropout_seed(torch.empty(0, device=device), rate)
    torch.manual_seed(1)
    return seed


def three_ways(device, dtype, use, head_width, rate, heads, spread):
    """Each stream's output and the gradients of its Q, K and V, as float64 on the CPU.

    They come from the op in `dtype`, the definition in `dtype` and the definition in float64.
    """
    generator = torch.Generator().manual_seed(0)
    plans = [on(device, plan) for plan, _ in use]
    sees = [visibility(plan) for plan in plans]
    seed = seed_of_next_call(device, rate)
    keep = [
        dropout_mask(seed, rate, plan, heads, i).cpu() if rate else None
        for i, plan in enumerate(plans)
    ]

    def draw(rows, scale=1.0):
        return (torch.randn(rows, heads * head_width, generator=generator) * scale).to(dtype)

    inputs = [
        [draw(plan.query_rows, spread), draw(other.key_rows), draw(other.key_rows)]
        for plan, other in zip(plans, reversed(plans), strict=True)
    ]
    out_grads = [draw(plan.query_rows) for plan in plans]

    def results(function, device, dtype):
        leaves = [[t.to(device, dtype).detach().requires_grad_() for t in s] for s in inputs]
        outs = function(leaves)
        grads = [grad.to(device, dtype) for grad in out_grads]
        grads = torch.autograd.grad(outs, [t for stream in leaves for t in stream], grads)
        return [t.detach().cpu().double() for t in (*outs, *grads)]

    def dense(streams):
        return [
            dense_attention(streams[i][0], *streams[-1 - i][1:], sees[i], heads, keep[i], rate)
            for i in range(len(streams))
        ]

    def fused(streams):
        rows = [
            torch.cat([q, k, v], 1) if merged else (q, torch.cat([k, v], 1))
            for (q, k, v), (_, merged) in zip(streams, use, strict=True)
        ]
        if len(rows) == 1:
            return [attention(*rows, *plans, heads, rate)]
        return co_attention(*rows, *plans, heads, rate)

    # Rows that must come out as zeros, in the order of `results`.
    unused = [~mask.any(1) for mask in sees]
    for mine, other in zip(sees, reversed(sees), strict=True):
        unused += [~mine.any(1), ~other.any(0), ~other.any(0)]

    actual = results(fused, device, dtype)
    assert not any(result[zero].any() for result, zero in zip(actual, unused, strict=True))
    return actual, results(dense, "cpu", dtype), results(dense, "cpu", torch.float64)


def out_and_grad(rows, plan, rate=0.0, function=attention):
    rows = rows.detach().requires_grad_()
    out = function(rows, plan, HEADS, rate)
    return out.detach(), *torch.autograd.grad(out, rows, out.detach())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
