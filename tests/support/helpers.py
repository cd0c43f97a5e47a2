"""Small models, rounds and shards for tests."""

import json
from dataclasses import replace

import numpy as np
import torch
from benchmarks.fake_features import Detected, write_tsv

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.updates import Updates
from vlfast.methods import make_task
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.recipes import RECIPES
from vlfast.visdial.sharding import shard_visdial

WORDS = [f"w{number}" for number in range(40)]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TOKENIZER = Tokenizer.from_vocabulary({word: i for i, word in enumerate(SPECIALS + WORDS)})
OPTIONS = 12
# The ablations have tests of their own, on longer dialogs.
ABLATIONS = [f"visdial_text_{name}" for name in ("zero_shot", "heads", "nsp", "inconsistency")]
VISDIAL_RECIPES = [name for name in RECIPES if name.startswith("visdial") and name not in ABLATIONS]

TINY = EncoderConfig(
    vocab_size=TOKENIZER.size,
    max_position_embeddings=128,
    hidden_size=16,
    num_attention_heads=2,
    num_hidden_layers=2,
    intermediate_size=24,
    v_feature_size=8,
    v_target_size=5,
    v_hidden_size=24,
    v_num_attention_heads=3,
    v_num_hidden_layers=1,
    v_intermediate_size=16,
    bi_hidden_size=32,
    bi_num_attention_heads=2,
    t_biattention_id=(1,),
    v_biattention_id=(0,),
)


def random_model(config=TINY, seed=0, deviation=0.2):
    """Larger weights than a fresh model's, so that every path affects the scores."""
    torch.manual_seed(seed)
    model = Model(config)
    model.load(
        {
            name: deviation * torch.randn_like(parameter) + name.endswith("norm.weight")
            for name, parameter in model.named_parameters()
        }
    )
    return model.eval()


def write_checkpoint(folder, config=TINY, source="test", deviation=0.2, seed=0, **inputs):
    weights = random_model(config, seed, deviation).state_dict()
    source = source if config.two_stream else None
    checkpoint = Checkpoint(
        "test", config, weights, lambda: TOKENIZER, feature_source=source, inputs=inputs
    )
    checkpoint.save(weights, folder)
    return folder


def small_regions(rng, classes=True, least=1, most=6):
    """In the widths of the tiny model."""
    count = int(rng.integers(least, most + 1))
    boxes = np.sort(rng.uniform(0, 99, (count, 2, 2)), axis=1).reshape(count, 4)
    features = rng.normal(size=(count, 8))
    return Detected(
        features, boxes, 100, 100, rng.dirichlet(np.ones(5), count) if classes else None
    )


def write_split(
    data,
    split,
    count=6,
    seed=0,
    features=True,
    classes=True,
    source="test",
    tokenizer=TOKENIZER,
    turns=3,
):
    """Random ragged dialogs. Their source files go to `data / "files" / split`."""
    rng = np.random.default_rng(seed)

    def sentence(longest):
        return " ".join(rng.choice(WORDS, rng.integers(longest + 1)))

    answers = [sentence(5) for _ in range(40)]
    dialogs, dense, images = [], [], {}
    for image_id in range(100, 100 + count):
        rounds = []
        for _ in range(turns):
            options = rng.permutation(len(answers))[:OPTIONS].tolist()
            true = int(rng.integers(OPTIONS))
            turn = {"question": int(rng.integers(20)), "answer_options": options}
            rounds.append(turn | {"answer": options[true], "gt_index": true})
        if split == "test":
            del rounds[-1]["answer"], rounds[-1]["gt_index"]
        dialogs.append({"image_id": image_id, "caption": sentence(8), "dialog": rounds})
        relevance = rng.choice([0, 0, 0.4, 1], OPTIONS).tolist()
        dense.append({"image_id": image_id, "round_id": 1 + image_id % 3, "relevance": relevance})
        if image_id >= 108 and "gt_index" in (turn := rounds[image_id % 3]):
            relevance[turn["gt_index"]] = 1  # or a larger file would look shuffled
        images[image_id] = small_regions(rng, classes)

    files = data / "files" / split
    files.mkdir(parents=True)
    content = {
        "questions": [sentence(6) for _ in range(20)],
        "answers": answers,
        "dialogs": dialogs,
    }
    (files / "dialogs.json").write_text(json.dumps({"data": content}))
    (files / "dense.json").write_text(json.dumps(dense))
    write_tsv(files / "features.tsv", images.items())
    shard_visdial(
        files / "dialogs.json",
        data,
        split,
        tokenizer,
        None if split == "test" else files / "dense.json",
        [files / "features.tsv"] * features,
        source if features else None,
    )
    return data


def recipe(name, data, init, **changes):
    settings = {"batch_size": 4, "device": "cpu", "workers": 2} | changes
    if "steps" in changes:
        settings["epochs"] = None
    return replace(RECIPES[name](), data=data, init=init, **settings)


def updates(settings, dtype=None):
    task = make_task(settings)
    if dtype:
        task.model.to(dtype)
    return Updates(task, settings)


def gradients(trainer, step=1):
    """One step's losses and gradients, leaving the weights alone."""
    (batch,) = trainer.batches(step - 1, step)
    losses = trainer.accumulate(batch)
    grads = {
        name: grad.double().cpu().clone() for name, grad in trainer.optimizer.gradients().items()
    }
    trainer.optimizer.grad.zero_()
    return losses.cpu(), grads


def read_log(run, name="log.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
