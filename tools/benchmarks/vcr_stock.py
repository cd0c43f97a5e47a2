"""TAB-VCR in stock PyTorch, organised as the released model is, on the same weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from vlfast.arrays import Indices
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.batches import ItemReader
from vlfast.vcr.model import TabVcr

NAME = "padded nn.LSTM, float32"
NOTE = "The peer's batches are already on the device; ours come from the shards."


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


def pad(reader: ItemReader, items: Indices) -> Padded:
    """Reads the shards for itself, so that a check covers our batches too."""
    table, objects = reader.table, []
    sides: tuple[list[tuple[Tensor, Tensor]], ...] = [], []

    def read(item: int, member: str, first: str, count: int) -> Tensor:
        at = table["sample"][item], f"{reader.task}_{member}", table[first][item], count
        return torch.from_numpy(reader.split.read(*at))

    for item in items.tolist():
        features = torch.from_numpy(reader.split.read(table["sample"][item], "features"))
        objects.append(features[read(item, "table", "first_row", table["rows"][item]).long()])
        lengths = table["lengths"][item].tolist()
        words, tags = (
            read(item, member, "first_word", sum(lengths)).split(lengths)
            for member in ("embeddings", "tags")
        )
        for place, sequence in enumerate(zip(words, tags, strict=True)):
            sides[place // CHOICES].append(sequence)

    queries, responses = (
        Side(
            pad_sequence([words for words, _ in side], batch_first=True).float(),
            pad_sequence([tags for _, tags in side], batch_first=True).long().view(len(items), -1),
            [len(words) for words, _ in side],
        )
        for side in sides
    )
    labels = torch.from_numpy(table["label"][items])
    return Padded(pad_sequence(objects, batch_first=True).float(), queries, responses, labels)


def logits(model: TabVcr, batch: Padded) -> Tensor:
    """[items, 4]. The downsample net and the LSTM compute in their parameters' precision."""
    assert model.downsample is not None
    dtype, training = model.downsample.weight.dtype, model.training
    objects = model.downsample(F.dropout(batch.objects.to(dtype), model.object_dropout, training))
    objects = objects.relu()
    items = torch.arange(len(objects), device=objects.device)[:, None]

    def encode(side: Side) -> Tensor:
        grounded = objects[items, side.tags].view(*side.words.shape[:2], -1)
        words = torch.cat([side.words.to(dtype), grounded], 2)
        words = words * F.dropout(torch.ones_like(words[:, :1]), model.encoder.dropout, training)
        lengths = torch.tensor(side.lengths)
        packed = pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        states = pad_packed_sequence(model.encoder.lstm(packed)[0], batch_first=True)[0]
        return states.float().sum(1) / lengths.to(states.device, non_blocking=True)[:, None]

    pairs = [model.response_norm(encode(batch.responses)), model.query_norm(encode(batch.queries))]
    return model.output(model.mlp_norm(model.mlp(torch.cat(pairs, 1)).relu())).view(-1, CHOICES)
