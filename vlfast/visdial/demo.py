"""The demo's world: dialogs that can be answered only from the regions and the history together.

An image holds a few objects of different colours. Round 1 names one of them, and round 2 asks
"what color is it". The history alone gives no colour, and the regions alone do not say which.
"""

import base64
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from vlfast.data.reader import Split
from vlfast.data.tokenizer import Tokenizer
from vlfast.models.checkpoint import Checkpoint, save_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.visdial.sharding import shard_visdial

OBJECTS = ["dog", "cat", "car", "kite", "boat", "bus", "cup", "bird", "ball", "hat"]
COLOURS = ["red", "blue", "green", "black", "white", "brown", "pink", "grey", "gold", "yellow"]
WORDINGS = ["{}", "maybe {}", "surely {}", "just {}", "{} mostly"]
CAPTION = "a photo"
QUESTIONS = ["name something", "what color is it"]
ANSWERS = [wording.format(word) for word in OBJECTS + COLOURS for wording in WORDINGS]
DIALOGS = {"train": 2000, "val": 40}
REGIONS = 3
FEATURE_SOURCE = "demo"


def write_demo(folder: Path, seed: int) -> tuple[Path, Path]:
    """Returns the folder of the world's shards, and a tiny checkpoint of random weights."""
    words = " ".join([CAPTION, *QUESTIONS, *ANSWERS]).split()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(words)]
    tokenizer = Tokenizer.from_vocabulary({word: i for i, word in enumerate(vocabulary)}, "demo")
    data, untrained = folder / "data", folder / "untrained"
    for split in DIALOGS:
        if not Split.exists(data, split):
            with TemporaryDirectory() as scratch:
                dialogs, dense, features = write_world(Path(scratch), split)
                shard_visdial(dialogs, data, split, tokenizer, dense, [features], FEATURE_SOURCE)

    config = EncoderConfig(
        vocab_size=tokenizer.size,
        max_position_embeddings=64,
        hidden_size=64,
        num_attention_heads=2,
        num_hidden_layers=2,
        intermediate_size=64,
        v_feature_size=len(OBJECTS + COLOURS),
        v_target_size=len(OBJECTS),
        v_hidden_size=64,
        v_num_attention_heads=2,
        v_num_hidden_layers=1,
        v_intermediate_size=64,
        bi_hidden_size=64,
        bi_num_attention_heads=2,
        t_biattention_id=(1,),
        v_biattention_id=(0,),
    )
    torch.manual_seed(seed)
    model = Model(config)
    model.load({})
    checkpoint = Checkpoint("demo", config, model.state_dict(), lambda: tokenizer, FEATURE_SOURCE)
    save_checkpoint(checkpoint, checkpoint.weights, untrained)
    return data, untrained


def write_world(folder: Path, split: str) -> tuple[Path, Path, Path]:
    """Writes a split as users have theirs: dialogs, dense relevance and a feature TSV."""
    place = list(DIALOGS).index(split)
    rng = np.random.default_rng(place)
    dialogs, dense, lines = [], [], []
    for image_id in range(place * 10**6, place * 10**6 + DIALOGS[split]):
        objects = rng.permutation(len(OBJECTS))[:REGIONS]
        colours = rng.permutation(len(COLOURS))[:REGIONS] + len(OBJECTS)
        named = rng.integers(REGIONS)
        rounds = [_round(rng, 0, objects[named]), _round(rng, 1, colours[named])]
        relevance = np.array(rounds[1]["answer_options"]) // len(WORDINGS) == colours[named]
        dialogs.append({"image_id": image_id, "caption": CAPTION, "dialog": rounds})
        dense.append({"image_id": image_id, "round_id": 2, "relevance": (1.0 * relevance).tolist()})

        units = np.eye(len(OBJECTS + COLOURS))
        features = units[objects] + units[colours] + rng.normal(0, 0.05, (REGIONS, len(units)))
        corners = rng.uniform(0, 50, (REGIONS, 2))
        arrays = np.hstack([corners, corners + 50]), features, units[objects, : len(OBJECTS)]
        encoded = (base64.b64encode(array.astype("<f4").tobytes()).decode() for array in arrays)
        lines.append("\t".join([str(image_id), "100", "100", str(REGIONS), *encoded]) + "\n")

    paths = folder / "dialogs.json", folder / "dense.json", folder / "features.tsv"
    content = {"data": {"questions": QUESTIONS, "answers": ANSWERS, "dialogs": dialogs}}
    for path, text in zip(
        paths, (json.dumps(content), json.dumps(dense), "".join(lines)), strict=True
    ):
        path.write_text(text)
    return paths


def _round(rng: np.random.Generator, question: int, word: int) -> dict[str, Any]:
    answer = int(word * len(WORDINGS) + rng.integers(len(WORDINGS)))
    options = rng.permutation(len(ANSWERS)).tolist()
    return {
        "question": question,
        "answer": answer,
        "answer_options": options,
        "gt_index": options.index(answer),
    }
