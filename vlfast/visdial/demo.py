"""The demo's world: questions that take the regions and the history together to answer.

An image holds an animal and a vehicle. Round 1 picks one of the two, and round 2 asks what kind
it is. Guessing names the right kind a tenth of the time, the history alone a fifth, and the
regions alone half. The true answer has any of ten endings, but the dense annotations rate those
that hedge lower, which only dense finetuning can learn. For the inconsistency loss, a long dialog
repeats the two rounds, so that its answers must agree.
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from vlfast.data.reader import Split
from vlfast.models.demo import (
    CAPTION,
    ENDINGS,
    FEATURE_SOURCE,
    KINDS,
    OBJECTS,
    OPTIONS,
    QUESTIONS,
    demo_tokenizer,
    feature_line,
    write_untrained,
)
from vlfast.visdial.settings import VisDialRecipe
from vlfast.visdial.sharding import shard_visdial

DIALOGS = {"train": 1000, "val": 100}
HEDGES, HEDGED_RELEVANCE = ["maybe", "perhaps", "likely", "ok", "then"], 0.2
REPEATS = 4  # of the two rounds, in a long dialog


def with_demo(recipe: VisDialRecipe, folder: Path) -> VisDialRecipe:
    """On the world's shards and, without --init, a tiny checkpoint of random weights."""
    data, tokenizer, long = folder / "data", demo_tokenizer(), recipe.inconsistency is not None
    for split in DIALOGS:
        if not Split.exists(data, split):
            with TemporaryDirectory() as scratch:
                dialogs, dense, features = write_world(Path(scratch), split, long)
                shard_visdial(dialogs, data, split, tokenizer, dense, [features], FEATURE_SOURCE)
    untrained = write_untrained(folder, recipe.seed)
    return replace(recipe, data=data, init=recipe.init or untrained)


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
        hedged = np.isin(np.take(ENDINGS, options % len(ENDINGS)), HEDGES)
        relevance = (right * np.where(hedged, HEDGED_RELEVANCE, 1.0)).tolist()
        dense.append({"image_id": image_id, "round_id": len(rounds), "relevance": relevance})
        lines.append(feature_line(image_id, objects, rng))

    content = {"data": {"questions": QUESTIONS, "answers": [*OPTIONS, *KINDS], "dialogs": dialogs}}
    paths = folder / "dialogs.json", folder / "dense.json", folder / "features.tsv"
    texts = json.dumps(content), json.dumps(dense), "".join(lines)
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths
