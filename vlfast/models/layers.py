"""BERT's layer and ViLBERT's connection layer, on packed rows [rows, width]."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlfast.models.config import EncoderConfig
from vlfast.models.inputs import Layout, RegionInputs
from vlfast.ops.add_norm import add_norm
from vlfast.ops.attention import Projection, attention, co_attention
from vlfast.ops.linear_gelu import linear_gelu


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Left empty: nearly every weight is loaded, and `Model.load` draws the rest."""


class Norm(nn.LayerNorm):
    """LayerNorm in the precision of its own parameters, whatever that of its input."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))


class QKV(Linear):
    """The query, key and value projections as one matrix."""

    def __init__(self, width: int, attention_width: int) -> None:
        super().__init__(width, 3 * attention_width)

    def apart(self, queries: Tensor, keys: Tensor) -> Projection:
        sizes = [self.out_features // 3, 2 * self.out_features // 3]
        weights, biases = self.weight.split(sizes), self.bias.split(sizes)
        return (
            functional.linear(queries, weights[0], biases[0]),
            functional.linear(keys, weights[1], biases[1]),
        )


class Output(nn.Module):
    """LayerNorm(residual + dropout(linear(x)))."""

    def __init__(self, inner: int, width: int, eps: float) -> None:
        super().__init__()
        self.linear = Linear(inner, width)
        self.norm = Norm(width, eps)

    def forward(self, x: Tensor, residual: Tensor, dropout: float) -> Tensor:
        product, norm = torch.mm(x, self.linear.weight.T), self.norm
        return add_norm(
            product, self.linear.bias, residual, norm.weight, norm.bias, norm.eps, dropout
        )


class Block(nn.Module):
    """One stream's share of a layer: its projections, and all that follows attention."""

    def __init__(self, width: int, attention_width: int, inner: int, eps: float) -> None:
        super().__init__()
        self.qkv = QKV(width, attention_width)
        self.attended = Output(attention_width, width, eps)
        self.expand = Linear(width, inner)
        self.contract = Output(inner, width, eps)

    def finish(self, attended: Tensor, rows: Tensor, dropout: float) -> Tensor:
        rows = self.attended(attended, rows, dropout)
        return self.contract(linear_gelu(rows, self.expand.weight, self.expand.bias), rows, dropout)


class SelfLayer(Block):
    def __init__(self, width: int, heads: int, inner: int, eps: float) -> None:
        super().__init__(width, width, inner, eps)
        self.heads = heads

    def forward(self, rows: Tensor, layout: Layout, dropout: float, last: bool = False) -> Tensor:
        """The last layer of a stream returns the kept rows alone."""
        queries = rows.index_select(0, layout.kept) if last else rows
        projection = self.qkv.apart(queries, rows) if last else self.qkv(rows)
        plan = layout.kept_plan if last else layout.plan
        return self.finish(attention(projection, plan, self.heads, dropout), queries, dropout)


class Connection(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, eps = config.bi_hidden_size, config.layer_norm_eps
        self.heads = config.bi_num_attention_heads
        self.text = Block(config.hidden_size, width, config.intermediate_size, eps)
        self.vision = Block(config.v_hidden_size, width, config.v_intermediate_size, eps)

    def forward(
        self, text: Tensor, vision: Tensor, regions: RegionInputs, dropout: float
    ) -> tuple[Tensor, Tensor]:
        if regions.visible_text is None:
            projection = self.text.qkv(text)
        else:
            projection = self.text.qkv.apart(text, text.index_select(0, regions.visible_text))
        for_text, for_vision = co_attention(
            projection,
            self.vision.qkv(vision),
            regions.from_text,
            regions.to_text,
            self.heads,
            dropout,
        )
        return (
            self.text.finish(for_text, text, dropout),
            self.vision.finish(for_vision, vision, dropout),
        )
