"""Plans for each use of attention, and a dense definition that shares no code with the package."""

import numpy as np
import torch

from vlfast.ops.plan import AttentionPlan


def build(runs, own, query_rows, key_rows):
    own = None if own is None else np.array(own, np.int32).reshape(-1, 2)
    return AttentionPlan.build(np.array(runs, np.int32).reshape(-1, 4), own, query_rows, key_rows)


def paired(query_lengths, key_lengths, filler=0):
    """Sequence i of the queries attends to sequence i of the keys."""
    q, k = np.cumsum([0, *query_lengths]), np.cumsum([0, *key_lengths])
    runs = np.stack([q[:-1], q[1:], k[:-1], k[1:]], 1)
    return build(runs, None, int(q[-1]) + filler, int(k[-1]) + filler)


def shared(rounds, filler=0, pruned=False):
    """A round is (context length, option lengths). If `pruned`, an option has a single query."""
    runs, own, key = [], [], 0
    for context, options in rounds:
        first, common = len(own), (key, key + context)
        own += [(0, 0)] * (1 if pruned else context)
        key += context
        for length in options:
            own += [(key, key + length)] * (1 if pruned else length)
            key += length
        runs.append((first, len(own), *common))
    return build(runs, own + [(0, 0)] * filler, len(own) + filler, key + filler)


def random_plan(seed, with_own):
    """Uses all that a plan allows: gaps, empty runs, overlapping or absent own ranges."""
    rng = np.random.default_rng(seed)

    def some(most):
        return int(rng.integers(most + 1) if rng.random() < 0.6 else 0)

    runs, own, key = [], [], 0
    for _ in range(rng.integers(2, 6)):
        own += [(3, 1)] * some(20)  # what a filler row holds is never read
        key += some(20)
        queries, common = some(100) + some(3), 1 + some(90)
        runs.append((len(own), len(own) + queries, key, key + common))
        start = end = key = key + common
        for _ in range(queries):
            if with_own and rng.random() < 0.3:
                start += some(12)
                end = max(end, start + 1 + some(40))
            own.append((start, end) if rng.random() < 0.8 else (0, 0))
        key = end
    own += [(0, 0)] * some(70)
    return build(runs, own if with_own else None, len(own), key + some(70))


def visibility(plan):
    """[query_rows, key_rows], row by row."""
    sees = torch.zeros(plan.query_rows, plan.key_rows, dtype=torch.bool)
    for start, end, key_start, key_end in plan.runs.tolist():
        for row in range(start, end):
            sees[row, key_start:key_end] = True
            if plan.own is not None:
                sees[row, slice(*plan.own[row])] = True
    return sees


def dense_attention(query, key, value, sees, heads, keep=None, rate=0.0):
    """Every step is in the inputs' dtype."""
    q, k, v = (rows.unflatten(1, (heads, -1)).transpose(0, 1) for rows in (query, key, value))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    weights = scores.masked_fill(~sees, -1e30).softmax(-1) * sees
    if keep is not None:
        weights = weights * keep / (1 - rate)
    return (weights @ v).transpose(0, 1).flatten(1)


EDGES = [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 37, 63, 64, 65, 76, 129]
ROUNDS = [(70, [6, 1, 1, 5, 15, 16, 17, 2, 9, 6, 3, 7, 4, 8]), (1, [1]), (16, []), (33, [70, 1, 3])]
TEXT = [context + sum(options) for context, options in ROUNDS]
REGIONS = [37, 1, 101, 37]


def regions_to_contexts():
    runs = paired(REGIONS, TEXT).runs.copy()
    runs[:, 3] = runs[:, 2] + [context for context, _ in ROUNDS]
    return build(runs, None, sum(REGIONS) + 3, sum(TEXT) + 3)


# A use is one (plan, merged) for attention, or two for co-attention.
USES = {
    "ragged": [(paired(EDGES, EDGES, filler=70), True)],
    "shared": [(shared(ROUNDS, filler=9), True)],
    "pruned": [(paired([1, 0, 3, 1], [76, 20, 130, 1], filler=2), False)],
    "pruned_shared": [(shared([*ROUNDS, (9, [3] * 70)], filler=5, pruned=True), False)],
    "co_joint": [
        (paired([76, 17, 3], [37, 1, 65], filler=4), True),
        (paired([37, 1, 65], [76, 17, 3], filler=4), True),
    ],
    "co_shared": [(paired(TEXT, REGIONS, filler=3), True), (regions_to_contexts(), True)],
    "co_pruned_a": [(paired([1, 20], [37, 5]), False), (paired([37, 5], [76, 30]), True)],
    "co_pruned_b": [(paired([76, 30], [37, 5]), True), (paired([1, 0], [76, 30]), False)],
    "co_pruned_both": [(paired([2, 1], [37, 5]), False), (paired([1, 1], [76, 30]), False)],
}
