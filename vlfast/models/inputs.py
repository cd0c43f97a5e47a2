"""What the encoder reads: packed rows, and how they attend.

Any array may end in filler. Filler rows are in no run of any plan, and filler indices are 0.
"""

from dataclasses import dataclass

from torch import Tensor

from vlfast.ops.average import Runs
from vlfast.ops.plan import AttentionPlan


@dataclass(frozen=True)
class Layout:
    """One stream's self-attention, and the rows that heads read."""

    plan: AttentionPlan
    kept: Tensor  # [kept] ascending rows; the last layer computes no others
    kept_plan: AttentionPlan  # the kept rows as queries, all rows as keys
    pooled: Tensor  # [pooled] positions in `kept`
    masked: Tensor  # [masked] positions in `kept`


@dataclass(frozen=True)
class TextInputs:
    tokens: Tensor  # [rows]
    segments: Tensor  # [rows]
    positions: Tensor  # [rows]
    layout: Layout  # pools one row per option


@dataclass(frozen=True)
class RegionInputs:
    features: Tensor  # [regions, feature width], each image once
    boxes: Tensor  # [regions, 5]
    sources: Tensor  # [rows] the region that each row starts from
    layout: Layout  # pools one row per copy of an image
    option_images: Tensor  # [options] positions in `layout.pooled`
    visible_text: Tensor | None  # the text rows that regions attend to; None for all
    to_text: AttentionPlan  # its keys are the visible text rows
    from_text: AttentionPlan


@dataclass(frozen=True)
class Narrowing:
    """The text's second layout, in which each option's tokens have been averaged into one row."""

    layer: int  # the first text layer that reads it
    runs: Runs  # a context token is a run by itself
    layout: Layout  # keeps the same rows, in the same order
    # What replaces the regions' fields of these names, if there are regions.
    visible_text: Tensor | None
    from_text: AttentionPlan | None


@dataclass(frozen=True)
class Inputs:
    text: TextInputs
    regions: RegionInputs | None
    narrowing: Narrowing | None = None
