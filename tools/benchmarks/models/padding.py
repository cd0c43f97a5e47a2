"""Packed rows as stock PyTorch takes them: [sequences, longest, ...] with masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlfast.models.inputs import Inputs, Layout
from vlfast.ops.plan import AttentionPlan

UNSPLIT = 2**30  # as `max_rows`, keeps any batch in one chunk
EVERY = slice(None)


@dataclass(frozen=True)
class Keys:
    """What each sequence's queries attend to."""

    common: Tensor  # [sequences, longest count], true for the keys that all its queries see
    ragged: bool
    own: Tensor | None  # [sequences, longest, 2]: each query's further range of positions

    def mask(self) -> Tensor | None:
        """None where nothing is hidden, since flash attention takes no mask."""
        if self.own is None:
            return self.common[:, None, None] if self.ragged else None
        keys = torch.arange(self.own.shape[1], device=self.own.device)
        common = keys < self.common.sum(1)[:, None, None]
        return (common | (keys >= self.own[..., :1]) & (keys < self.own[..., 1:]))[:, None]


@dataclass(frozen=True)
class Sequences:
    """Some runs of a plan, padded by repeating their last rows."""

    rows: Tensor  # [sequences, longest] query rows
    key_rows: Tensor  # [sequences, longest count]
    keys: Keys
    places: Tensor  # [query rows]: each one's place in `rows.flatten()`, or -1

    @classmethod
    def of(cls, plan: AttentionPlan, chosen: Tensor | slice = EVERY) -> "Sequences":
        start, end, key_start, key_end = torch.from_numpy(plan.runs)[chosen].long().T[..., None]
        rows, real = _ranges(start, end)
        key_rows, common = _ranges(key_start, key_end)
        own = None
        if plan.own is not None:  # self-attention, whose keys are then the whole sequence
            key_rows, own = rows, torch.from_numpy(plan.own)[rows] - start[..., None]
        places = torch.full((plan.query_rows,), -1)
        places[rows[real]] = real.flatten().nonzero()[:, 0]
        return cls(rows, key_rows, Keys(common, not common.all(), own), places)

    def find(self, layout: Layout, positions: Tensor) -> Tensor:
        return self.places[layout.kept[positions]]


@dataclass(frozen=True)
class PaddedRegions:
    features: Tensor  # [regions, feature width], each image once
    boxes: Tensor
    sources: Tensor  # [sequences, most regions]
    keys: Keys
    masked: Tensor  # places among the flattened rows


@dataclass(frozen=True)
class Padded:
    """A sequence is one option in joint mode, and a whole round in shared mode."""

    tokens: Tensor  # [sequences, longest]
    segments: Tensor
    positions: Tensor
    keys: Keys
    options: Tensor  # which of the packed options these sequences score
    pooled: Tensor  # [options] places among the flattened rows
    masked: Tensor
    regions: PaddedRegions | None


def pad(inputs: Inputs, chosen: Tensor | slice = EVERY) -> Padded:
    """`inputs` must have no filler. Masked rows make sense only with every sequence chosen."""
    text, regions, images = inputs.text, inputs.regions, None
    if regions:
        vision = Sequences.of(regions.layout.plan, chosen)
        used, sources = regions.sources[vision.rows].unique(return_inverse=True)
        masked = vision.find(regions.layout, regions.layout.masked)
        images = PaddedRegions(
            regions.features[used], regions.boxes[used], sources, vision.keys, masked
        )
    sequences = Sequences.of(text.layout.plan, chosen)
    pooled = sequences.find(text.layout, text.layout.pooled)
    options = (pooled >= 0).nonzero()[:, 0]
    return Padded(
        tokens=text.tokens[sequences.rows].long(),
        segments=text.segments[sequences.rows].long(),
        positions=text.positions[sequences.rows].long(),
        keys=sequences.keys,
        options=options,
        pooled=pooled[options],
        masked=sequences.find(text.layout, text.layout.masked),
        regions=images,
    )


def sorted_batches(inputs: Inputs, max_rows: int) -> list[Padded]:
    """Sequences of like length together, in batches of at most `max_rows` padded rows."""
    runs = torch.from_numpy(inputs.text.layout.plan.runs)
    lengths, order = (runs[:, 1] - runs[:, 0]).sort(descending=True, stable=True)
    regions = len(inputs.regions.sources) // len(runs) if inputs.regions else 0
    batches, start = [], 0
    while start < len(order):
        end = start + max(max_rows // (int(lengths[start]) + regions), 1)
        batches.append(pad(inputs, order[start:end]))
        start = end
    return batches


def _ranges(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    rows = start + torch.arange(int((end - start).max()))
    return rows.minimum(end - 1), rows < end
