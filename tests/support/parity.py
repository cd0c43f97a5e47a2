"""The released code's inputs, and closeness to its outputs."""

import numpy as np
import torch

from vlfast.models.inputs import Inputs, Layout, RegionInputs, TextInputs
from vlfast.ops.plan import AttentionPlan


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def ranges(mask):
    ends = mask.sum(1).cumsum(0)
    return torch.stack([ends - mask.sum(1), ends], 1).int().numpy()


def plan(queries, keys):
    runs = np.hstack([ranges(queries), ranges(keys)])
    return AttentionPlan.build(runs, None, int(queries.sum()), int(keys.sum()))


def layout(real, read):
    """For padded [sequences, length] masks of the real rows and of those that a head reads."""
    first = torch.zeros_like(real)
    first[:, 0] = True
    kept = first | read
    rows, pooled, masked = kept[real], first[kept], read[kept]
    return Layout(
        plan(real, real),
        rows.nonzero()[:, 0],
        plan(kept, real),
        *(m.nonzero()[:, 0] for m in (pooled, masked)),
    )


def inputs(io, words, regions=None, segments="in.segment_ids"):
    real = io["in.text_mask"].bool()
    tokens, positions = io["in.token_ids"][real], real.nonzero()[:, 1]
    text = TextInputs(tokens, io[segments][real], positions, layout(real, words))
    if regions is None:
        return Inputs(text, None)
    seen = io["in.region_mask"].bool()
    return Inputs(
        text,
        RegionInputs(
            io["in.region_features"][seen],
            io["in.region_boxes"][seen],
            torch.arange(int(seen.sum())),
            layout(seen, regions),
            torch.arange(len(seen)),
            None,
            plan(seen, real),
            plan(real, seen),
        ),
    )
