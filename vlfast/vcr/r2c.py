"""R2C's head: each response word attends to the query and the objects, and an LSTM reasons."""

import math

import torch
from torch import Tensor, nn

from vlfast.ops.lstm import Columns
from vlfast.vcr.model import Config, Model, Recurrence, xavier_linear
from vlfast.vcr.model_inputs import Inputs


class Bilinear(nn.Module):
    def __init__(self, left: int, right: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(left, right)))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ self.weight @ right.mT + self.bias


class R2C(Model):
    def __init__(self, config: Config, dropout: float, object_dropout: float) -> None:
        super().__init__(config, dropout, object_dropout)
        width = 2 * config.hidden
        self.query_attention = Bilinear(width, width)
        self.object_attention = Bilinear(width, config.row_width)
        self.reasoner = Recurrence(2 * width + config.row_width, config.hidden, dropout, layers=2)
        self.dropout = nn.Dropout(dropout)
        self.mlp = xavier_linear(3 * width, config.mlp_width)
        self.output = xavier_linear(config.mlp_width, 1)

    def forward(self, inputs: Inputs) -> Tensor:
        (query_rows, response_rows), objects = self.encode(inputs)
        packing, tables = inputs.texts[1].packing, inputs.tables
        assert tables is not None
        queries, real_queries = inputs.texts[0].packing.pad(query_rows)  # [pairs, words, width]
        responses, real = packing.pad(response_rows)
        from_query = _attend(self.query_attention(queries, responses).mT, queries, real_queries)

        objects = objects.index_select(0, tables.clamp(min=0).flatten()).unflatten(0, tables.shape)
        by_question = responses.view(len(tables), -1, responses.shape[2])
        from_objects = _attend(self.object_attention(by_question, objects), objects, tables >= 0)

        attended = from_objects.view(*real.shape, -1), from_query
        words = [response_rows, *map(packing.unpad, attended)]
        reasoned = self.reasoner([Columns(part) for part in words], packing)
        joined = torch.cat([packing.pad(reasoned)[0], responses, from_query], 2)
        pooled = joined.masked_fill(~real[..., None], -math.inf).max(1).values
        return self.output(self.dropout(self.mlp(self.dropout(pooled)).relu())).squeeze(1)


def _attend(logits: Tensor, values: Tensor, real: Tensor) -> Tensor:
    return logits.masked_fill(~real[:, None], -math.inf).softmax(2) @ values
