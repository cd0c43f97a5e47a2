"""Language-only scoring, against `transformers` BERT padded to each round's longest sequence."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from transformers import BertConfig, BertModel

from benchmarks.checks import require_scores
from benchmarks.harness import Bench
from benchmarks.models.flops import forward_flops
from benchmarks.models.padding import pad
from benchmarks.models.scoring import scorer, whole
from benchmarks.report import Row
from benchmarks.sizes import describe
from vlfast.arrays import Indices
from vlfast.engine.loader import to_device
from vlfast.models.encoder import SEGMENTS
from vlfast.models.losses import ranking_score
from vlfast.models.model import Model
from vlfast.models.released import EXTENSION, released_keys
from vlfast.visdial.rounds import RoundReader


def run(bench: Bench, name: str) -> Iterator[Row]:
    size, world = bench.size, bench.world
    config, shared = replace(size.published, two_stream=False), name == "text_shared"
    reader = world.reader(config, shared)
    items = world.rounds(size.rounds[name])
    checked = world.rounds(10)[: min(size.checked_rounds, len(items))]

    model = world.model(config).to(bench.device)
    bert = transformers_bert(model)
    reference = bert_scorer(bert, model, reader, checked)
    exact = reference()
    bert.to(bench.dtype)
    ours = scorer(bench, model.compute_in(bench.dtype), reader)
    require_scores(ours(checked), exact, None if bench.dtype == torch.float32 else reference())

    peer = bert_scorer(bert, model, world.reader(config, shared=False), items)
    seconds = bench.race({"ours": lambda: ours(items), "peer": peer})
    flops = forward_flops(model.config, whole(reader, items).chunks[0].inputs)
    yield Row(
        name,
        bench.device.type,
        "rounds/s",
        len(items) / seconds["ours"],
        "transformers BertModel",
        len(items) / seconds["peer"],
        useful_tflops=flops / seconds["ours"] / 1e12,
        sizes=describe(config) | {"rounds": len(items), "options": reader.options},
        note="The peer is timed in joint mode, and checked under the shared mask."
        if shared
        else "",
    )


def transformers_bert(model: Model) -> Any:
    """A BertModel that holds the model's own tensors."""
    sizes = {
        name: value for name, value in asdict(model.config).items() if name in vars(BertConfig())
    }
    with torch.device("meta"):
        bert = BertModel(BertConfig(**sizes, type_vocab_size=SEGMENTS, attn_implementation="sdpa"))
    state: dict[str, Tensor] = {}
    for name, weight in model.state_dict().items():
        keys = [key for key in released_keys(name, two_stream=False) if key != EXTENSION]
        if keys[0].startswith("bert."):
            keys = [key.removeprefix("bert.") for key in keys]
            state.update(zip(keys, weight.chunk(len(keys)), strict=True))
    bert.load_state_dict(state, assign=True)
    for name, buffer in list(bert.embeddings.named_buffers()):  # which are no part of the state
        steps = torch.arange(buffer.shape[1], device=model.device)[None]
        setattr(bert.embeddings, name, steps * (name == "position_ids"))
    return bert.eval()


def bert_scorer(
    bert: Any, model: Model, reader: RoundReader, items: Indices
) -> Callable[[], Tensor]:
    rounds = [whole(reader, items[i : i + 1]) for i in range(len(items))]
    batches = to_device([(pad(one.chunks[0].inputs), one.slots) for one in rounds], model.device)

    @torch.no_grad()
    def score() -> Tensor:
        scores = []
        for batch, slots in batches:
            rows = bert(
                input_ids=batch.tokens,
                token_type_ids=batch.segments,
                position_ids=batch.positions,
                attention_mask=batch.keys.mask() if reader.inputs.shared else batch.keys.common,
            ).last_hidden_state
            pooled = bert.pooler(rows.flatten(0, 1)[batch.pooled, None])
            scores.append(ranking_score(model.match_head(pooled.float()))[slots])
        return torch.cat(scores)

    return score
