"""From JPEG files to a grid of pooled patches, as a shard stores them. Neither side writes them.

The backbone has random weights, which take as long as trained ones and need no download.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch.nn import functional

from benchmarks.harness import Bench
from benchmarks.models.extraction import race, write_jpegs
from benchmarks.report import Row
from vlfast.data.features.regions import Regions, half_precision, region_rows
from vlfast.data.features.stored import Members
from vlfast.data.sources import BOXES
from vlfast.vision.backbone import Backbone, cell_boxes

IMAGES = {"full": (1024, 32), "small": (8, 8), "tiny": (2, 2)}  # in a lap: ours, the peer's
CELLS, PATCHES, SIDE = math.isqrt(BOXES), 16, 224


def write_backbone(folder: Path, tiny: bool) -> str:
    """DINOv2-small, or a miniature of it."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48 if tiny else 384, "num_hidden_layers": 1 if tiny else 12}
    sizes |= {"num_attention_heads": 6, "image_size": 518, "patch_size": SIDE // PATCHES}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    square = {"height": SIDE, "width": SIDE}
    transformers.BitImageProcessor(size=square, do_center_crop=False).save_pretrained(folder)
    return str(folder)


class Loop:
    """`transformers` as its model card uses it: one image at a time, in float32."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name).to(device)
        self.boxes = cell_boxes(CELLS).numpy()

    @torch.no_grad()
    def __call__(self, path: Path) -> Members:
        image = Image.open(path).convert("RGB")
        output = self.model(**self.processor(image, return_tensors="pt").to(self.model.device))
        maps = output.last_hidden_state[:, 1:].float().mT.unflatten(2, (PATCHES, PATCHES))
        parts = functional.interpolate(maps, math.lcm(PATCHES, CELLS))  # whole ones fill a cell
        features = functional.adaptive_avg_pool2d(parts, CELLS)[0].flatten(1).T.cpu().numpy()
        return half_precision(region_rows(Regions(features, self.boxes, 1, 1)))


def run(bench: Bench, name: str) -> Iterator[Row]:
    folder = bench.scratch / name
    weights = write_backbone(folder, bench.size.name == "tiny")
    ours, theirs = IMAGES[bench.size.name]
    finder, loop = Backbone(weights, bench.device, bench.dtype), Loop(weights, bench.device)
    yield race(bench, name, finder, loop, write_jpegs(folder, ours), theirs)
