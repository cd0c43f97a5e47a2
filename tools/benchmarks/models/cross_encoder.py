"""`Ranker.rank_many` against `sentence-transformers`' CrossEncoder, both from text to scores.

They share MiniLM's sizes, the weights and the rows. The peer reads a pair of texts, so each round's
dialog is joined into one question, and in `joint` both then compute the same scores.
"""

import importlib.util
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.processors import BertProcessing

from benchmarks.checks import require_scores
from benchmarks.commands.prediction import flat_rows, in_order
from benchmarks.harness import Bench
from benchmarks.models.text import transformers_bert
from benchmarks.report import Row
from benchmarks.sizes import describe, text_model
from vlfast.console import say_once
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.visdial import Ranker
from vlfast.visdial.settings import InputSettings

ROUNDS = {"tiny": 3, "small": 10, "full": 100}
PEER_BATCH = {"cpu": 32, "cuda": 512}  # pairs
LONGEST = 512  # tokens, so that neither side cuts a dialog


def run(bench: Bench, name: str) -> Iterator[Row]:
    if not importlib.util.find_spec("sentence_transformers"):
        say_once(f"Skipping {name}: its peer is in the extra `peers`.")
        return
    saved = load_checkpoint(bench.generated.world.checkpoint(text_model(bench.size, "minilm")))
    rows = [
        {
            "question": " ".join([row["caption"], *map(" ".join, row["history"]), row["question"]]),
            "options": row["options"],
        }
        for row in flat_rows(bench, ROUNDS[bench.size.name])
    ]
    pairs = [(row["question"], option) for row in rows for option in row["options"]]
    peer = _cross_encoder(saved, bench.scratch / name, bench.device)

    def theirs(count: int = len(rows)) -> torch.Tensor:
        chosen, batch = pairs[: count * bench.size.options], PEER_BATCH[bench.device.type]
        scores = peer.predict(chosen, batch_size=batch, show_progress_bar=False)
        return torch.from_numpy(scores).view(count, -1)

    rankers = {}
    for mode in "joint", "shared":
        inputs = InputSettings(mode, history_rounds=0, max_length=LONGEST, context_length=LONGEST)
        rankers[mode] = Ranker(replace(saved, inputs=asdict(inputs)), bench.device, bench.dtype)
    exact = theirs(2)
    peer.to(bench.dtype)
    rounded = None if bench.dtype == torch.float32 else theirs(2)
    require_scores(in_order(rows[:2], rankers["joint"].rank_many(rows[:2])), exact, rounded)

    works = {mode: lambda one=one: deque(one.rank_many(rows), 0) for mode, one in rankers.items()}
    seconds = bench.race({**works, "peer": theirs})
    for mode in rankers:
        yield Row(
            name if mode == "joint" else f"{name}_shared",
            bench.device.type,
            "rounds/s",
            len(rows) / seconds[mode],
            "sentence-transformers CrossEncoder",
            len(rows) / seconds["peer"],
            sizes=describe(saved.config) | {"rounds": len(rows), "options": bench.size.options},
        )


def _cross_encoder(saved: Checkpoint, folder: Path, device: torch.device) -> Any:
    """Its one logit is z0 - z1."""
    from sentence_transformers import CrossEncoder

    model = saved.scoring_model()
    bert = transformers_bert(model)
    bert.config.num_labels = 1
    classifier = transformers.BertForSequenceClassification(bert.config)
    classifier.bert.load_state_dict(bert.state_dict())
    head = model.match_head.state_dict()
    classifier.classifier.load_state_dict({name: z[:1] - z[1:] for name, z in head.items()})
    classifier.save_pretrained(folder)

    saved.tokenizer.save(folder)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, model_input_names=inputs)
    specials = ("[SEP]", saved.tokenizer.sep), ("[CLS]", saved.tokenizer.cls)
    tokenizer.backend_tokenizer.post_processor = BertProcessing(*specials)
    tokenizer.save_pretrained(folder)
    return CrossEncoder(
        str(folder), device=str(device), max_length=LONGEST, activation_fn=torch.nn.Identity()
    )
