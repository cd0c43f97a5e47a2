"""The peer of scoring and training: the same model in tuned stock PyTorch, on padded batches.

It reads a `Model`'s parameters and calls none of its ops. Weights are cast to the rows' precision
where they are used, as under autocast, but the rows stay in that precision between blocks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.padding import Padded
from vlfast.models.model import Model, Outputs

NAME = "tuned stock PyTorch"
NOTE = "vlfast reads shards and builds batches as it goes; the peer's are ready on the device."


def linear(layer: Any, rows: Tensor) -> Tensor:
    return functional.linear(rows, layer.weight.to(rows.dtype), layer.bias.to(rows.dtype))


def norm(layer: Any, rows: Tensor) -> Tensor:
    out = functional.layer_norm(
        rows.float(), layer.weight.shape, layer.weight, layer.bias, layer.eps
    )
    return out.to(rows.dtype)


def project(block: Any, rows: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Q, K and V as [sequences, heads, length, head width]."""
    return linear(block.qkv, rows).unflatten(2, (3, heads, -1)).transpose(1, 3).unbind(2)


def finish(block: Any, attended: Tensor, rows: Tensor, dropout: float) -> Tensor:
    def output(layer: Any, x: Tensor, residual: Tensor) -> Tensor:
        return norm(layer.norm, residual + functional.dropout(linear(layer.linear, x), dropout))

    rows = output(block.attended, attended.transpose(1, 2).flatten(2), rows)
    return output(block.contract, functional.gelu(linear(block.expand, rows)), rows)


def self_layer(layer: Any, rows: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    query, key, value = project(layer, rows, layer.heads)
    attended = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    return finish(layer, attended, rows, dropout)


def connection(
    layer: Any, text: Tensor, vision: Tensor, visible: Tensor, mask: Tensor | None, dropout: float
) -> tuple[Tensor, Tensor]:
    """`visible` [sequences, n] marks the text that regions see, all within its first n rows."""
    text_query, text_key, text_value = project(layer.text, text, layer.heads)
    query, key, value = project(layer.vision, vision, layer.heads)
    count = visible.shape[1]
    for_text = functional.scaled_dot_product_attention(text_query, key, value, mask, dropout)
    for_vision = functional.scaled_dot_product_attention(
        query, text_key[:, :, :count], text_value[:, :, :count], visible[:, None, None], dropout
    )
    return (
        finish(layer.text, for_text, text, dropout),
        finish(layer.vision, for_vision, vision, dropout),
    )


class Stock(nn.Module):
    def __init__(
        self, model: Model, dtype: torch.dtype, wrap: Callable[[Any], Any] = lambda block: block
    ) -> None:
        """`wrap` compiles the blocks."""
        super().__init__()
        self.model, self.dtype = model, dtype
        self._self_layer, self._connection = wrap(self_layer), wrap(connection)

    def forward(self, batch: Padded) -> Outputs:
        model, regions = self.model, batch.regions
        dropout = model.dropout if model.training else 0.0
        text, vision = self._encode(batch, dropout)
        rows = text.flatten(0, 1)

        word_logits = region_logits = None
        if len(batch.masked):
            hidden = _transform(model.word_head.transform, rows.index_select(0, batch.masked))
            words = model.encoder.text_embedding.words.to(self.dtype)
            word_logits = functional.linear(hidden, words) + model.word_head.bias
        pooled = linear(model.text_pooler, rows.index_select(0, batch.pooled).float())
        if vision is None or regions is None:
            return Outputs(linear(model.match_head, pooled.tanh()), word_logits, None)

        if len(regions.masked):
            chosen = vision.flatten(0, 1).index_select(0, regions.masked)
            hidden = _transform(model.region_head.transform, chosen)
            region_logits = linear(model.region_head.decoder, hidden).float()
        images = linear(model.vision_pooler, vision[:, 0].float()).relu()
        pooled = pooled.relu() * images.index_select(0, batch.pooled // text.shape[1])
        pooled = functional.dropout(pooled, dropout)
        answers = model.answer_head(pooled, dropout) if model.config.answers else None  # stock ops
        return Outputs(linear(model.match_head, pooled), word_logits, region_logits, answers)

    def _encode(self, batch: Padded, dropout: float) -> tuple[Tensor, Tensor | None]:
        encoder, config, regions = self.model.encoder, self.model.config, batch.regions

        def run(layers: nn.Module, first: int, end: int | None, rows: Tensor, mask: Any) -> Tensor:
            for layer in list(layers.children())[first:end]:
                rows = self._self_layer(layer, rows, mask, dropout)
            return rows

        tables = encoder.text_embedding
        text = (
            functional.embedding(batch.tokens, tables.words)
            + functional.embedding(batch.positions, tables.positions)
            + functional.embedding(batch.segments, tables.segments)
        )
        text = functional.dropout(norm(tables.norm, text).to(self.dtype), dropout)
        text_mask = batch.keys.mask()
        if regions is None:
            return run(encoder.text_layers, 0, None, text, text_mask), None

        embedding = encoder.region_embedding
        vision = linear(embedding.features, regions.features.to(self.dtype))
        vision = norm(embedding.norm, vision + linear(embedding.boxes, regions.boxes))
        vision = functional.embedding(regions.sources, vision.to(self.dtype))
        vision, vision_mask = functional.dropout(vision, dropout), regions.keys.mask()
        text_done = vision_done = 0
        for layer, text_end, vision_end in zip(
            encoder.connections, config.t_biattention_id, config.v_biattention_id, strict=True
        ):
            text = run(encoder.text_layers, text_done, text_end, text, text_mask)
            vision = run(encoder.vision_layers, vision_done, vision_end, vision, vision_mask)
            text, vision = self._connection(
                layer, text, vision, batch.keys.common, vision_mask, dropout
            )
            text_done, vision_done = text_end, vision_end
        return (
            run(encoder.text_layers, text_done, None, text, text_mask),
            run(encoder.vision_layers, vision_done, None, vision, vision_mask),
        )


def _transform(layer: Any, rows: Tensor) -> Tensor:
    return norm(layer.norm, functional.gelu(linear(layer.linear, rows)))
