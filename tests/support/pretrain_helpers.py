"""Small sets of captions and questions, as files and as shards."""

import json
import zlib

import numpy as np
from benchmarks.fake_features import write_tsv

from support.helpers import TOKENIZER, WORDS, small_regions
from vlfast.pretrain.sharding import shard_cc, shard_vqa
from vlfast.vision.flags import RegionFlags

ANSWERS = ["yes", "no", "2", "hot dog", "don't know", ""]
SAID = ["Yes", "yes.", "no", "two", "2", "a hot-dog", "dont know", "the", "unlisted"]
CLASSES = [0, 0, 1, 2, 2, 3, 4, 5, -1]  # of SAID


def url(number):
    return f"https://example.invalid/{number}.jpg"


def image_id(address):
    return zlib.crc32(address.encode())


def write_features(path, image_ids, classes=True, source="test", least=1, most=6):
    rngs = {one: np.random.default_rng(one) for one in image_ids}
    write_tsv(path, ((one, small_regions(rng, classes, least, most)) for one, rng in rngs.items()))
    return RegionFlags((path,), source)


def sentence(rng, longest):
    return " ".join(rng.choice(WORDS, rng.integers(1, longest + 1)))


def write_cc(folder, split="train", count=24, seed=0, longest=12, **features):
    """Every sixth image has two captions."""
    rng = np.random.default_rng(seed)
    urls = [url(1000 * seed + number - (number % 6 == 5)) for number in range(count)]
    path = folder / f"{split}.tsv"
    path.write_text("".join(f"{sentence(rng, longest)}\t{one}\n" for one in urls))
    regions = write_features(folder / f"{split}_features.tsv", map(image_id, urls), **features)
    shard_cc(path, folder, split, TOKENIZER, regions)
    return folder


def vqa_records(count=24, seed=0):
    """Each serves as a question and as its annotation."""
    rng = np.random.default_rng(seed)
    return [
        {
            "question_id": 1000 * seed + int(number),
            "image_id": int(rng.integers(count // 2)),
            "question": sentence(rng, 20),
            "multiple_choice_answer": str(rng.choice(SAID[:3])),
            "answers": [{"answer": str(one)} for one in rng.choice(SAID, 10)],
            "answer_type": ["yes/no", "number", "other"][number % 3],
        }
        for number in rng.permutation(count)
    ]


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_vqa(folder, split="train", records=None, answers=ANSWERS, features=None, **options):
    records = records or vqa_records()
    both = write_json(folder / f"{split}.json", {"questions": records, "annotations": records})
    images = [record["image_id"] for record in records]
    regions = write_features(folder / f"{split}_features.tsv", images, **features or {})
    listed = answers and write_json(folder / "answers.json", answers)
    annotations = [both] * (split != "test")
    shard_vqa([both], folder, split, TOKENIZER, regions, annotations, listed, **options)
    return folder
