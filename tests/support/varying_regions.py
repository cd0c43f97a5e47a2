"""Shards whose images differ in their number of regions."""

from benchmarks.fake_features import random_regions

from support.data_files import small_dialogs, write_json
from support.feature_files import LAYOUTS
from support.helpers import TOKENIZER
from vlfast.visdial.sharding import shard_visdial

IMAGES = {
    f"COCO_val2014_{i:012d}": random_regions(i, n, 8, 5) for i, n in [(11, 100), (12, 10), (13, 37)]
}


def shard(folder, layout, images=IMAGES):
    (files := folder / "données").mkdir(parents=True)
    content = small_dialogs()
    content["data"] |= {"questions": ["w1 w2", "w3", "w4"], "answers": ["w5", "w6 w7", "w8", ""]}
    dialogs, paths = write_json(folder / "d.json", content), LAYOUTS[layout][0](files, images)
    for split in "train", "val":
        shard_visdial(dialogs, folder / "data", split, TOKENIZER, None, paths, "test")
    return folder / "data"
