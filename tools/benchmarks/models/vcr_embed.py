"""VCR's word embeddings, against `transformers` BERT padded to each batch's longest pair."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.checks import flat, require_close
from benchmarks.harness import Bench
from benchmarks.models.text import transformers_bert
from benchmarks.report import Row
from benchmarks.sizes import describe
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.loader import to_device
from vlfast.vcr.bert.embedding import Embedder
from vlfast.vcr.prepare.samples import Pair, Pieces

WORDS = {"question": 7, "answer": 8, "rationale": 17}  # VCR's means
SHAPE = 4  # of the gamma distribution of lengths
LONGEST = 36  # words, so that no pair is cut
SPLIT_SHARE = 0.08  # of words, which have two pieces
PEER_BATCH = {"cpu": 32, "cuda": 256}
CHECKED = 8


def run(bench: Bench, name: str) -> Iterator[Row]:
    world, config = bench.world, replace(bench.size.published, two_stream=False)
    pairs = _pairs(bench.size.vcr_pairs, world.tokenizer)
    with bench.capped(), redirect_stderr(io.StringIO()):  # the notice about stock models
        embedder = Embedder(str(world.checkpoint(config)), bench.device, bench.options.precision)
        if bench.on_gpu:  # the peak, before the peer adds to it
            embedder.embed(pairs)
        peak = bench.peak_gb()

    bert = transformers_bert(world.model(config).to(bench.device))
    del bert.encoder.layer[-1]
    reference = _peer(bert, world.tokenizer, pairs[:CHECKED], bench.device)
    exact = flat(reference())
    bert.to(bench.dtype)
    ours = flat(torch.from_numpy(side) for pair in embedder.embed(pairs[:CHECKED]) for side in pair)
    rounded = None if bench.dtype == torch.float32 else flat(reference())
    require_close("embeddings", ours, exact, rounded)

    peer = _peer(bert, world.tokenizer, pairs, bench.device)
    seconds = bench.race({"ours": lambda: embedder.embed(pairs), "peer": peer})
    pieces = sum(len(sentence[0]) for pair in pairs for sentence in pair)
    yield Row(
        name,
        bench.device.type,
        "pairs/s",
        len(pairs) / seconds["ours"],
        "transformers BertModel",
        len(pairs) / seconds["peer"],
        peak_memory_gb=peak,
        sizes=describe(config) | {"pairs": len(pairs), "pieces": pieces},
        note=f"The pairs are generated. The peer skips the last layer too, and its batches of "
        f"{PEER_BATCH[bench.device.type]}, in file order, are ready on the device.",
    )


def _pairs(count: int, tokenizer: Tokenizer) -> list[Pair]:
    """In a shard's order: a question with its four answers, then with its four rationales."""
    rng = np.random.default_rng(0)

    def sentence(kind: str) -> Pieces:
        words = min(1 + round(rng.gamma(SHAPE, (WORDS[kind] - 1) / SHAPE)), LONGEST)
        counts = 1 + (rng.random(words) < SPLIT_SHARE).astype(np.int32)
        return rng.integers(tokenizer.size, size=counts.sum(), dtype=np.int32), counts

    pairs: list[Pair] = []
    while len(pairs) < count:
        question, answers = sentence("question"), [sentence("answer") for _ in range(4)]
        pieces, counts = map(np.concatenate, zip(question, answers[0], strict=True))
        pairs += [(question, answer) for answer in answers]
        pairs += [((pieces, counts), sentence("rationale")) for _ in range(4)]
    return pairs[:count]


def _peer(
    bert: Any, tokenizer: Tokenizer, pairs: list[Pair], device: torch.device
) -> Callable[[], list[Tensor]]:
    size = PEER_BATCH[device.type]
    batches = [
        _padded(pairs[start : start + size], tokenizer) for start in range(0, len(pairs), size)
    ]
    batches = to_device(batches, device)

    @torch.no_grad()
    def embed() -> list[Tensor]:
        results = []
        for tokens, segments, mask, rows, owners, counts in batches:
            positions = torch.arange(tokens.shape[1], device=device)[None]
            hidden = bert(
                input_ids=tokens,
                token_type_ids=segments,
                position_ids=positions,
                attention_mask=mask,
            ).last_hidden_state
            pieces = hidden.flatten(0, 1)[rows].float()
            sums = pieces.new_zeros(len(counts), pieces.shape[1]).index_add_(0, owners, pieces)
            results.append((sums / counts[:, None]).half().cpu())
        return results

    return embed


def _padded(pairs: list[Pair], tokenizer: Tokenizer) -> tuple[Tensor, ...]:
    """BERT's three inputs, the places of the pieces, each one's word, and the pieces per word."""
    sequences = []
    for (query, _), (response, _) in pairs:
        tokens = [tokenizer.cls, *query.tolist(), tokenizer.sep, *response.tolist(), tokenizer.sep]
        segments = [0] * (len(query) + 2) + [1] * (len(response) + 1)
        is_piece = [0, *[1] * len(query), 0, *[1] * len(response), 0]
        sequences.append(torch.tensor([tokens, segments, [1] * len(tokens), is_piece]).T)
    *inputs, places = pad_sequence(sequences, batch_first=True).permute(2, 0, 1).contiguous()
    counts = torch.from_numpy(np.concatenate([one[1] for pair in pairs for one in pair])).long()
    return *inputs, places.flatten().nonzero()[:, 0], torch.repeat_interleave(counts), counts
