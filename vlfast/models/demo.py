"""The tiny encoder that demos start from, and the words and objects that it knows.

An image holds an animal and a vehicle. The demos of all stages use these, so that they chain.
"""

import base64
from pathlib import Path

import numpy as np
import torch

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model

KINDS = {
    "animal": ["dog", "cat", "horse", "bird", "cow"],
    "vehicle": ["car", "bus", "boat", "train", "bike"],
}
OBJECTS = [name for names in KINDS.values() for name in names]
ENDINGS = ["maybe", "surely", "yes", "indeed", "perhaps", "clearly", "likely", "ok", "then", "too"]
OPTIONS = [f"{name} {ending}" for name in OBJECTS for ending in ENDINGS]
CAPTION = "photo"
QUESTIONS = ["pick something", "what kind"]
FEATURE_SOURCE = "demo"

WIDTH = 64
DEVIATION = 0.1  # about 1 / sqrt(WIDTH); BERT's 0.02 starts so narrow a model too slowly


def demo_tokenizer() -> Tokenizer:
    words = " ".join([CAPTION, *QUESTIONS, *OPTIONS, *KINDS]).split()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(words)]
    return Tokenizer.from_vocabulary({word: i for i, word in enumerate(vocabulary)}, "demo")


def write_untrained(folder: Path, seed: int) -> Path:
    """Returns the checkpoint that it writes inside `folder`."""
    tokenizer = demo_tokenizer()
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
    return write_random(folder, config, tokenizer, seed, DEVIATION)


def write_random(
    folder: Path, config: EncoderConfig, tokenizer: Tokenizer, seed: int, deviation: float
) -> Path:
    """Returns the checkpoint of random weights that it writes inside `folder`."""
    torch.manual_seed(seed)
    model = Model(config)
    model.load({}, deviation)
    source = FEATURE_SOURCE if config.two_stream else None
    checkpoint = Checkpoint("demo", config, {}, lambda: tokenizer, feature_source=source)
    checkpoint.save(model.state_dict(), folder / "untrained")
    return folder / "untrained"


def feature_line(image_id: int, objects: list[int], rng: np.random.Generator) -> str:
    """The TSV line of an image that holds these of OBJECTS."""
    classes = np.eye(len(OBJECTS))[rng.permutation(objects)]
    corners = rng.uniform(0, 50, (len(objects), 2))
    arrays = np.hstack([corners, corners + 50]), rng.normal(8 * classes, 0.2), classes
    encoded = (base64.b64encode(array.astype("<f4").tobytes()).decode() for array in arrays)
    return "\t".join([str(image_id), "100", "100", str(len(objects)), *encoded]) + "\n"
