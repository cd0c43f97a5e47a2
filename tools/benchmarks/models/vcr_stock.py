"""TAB-VCR in stock PyTorch, on the same weights.

Padded batches are organised as the released model's are, and are the reference. Packed ones leave
the host nothing to do, so that a CUDA graph can hold a whole step.
"""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
)

from vlfast.arrays import Indices
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.batches import ItemReader
from vlfast.vcr.model import TabVcr
from vlfast.vcr.settings import VcrRecipe


class _Sentence(NamedTuple):
    item: int  # its place in the batch
    words: Tensor
    tags: Tensor


@dataclass(frozen=True)
class Side:
    words: Tensor  # [4 * items, longest, width]
    tags: Tensor  # [items, 4 * longest]
    lengths: list[int]  # stay on the host, where packing reads them


@dataclass(frozen=True)
class Padded:
    objects: Tensor  # [items, most rows, width]
    queries: Side
    responses: Side
    labels: Tensor

    @classmethod
    def read(cls, reader: ItemReader, items: Indices, dtype: torch.dtype) -> "Padded":
        objects, sides, labels = _read(reader, items, dtype)
        queries, responses = (
            Side(
                pad_sequence([each.words for each in side], batch_first=True),
                pad_sequence([each.tags for each in side], batch_first=True).view(len(items), -1),
                [len(each.words) for each in side],
            )
            for side in sides
        )
        return cls(pad_sequence(objects, batch_first=True), queries, responses, labels)

    def encode(self, model: TabVcr, objects: Tensor) -> list[Tensor]:
        """The queries' and the responses' mean states, given the downsampled objects."""
        items = torch.arange(len(objects), device=objects.device)[:, None]

        def mean(side: Side) -> Tensor:
            grounded = objects[items, side.tags].view(*side.words.shape[:2], -1)
            words = torch.cat([side.words.to(objects.dtype), grounded], 2)
            masks = F.dropout(torch.ones_like(words[:, :1]), model.encoder.dropout, model.training)
            lengths = torch.tensor(side.lengths)
            packed = pack_padded_sequence(words * masks, lengths, True, enforce_sorted=False)
            states = pad_packed_sequence(model.encoder.lstm(packed)[0], batch_first=True)[0]
            return states.float().sum(1) / lengths.to(states.device, non_blocking=True)[:, None]

        return [mean(self.queries), mean(self.responses)]


@dataclass(frozen=True)
class Packed:
    """Queries and responses in one `PackedSequence`'s order, so one call of the LSTM takes both."""

    objects: Tensor  # [rows, width]
    words: Tensor  # [words, width]
    tags: Tensor  # [words]: each one's row of `objects`
    owners: Tensor  # [words]: each one's sentence, counting the queries first
    lengths: Tensor  # [sentences]
    steps: list[int]  # words of each step, which cuDNN reads on the host
    labels: Tensor

    @classmethod
    def read(cls, reader: ItemReader, items: Indices, dtype: torch.dtype) -> "Packed":
        objects, (queries, responses), labels = _read(reader, items, dtype)
        sentences = queries + responses
        lengths = torch.tensor([len(each.words) for each in sentences])
        firsts = torch.tensor([0, *map(len, objects)]).cumsum(0)
        packed = pack_sequence(torch.arange(int(lengths.sum())).split(lengths.tolist()), False)
        order = packed.data
        return cls(
            torch.cat(objects),
            torch.cat([each.words for each in sentences])[order],
            torch.cat([firsts[each.item] + each.tags for each in sentences])[order],
            torch.repeat_interleave(lengths)[order],
            lengths,
            packed.batch_sizes.tolist(),
            labels,
        )

    def encode(self, model: TabVcr, objects: Tensor) -> list[Tensor]:
        # A row's gradient is a sum over many words, which atomic additions in bf16 would spoil.
        rows = objects.float() if objects.requires_grad else objects
        words = torch.cat([self.words, rows.index_select(0, self.tags).to(objects.dtype)], 1)
        if model.training:
            ones = words.new_ones(len(self.lengths), words.shape[1])
            words = words * F.dropout(ones, model.encoder.dropout).index_select(0, self.owners)
        states = model.encoder.lstm(PackedSequence(words, torch.tensor(self.steps)))[0].data.float()
        sums = states.new_zeros(len(self.lengths), states.shape[1])
        return list((sums.index_add_(0, self.owners, states) / self.lengths[:, None]).chunk(2))


Batch = Padded | Packed


def _read(
    reader: ItemReader, items: Indices, dtype: torch.dtype
) -> tuple[list[Tensor], tuple[list[_Sentence], ...], Tensor]:
    """Objects, both sides and labels. It reads the shards, so a check covers our batches too."""
    table, objects = reader.table, []
    sides: tuple[list[_Sentence], ...] = [], []

    def read(item: int, member: str, first: str, count: int) -> Tensor:
        at = table["sample"][item], f"{reader.task}_{member}", table[first][item], count
        return torch.from_numpy(reader.split.read(*at))

    for place, item in enumerate(items.tolist()):
        features = torch.from_numpy(reader.split.read(table["sample"][item], "features"))
        rows = read(item, "table", "first_row", table["rows"][item])
        objects.append(features[rows.long()].to(dtype))
        lengths = table["lengths"][item].tolist()
        words, tags = (
            read(item, member, "first_word", sum(lengths)).to(kind).split(lengths)
            for member, kind in (("embeddings", dtype), ("tags", torch.int64))
        )
        for number, sentence in enumerate(zip(words, tags, strict=True)):
            sides[number // CHOICES].append(_Sentence(place, *sentence))
    return objects, sides, torch.from_numpy(table["label"][items])


def copy_in(model: TabVcr, dtype: torch.dtype) -> TabVcr:
    """A copy whose downsample net and LSTM compute in `dtype`."""
    model = copy.deepcopy(model).compute_in(dtype)
    # cuDNN's LSTM takes bf16, but torch leaves such weights apart, to be gathered at every call.
    with patch("torch.backends.cudnn.CUDNN_TENSOR_DTYPES", {dtype}):
        model.encoder.lstm.flatten_parameters()
    return model


def logits(model: TabVcr, batch: Batch) -> Tensor:
    """[items, 4]. The downsample net and the LSTM compute in their parameters' precision."""
    assert model.downsample is not None
    objects = batch.objects.to(model.downsample.weight.dtype)
    objects = F.dropout(objects, model.object_dropout, model.training)
    objects = F.linear(objects, model.downsample.weight, model.downsample.bias).relu()
    queries, responses = batch.encode(model, objects)
    pairs = torch.cat([model.response_norm(responses), model.query_norm(queries)], 1)
    return model.output(model.mlp_norm(model.mlp(pairs).relu())).view(-1, CHOICES)


def gradients(model: TabVcr, batch: Batch) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters())
    loss = F.cross_entropy(logits(model, batch), batch.labels)
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


class Trainer:
    """Fused Adam on float32 weights, of which the large products read rounded copies."""

    def __init__(self, model: TabVcr, dtype: torch.dtype, recipe: VcrRecipe) -> None:
        self.model, self._clip_norm = copy_in(model, dtype).train(), recipe.clip_norm
        self._parameters = dict(self.model.named_parameters())
        self._masters = self._parameters | {
            name: exact.detach().clone()
            for name, exact in model.named_parameters()
            if exact.dtype != self._parameters[name].dtype
        }
        self._rounded = [name for name, p in self._parameters.items() if p.dtype != torch.float32]
        for name in self._rounded:
            self._masters[name].grad = torch.empty_like(self._masters[name])
        self._optimizer = torch.optim.Adam(
            list(self._masters.values()),
            recipe.lr,
            weight_decay=recipe.weight_decay,
            fused=True,
            capturable=model.device.type == "cuda",
        )

    def step(self, batch: Batch) -> None:
        grads = gradients(self.model, batch)
        masters: list[Tensor] = [self._masters[name] for name in self._rounded]
        _copy([master.grad for master in masters], [grads.pop(name) for name in self._rounded])
        for name, grad in grads.items():
            self._masters[name].grad = grad
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._masters.values(), self._clip_norm)
        self._optimizer.step()
        _copy([self._parameters[name] for name in self._rounded], masters)
        for name in grads:
            self._masters[name].grad = None


@torch.no_grad()
def _copy(targets: list[Any], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
