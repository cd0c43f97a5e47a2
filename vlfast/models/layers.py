"""BERT's layer and ViLBERT's connection layer, on packed rows [rows, width]."""

import torch
from torch import Tensor, nn

from vlfast.models.config import EncoderConfig
from vlfast.models.inputs import Layout, RegionInputs
from vlfast.ops import fp8, frozen, streams
from vlfast.ops.add_norm import add_norm
from vlfast.ops.attention import Projection, attention, co_attention
from vlfast.ops.feed_forward import feed_forward
from vlfast.ops.linear import head_linear, linear, precise_linear


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Left empty: nearly every weight is loaded, and `Model.load` draws the rest."""

    def forward(self, input: Tensor) -> Tensor:
        return head_linear(input, self.weight, self.bias)


class Pooler(Linear):
    """Keeps its own precision, whatever that of its input: it is on the path to the score."""

    def forward(self, input: Tensor) -> Tensor:
        return precise_linear(input, self.weight, self.bias)


class Norm(nn.LayerNorm):
    """LayerNorm in the precision of its own parameters, whatever that of its input."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))


class QKV(Linear):
    """The query, key and value projections as one matrix."""

    def __init__(self, width: int, attention_width: int) -> None:
        super().__init__(width, 3 * attention_width)

    def together(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Like `apart`, it also returns the query rows, for use as the residual."""
        return linear(rows, self.weight, self.bias)

    def apart(self, queries: Tensor, keys: Tensor) -> tuple[Projection, Tensor]:
        width = self.out_features // 3
        query, queries = linear(queries, self.weight, self.bias, part=slice(width))
        attended, _ = linear(keys, self.weight, self.bias, part=slice(width, None))
        return (query, attended), queries


class Output(nn.Module):
    """LayerNorm(residual + dropout(linear(x))), given the product of x and the linear's weight."""

    def __init__(self, inner: int, width: int, eps: float) -> None:
        super().__init__()
        self.linear = Linear(inner, width)
        self.norm = Norm(width, eps)

    def forward(self, product: Tensor, residual: Tensor, dropout: float, for_fp8: bool) -> Tensor:
        bias, norm = self.linear.bias, self.norm
        return add_norm(product, bias, residual, norm.weight, norm.bias, norm.eps, dropout, for_fp8)


class Block(nn.Module):
    """One stream's share of a layer: its projections, and all that follows attention."""

    def __init__(self, width: int, attention_width: int, inner: int, eps: float) -> None:
        super().__init__()
        self.qkv = QKV(width, attention_width)
        self.attended = Output(attention_width, width, eps)
        self.expand = Linear(width, inner)
        self.contract = Output(inner, width, eps)

    def finish(self, attended: Tensor, rows: Tensor, dropout: float) -> Tensor:
        expand, contract = self.expand, self.contract.linear
        in_fp8 = frozen.format_of(expand.weight) == fp8.FORMAT
        rows = self.attended(
            linear(attended, self.attended.linear.weight)[0], rows, dropout, in_fp8
        )
        product, rows = feed_forward(rows, expand.weight, expand.bias, contract.weight)
        return self.contract(product, rows, dropout, in_fp8)

    def quantisable_weights(self, format: torch.dtype) -> list[Tensor]:
        """In FP8, rounding attention's result would cost more than its product then saves."""
        weights: list[Tensor] = [self.qkv.weight, self.expand.weight, self.contract.linear.weight]
        return weights if format == fp8.FORMAT else [*weights, self.attended.linear.weight]


class SelfLayer(Block):
    def __init__(self, width: int, heads: int, inner: int, eps: float) -> None:
        super().__init__(width, width, inner, eps)
        self.heads = heads

    def forward(self, rows: Tensor, layout: Layout, dropout: float, last: bool = False) -> Tensor:
        """The last layer of a stream returns the kept rows alone."""
        if last:
            projection, queries = self.qkv.apart(rows.index_select(0, layout.kept), rows)
        else:
            projection, queries = self.qkv.together(rows)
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
        """`vision` comes from the second CUDA stream, if there is one, and stays there."""
        with streams.aside():
            from_vision, vision = self.vision.qkv.together(vision)
        from_text: Projection
        if regions.visible_text is None:
            from_text, text = self.text.qkv.together(text)
        else:
            from_text, text = self.text.qkv.apart(text, text.index_select(0, regions.visible_text))
        streams.bring_back(from_vision)
        for_text, for_vision = co_attention(
            from_text, from_vision, regions.from_text, regions.to_text, self.heads, dropout
        )
        streams.send_aside(for_vision)
        with streams.aside():
            vision = self.vision.finish(for_vision, vision, dropout)
        return self.text.finish(for_text, text, dropout), vision
