"""Dialogs whose regions come from image files, and the runs on their shards."""

import numpy as np

from support.helpers import TOKENIZER, write_split
from support.vision_helpers import write_images
from vlfast.arguments import parse_recipe
from vlfast.data.reader import Split
from vlfast.data.sources import DEFAULT_DETECTOR
from vlfast.evaluate import Evaluation, run
from vlfast.train import train
from vlfast.visdial.sharding import shard_visdial

IDS = range(100, 109)


class Case:
    def __init__(self, folder, detector=DEFAULT_DETECTOR, count=None):
        write_split(folder / "text", "val", count or len(IDS), features=False)
        self.dialogs, self.dense = (
            folder / f"text/files/val/{n}.json" for n in ("dialogs", "dense")
        )
        self.folder, self.detector = folder, detector
        self.images = folder / "one", folder / "two"
        self.paths = write_images(self.images[0], IDS[:4]) + write_images(self.images[1], IDS[4:])

    def convert(self, out="data", split="val", **changes):
        flags = {"images": self.images, "detector": self.detector, "devices": ("cpu",)} | changes
        shard_visdial(self.dialogs, self.folder / out, split, TOKENIZER, self.dense, **flags)
        return Split(self.folder / out, split)

    def train(self, name, init, *more):
        paths = "--data", self.folder / "data", "--init", init, "--out", self.folder / name, *more
        flags = f"--recipe {name} --batch-size 2 --steps 2 --warmup 1 --device cpu"
        train(*parse_recipe([*flags.split(), *map(str, paths)]))
        return self.folder / name / "best"

    def evaluate(self, checkpoint, data="data"):
        out = self.folder / "scores"
        run(
            Evaluation(
                checkpoint=(checkpoint,),
                data=self.folder / data,
                split="val",
                out=out,
                overwrite=True,
                device="cpu",
            )
        )
        return np.load(out / "scores.npz")["scores"]


def first_round(split, sample):
    record = split.read_json(sample)
    return record["caption"], [], record["dialog"][0]["question"], record["dialog"][0]["options"]
