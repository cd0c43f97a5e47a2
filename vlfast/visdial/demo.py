"""The demo's world: questions that take the regions and the history together to answer.

An image holds an animal and a vehicle. Round 1 picks one of the two, and round 2 asks what kind
it is. Guessing gives an NDCG of 0.1, the history alone 0.2, and the regions alone 0.5. For
the inconsistency loss, a long dialog repeats the two rounds, so that its answers must agree.
"""

import base64
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from vlfast.data.reader import Split
from vlfast.data.tokenizer import Tokenizer
from vlfast.models.checkpoint import Checkpoint, save_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.visdial.sharding import shard_visdial

KINDS = {
    "animal": ["dog", "cat", "horse", "bird", "cow"],
    "vehicle": ["car", "bus", "boat", "train", "bike"],
}
OBJECTS = [name for names in KINDS.values() for name in names]
ENDINGS = ["maybe", "surely", "yes", "indeed", "perhaps", "clearly", "likely", "ok", "then", "too"]
OPTIONS = [f"{name} {ending}" for name in OBJECTS for ending in ENDINGS]
CAPTION = "photo"
QUESTIONS = ["pick something", "what kind"]
DIALOGS = {"train": 1000, "val": 100}
FEATURE_SOURCE = "demo"
REPEATS = 4  # of the two rounds, in a long dialog

WIDTH = 64
DEVIATION = 0.1  # about 1 / sqrt(WIDTH); BERT's 0.02 starts so narrow a model too slowly


def write_demo(folder: Path, seed: int, long: bool = False) -> tuple[Path, Path]:
    """Returns the folder of the world's shards, and a tiny checkpoint of random weights."""
    data, tokenizer = folder / "data", demo_tokenizer()
    for split in DIALOGS:
        if not Split.exists(data, split):
            with TemporaryDirectory() as scratch:
                dialogs, dense, features = write_world(Path(scratch), split, long)
                shard_visdial(dialogs, data, split, tokenizer, dense, [features], FEATURE_SOURCE)
    return data, write_untrained(folder, seed)


def demo_tokenizer() -> Tokenizer:
    words = " ".join([CAPTION, *QUESTIONS, *OPTIONS, *KINDS]).split()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(words)]
    return Tokenizer.from_vocabulary({word: i for i, word in enumerate(vocabulary)}, "demo")


def write_untrained(folder: Path, seed: int) -> Path:
    """Returns the checkpoint that it writes inside `folder`."""
    untrained, tokenizer = folder / "untrained", demo_tokenizer()
    config = EncoderConfig(
        vocab_size=tokenizer.size,
        max_position_embeddings=64,
        hidden_size=WIDTH,
        num_attention_heads=2,
        num_hidden_layers=2,
        intermediate_size=WIDTH,
        v_feature_size=len(OBJECTS),
        v_target_size=len(OBJECTS),
        v_hidden_size=WIDTH,
        v_num_attention_heads=2,
        v_num_hidden_layers=1,
        v_intermediate_size=WIDTH,
        bi_hidden_size=WIDTH,
        bi_num_attention_heads=2,
        t_biattention_id=(1,),
        v_biattention_id=(0,),
    )
    torch.manual_seed(seed)
    model = Model(config)
    model.load({}, DEVIATION)
    checkpoint = Checkpoint("demo", config, model.state_dict(), lambda: tokenizer, FEATURE_SOURCE)
    save_checkpoint(checkpoint, checkpoint.weights, untrained)
    return untrained


def write_world(folder: Path, split: str, long: bool = False) -> tuple[Path, Path, Path]:
    """Writes a split as users have theirs: dialogs, dense relevance and a feature TSV."""
    place = list(DIALOGS).index(split)
    rng = np.random.default_rng(place)
    dialogs, dense, lines = [], [], []
    for image_id in range(place * 10**6, place * 10**6 + DIALOGS[split]):
        objects = [OBJECTS.index(rng.choice(names)) for names in KINDS.values()]
        picked, rounds = int(rng.integers(len(KINDS))), []
        for _ in range(REPEATS if long else 1):
            options = rng.permutation(len(OPTIONS))
            right = options // len(ENDINGS) == objects[picked]
            true = int(rng.choice(options[right]))
            rounds += [
                {"question": 0, "answer": len(OPTIONS) + picked},
                {"question": 1, "answer": true, "answer_options": options.tolist()},
            ]
        dialogs.append({"image_id": image_id, "caption": CAPTION, "dialog": rounds})
        relevance = (1.0 * right).tolist()
        dense.append({"image_id": image_id, "round_id": len(rounds), "relevance": relevance})
        lines.append(feature_line(image_id, objects, rng))

    content = {"data": {"questions": QUESTIONS, "answers": [*OPTIONS, *KINDS], "dialogs": dialogs}}
    paths = folder / "dialogs.json", folder / "dense.json", folder / "features.tsv"
    texts = json.dumps(content), json.dumps(dense), "".join(lines)
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths


def feature_line(image_id: int, objects: list[int], rng: np.random.Generator) -> str:
    """The TSV line of an image that holds these of OBJECTS."""
    classes = np.eye(len(OBJECTS))[rng.permutation(objects)]
    corners = rng.uniform(0, 50, (len(objects), 2))
    arrays = np.hstack([corners, corners + 50]), rng.normal(8 * classes, 0.2), classes
    encoded = (base64.b64encode(array.astype("<f4").tobytes()).decode() for array in arrays)
    return "\t".join([str(image_id), "100", "100", str(len(objects)), *encoded]) + "\n"
