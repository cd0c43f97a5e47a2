"""The model written out for one sequence at a time, with explicit masks, as an oracle."""

import torch
from torch.nn import functional


def attend(queries, keys, heads, visible=None):
    """`queries` and `keys` are merged projections."""
    q, k, v = (
        part.unflatten(1, (heads, -1)).transpose(0, 1)
        for part in (queries.chunk(3, 1)[0], *keys.chunk(3, 1)[1:])
    )
    logits = q @ k.mT / q.shape[-1] ** 0.5
    if visible is not None:
        logits = logits.masked_fill(~visible[: len(queries), : len(keys)], -torch.inf)
    return (logits.softmax(-1) @ v).transpose(0, 1).flatten(1)


def finish(block, attended, rows):
    rows = block.attended.norm(rows + block.attended.linear(attended))
    return block.contract.norm(rows + block.contract.linear(functional.gelu(block.expand(rows))))


def logits(model, context, segments, option, features, boxes, shared, option_layers=None):
    config, encoder = model.config, model.encoder
    tokens = torch.tensor(context + option)
    in_context = torch.arange(len(tokens)) < (len(context) if shared else len(tokens))
    visible = in_context[None] | ~in_context[:, None]
    tables = encoder.text_embedding
    text = tables.words[tokens] + tables.positions[: len(tokens)]
    text = tables.norm(text + tables.segments[torch.tensor(segments + [1] * len(option))])

    def run(layers, rows, mask=None):
        for layer in layers:
            if option_layers and layer is encoder.text_layers[option_layers]:
                rows = torch.cat([rows[: len(context)], rows[len(context) :].mean(0, True)])
            merged = layer.qkv(rows)
            rows = finish(layer, attend(merged, merged, layer.heads, mask), rows)
        return rows

    read = -1 if shared else 0
    if not config.two_stream:
        text = run(encoder.text_layers, text, visible)
        return model.match_head(model.text_pooler(text[read]).tanh())

    embed = encoder.region_embedding
    vision = embed.norm(embed.features(features.to(text.dtype)) + embed.boxes(boxes.to(text.dtype)))
    t = v = 0
    for link, t_stop, v_stop in zip(
        encoder.connections, config.t_biattention_id, config.v_biattention_id, strict=True
    ):
        text = run(encoder.text_layers[t:t_stop], text, visible)
        vision = run(encoder.vision_layers[v:v_stop], vision)
        t, v = t_stop, v_stop
        of_text, of_vision = link.text.qkv(text), link.vision.qkv(vision)
        text = finish(link.text, attend(of_text, of_vision, link.heads), text)
        vision = finish(
            link.vision, attend(of_vision, of_text, link.heads, in_context[None]), vision
        )
    text = model.text_pooler(run(encoder.text_layers[t:], text, visible)[read])
    vision = model.vision_pooler(run(encoder.vision_layers[v:], vision)[0])
    if config.fusion_method == "scale":
        return model.match_head(text.tanh() * (1 + vision))
    text, vision = text.relu(), vision.relu()
    return model.match_head(text * vision if config.fusion_method == "mul" else text + vision)
