"""The demo's captions and questions.

An image holds an animal and a vehicle. A caption names both, and a question asks for one of them.
Without the regions, half the alignments and a fifth of the answers are right.
"""

import json
import zlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from vlfast.data.reader import Split
from vlfast.models import demo as world
from vlfast.pretrain.answers import ANNOTATORS
from vlfast.pretrain.settings import CcRecipe, PretrainRecipe
from vlfast.pretrain.sharding import shard_cc, shard_vqa
from vlfast.vision.flags import RegionFlags

IMAGES = {"train": 1000, "val": 200}


def with_demo(recipe: PretrainRecipe, folder: Path) -> PretrainRecipe:
    """On the stage's shards and, without --init, a tiny checkpoint of random weights."""
    data, tokenizer = folder / "data", world.demo_tokenizer()
    for split in IMAGES:
        if Split.exists(data, split):
            continue
        with TemporaryDirectory() as scratch:
            captions, questions, annotations, features = write_world(Path(scratch), split)
            regions = RegionFlags((features,), world.FEATURE_SOURCE)
            if isinstance(recipe, CcRecipe):
                shard_cc(captions, data, split, tokenizer, regions)
            else:
                shard_vqa([questions], data, split, tokenizer, regions, [annotations])
    untrained = world.write_untrained(folder, recipe.seed)
    return replace(recipe, data=data, init=recipe.init or untrained)


def write_world(folder: Path, split: str) -> list[Path]:
    """Writes a split as users have theirs: captions, questions, annotations and a feature TSV."""
    rng = np.random.default_rng(list(IMAGES).index(split))
    captions, questions, annotations, lines = [], [], [], []
    for number in range(IMAGES[split]):
        names = {kind: str(rng.choice(choices)) for kind, choices in world.KINDS.items()}
        url = f"https://demo.invalid/{split}/{number}.jpg"
        image_id = zlib.crc32(url.encode())
        captions.append(f"{world.CAPTION} {' '.join(names.values())}\t{url}\n")
        lines.append(
            world.feature_line(image_id, list(map(world.OBJECTS.index, names.values())), rng)
        )

        kind = str(rng.choice(list(names)))
        ids = {"question_id": number, "image_id": image_id}
        questions.append(ids | {"question": f"what {kind}"})
        votes = [{"answer": names[kind]}] * ANNOTATORS
        annotations.append(ids | {"multiple_choice_answer": names[kind], "answers": votes})

    texts = {
        "captions.tsv": "".join(captions),
        "questions.json": json.dumps({"questions": questions}),
        "annotations.json": json.dumps({"annotations": annotations}),
        "features.tsv": "".join(lines),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    return [folder / name for name in texts]
