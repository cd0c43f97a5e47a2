"""The demo's world as pictures, and a narrow ResNet with random weights to look at them.

Each person and thing is a tile of the picture, which shows its colour and its pattern.
"""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save
from torch import nn

from vlfast.data.files.saving import replacing
from vlfast.vcr import demo
from vlfast.vcr.cnn.config import CnnConfig
from vlfast.vcr.cnn.extraction import Extraction, Scene
from vlfast.vcr.cnn.network import ObjectCnn
from vlfast.vcr.cnn.pictures import Picture, stack
from vlfast.vcr.cnn.weights import PLACES, load_resnet
from vlfast.vcr.prepare.samples import Images

TILE = 32  # pixels
MARGIN = 8  # puts two by two cells of the trunk's output well within each tile
CANVAS = (MARGIN + 4 * TILE, MARGIN + 2 * TILE)
STEM_WIDTH = 6
CPU = torch.device("cpu")
IMAGES = {"train": 240, "val": 40, "test": 4}
PAINTS = np.array([[230, 30, 30], [30, 200, 30], [40, 60, 240], [230, 220, 30]])

_y, _x = np.mgrid[:TILE, :TILE] // 2 % 2
TEXTURES = np.stack([_y, _x & _y, _x | _y, np.ones_like(_y)])  # where the paint is bright


def write_demo(folder: Path, depth: int) -> tuple[Path, Path]:
    """Returns the folder of the world's shards, and the ResNet's file."""
    path = folder / f"resnet{depth}.safetensors"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(save(random_resnet(depth)))
    with ExitStack() as threads:

        def see(looks: NDArray[np.integer]) -> Images:
            resnet, numbers = load_resnet(str(path)), range(len(looks))
            extraction = Extraction(
                resnet, numbers, lambda n: _draw(looks[n]), CANVAS, True, CPU, 1
            )
            return extraction.images(threads, {}, {})

        return demo.write_demo(folder / f"resnet{depth}", see, IMAGES), path


def random_resnet(depth: int) -> dict[str, torch.Tensor]:
    """Under torchvision's names, with the statistics of the world's pictures."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        cnn = ObjectCnn(CnnConfig(depth, STEM_WIDTH, "tracked"))
    for name, module in cnn.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            if name.endswith("bn3"):  # weak branches keep a box's features to its own tile
                nn.init.constant_(module.weight, 0.05)
    scenes = map(_draw, np.random.default_rng(0).integers(4, size=(16, 7, 2)))
    with torch.no_grad():
        cnn(stack([Picture.fit(s.image, s.boxes, CANVAS) for s in scenes], CANVAS), torch.float32)
    return {
        theirs + name.removeprefix(ours): weight
        for name, weight in cnn.state_dict().items()
        for theirs, ours in PLACES.items()
        if name.startswith(f"{ours}.")
    }


def _draw(looks: NDArray[np.integer]) -> Scene:
    """`looks` is [object, (colour, pattern)]: the people, in the top row, and then the things."""
    pixels = np.zeros((CANVAS[1], CANVAS[0], 3), np.uint8)
    corners = [(MARGIN + TILE * (at % 4), MARGIN + TILE * (at // 4)) for at in range(len(looks))]
    for (x, y), (colour, pattern) in zip(corners, looks, strict=True):
        pixels[y : y + TILE, x : x + TILE] = PAINTS[colour] * (
            0.2 + 0.8 * TEXTURES[pattern, ..., None]
        )
    boxes = np.array([(x + 8, y + 8, x + TILE - 8, y + TILE - 8) for x, y in corners], np.float32)
    people, things = np.split(boxes, [demo.PEOPLE])
    outlines = [[[(x1, y1), (x2, y1), (x1, y2)]] for x1, y1, x2, y2 in people.tolist()]
    return Scene(pixels, people, outlines, things, demo.THINGS)
