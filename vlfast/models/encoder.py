"""The encoder: BERT's text stream and, optionally, ViLBERT's second stream beside it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from vlfast.models.config import EncoderConfig
from vlfast.models.inputs import Inputs, Layout, Narrowing, RegionInputs, TextInputs
from vlfast.models.layers import Connection, Linear, Norm, SelfLayer
from vlfast.ops import streams
from vlfast.ops.average import average
from vlfast.ops.dropout import drop
from vlfast.ops.embed import embed

SEGMENTS = 12  # BERT's two, then the ten that released checkpoints add


class TextEmbedding(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.words = nn.Parameter(torch.empty(config.vocab_size, width))
        self.positions = nn.Parameter(torch.empty(config.max_position_embeddings, width))
        self.segments = nn.Parameter(torch.empty(SEGMENTS, width))
        self.norm = Norm(width, config.layer_norm_eps)

    def forward(self, text: TextInputs, dtype: torch.dtype) -> Tensor:
        tables, norm = (self.words, self.positions, self.segments), self.norm
        indices = text.tokens, text.positions, text.segments
        return embed(tables, indices, norm.weight, norm.bias, norm.eps, dtype)


class RegionEmbedding(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.features = Linear(config.v_feature_size, config.v_hidden_size)
        self.boxes = Linear(5, config.v_hidden_size)
        self.norm = Norm(config.v_hidden_size, config.layer_norm_eps)

    def forward(self, regions: RegionInputs) -> Tensor:
        features = self.features(regions.features.to(self.features.weight.dtype))
        boxes = self.boxes(regions.boxes.to(self.boxes.weight.dtype))
        return self.norm(features + boxes).index_select(0, regions.sources)


class Stream:
    """One stream's rows on their way through its layers."""

    def __init__(self, rows: Tensor, layers: nn.ModuleList, layout: Layout, dropout: float) -> None:
        self.rows = drop(rows, dropout)
        self.layers, self.layout, self.dropout = layers, layout, dropout
        self.done = 0

    def run_below(self, stop: int) -> Tensor:
        while self.done < stop:
            self.rows = self.layers[self.done](self.rows, self.layout, self.dropout)
            self.done += 1
        return self.rows

    def narrow(self, narrowing: Narrowing) -> None:
        self.rows = average(self.run_below(narrowing.layer), narrowing.runs)
        self.layout = narrowing.layout

    def finish(self) -> Tensor:
        if self.done == len(self.layers):
            return self.rows.index_select(0, self.layout.kept)
        rows = self.run_below(len(self.layers) - 1)
        return self.layers[-1](rows, self.layout, self.dropout, last=True)


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config

        def layers(count: int, width: int, heads: int, inner: int) -> nn.ModuleList:
            eps = config.layer_norm_eps
            return nn.ModuleList(SelfLayer(width, heads, inner, eps) for _ in range(count))

        self.text_embedding = TextEmbedding(config)
        self.text_layers = layers(
            config.num_hidden_layers,
            config.hidden_size,
            config.num_attention_heads,
            config.intermediate_size,
        )
        if config.two_stream:
            self.region_embedding = RegionEmbedding(config)
            self.vision_layers = layers(
                config.v_num_hidden_layers,
                config.v_hidden_size,
                config.v_num_attention_heads,
                config.v_intermediate_size,
            )
            self.connections = nn.ModuleList(Connection(config) for _ in config.t_biattention_id)

    @property
    def dtype(self) -> torch.dtype:
        """Of the rows between layers."""
        return next(self.text_layers.parameters()).dtype

    def text_stream(self, text: TextInputs, dropout: float) -> Stream:
        """The embedded text, before any layer."""
        rows = self.text_embedding(text, self.dtype)
        return Stream(rows, self.text_layers, text.layout, dropout)

    def forward(self, inputs: Inputs, dropout: float) -> tuple[Tensor, Tensor | None]:
        """The kept rows of the text stream, and those of the vision stream if there is one."""
        config, regions, narrowing = self.config, inputs.regions, inputs.narrowing
        if not config.two_stream:
            return _finish(self.text_stream(inputs.text, dropout), narrowing), None

        assert regions is not None
        with streams.aside():
            rows = self.region_embedding(regions).to(self.dtype)
            vision = Stream(rows, self.vision_layers, regions.layout, dropout)
        text = self.text_stream(inputs.text, dropout)
        for connection, text_stop, vision_stop in zip(
            self.connections, config.t_biattention_id, config.v_biattention_id, strict=True
        ):
            with streams.aside():
                vision.run_below(vision_stop)
            if narrowing and narrowing.layer < text_stop:
                assert narrowing.from_text is not None
                text.narrow(narrowing)
                visible, from_text = narrowing.visible_text, narrowing.from_text
                regions = replace(regions, visible_text=visible, from_text=from_text)
                narrowing = None
            text.rows, vision.rows = connection(
                text.run_below(text_stop), vision.rows, regions, dropout
            )
        with streams.aside():
            kept_regions = vision.finish()
        kept_text = _finish(text, narrowing)
        streams.bring_back(kept_regions)
        return kept_text, kept_regions

    @torch.no_grad()
    def close_connections(self) -> None:
        """Makes each connection pass the text on unchanged, until training opens it.

        With its two output matrices at zero it only normalises, which leaves normalised rows as
        they are. So the gain and shift of the norm before it move to its own last norm.
        """
        layers = cast(Iterable[SelfLayer], self.text_layers)
        connections = cast(Iterable[Connection], self.connections)
        norms = [self.text_embedding.norm, *(layer.contract.norm for layer in layers)]
        for connection, stop in zip(connections, self.config.t_biattention_id, strict=True):
            block, before = connection.text, norms[stop]
            block.attended.linear.weight.zero_()
            block.contract.linear.weight.zero_()
            block.contract.norm.load_state_dict(before.state_dict())
            before.reset_parameters()
            norms[stop] = block.contract.norm


def _finish(text: Stream, narrowing: Narrowing | None) -> Tensor:
    if narrowing:
        text.narrow(narrowing)
    return text.finish()
