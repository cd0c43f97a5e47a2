"""Useful arithmetic: products of weights with the rows that an output depends on.

Padding, filler, recomputation and attention's own products are not counted.
"""

from vlfast.models.config import EncoderConfig
from vlfast.models.inputs import Inputs, Layout


def forward_flops(config: EncoderConfig, inputs: Inputs) -> int:
    """`inputs` must have no filler. Training takes three times as many."""
    text, regions = inputs.text.layout, inputs.regions
    width, inner = config.hidden_size, config.intermediate_size
    products = _stream(text, config.num_hidden_layers, width, inner)
    products += len(text.masked) * width * (width + config.vocab_size)
    if regions:
        vision, v_width, v_inner = regions.layout, config.v_hidden_size, config.v_intermediate_size
        products += len(regions.features) * config.v_feature_size * v_width
        products += _stream(vision, config.v_num_hidden_layers, v_width, v_inner)
        products += len(vision.masked) * v_width * (v_width + config.v_target_size)
        rows, both = vision.plan.query_rows, config.bi_hidden_size
        products += len(config.t_biattention_id) * (
            _block(text.plan.query_rows, regions.to_text.key_rows, width, both, inner)
            + _block(rows, rows, v_width, both, v_inner)
        )
    return 2 * products


def _stream(layout: Layout, layers: int, width: int, inner: int) -> int:
    rows = layout.plan.query_rows
    last = _block(len(layout.kept), rows, width, width, inner)
    return (layers - 1) * _block(rows, rows, width, width, inner) + last


def _block(queries: int, keys: int, width: int, attention_width: int, inner: int) -> int:
    return 2 * width * ((queries + keys) * attention_width + queries * inner)
