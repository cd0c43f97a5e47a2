"""From JPEG files to the arrays that a shard stores. Neither side writes them.

The detector has random weights, which take as long as trained ones and need no download.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torchvision.ops import box_convert, roi_align

from benchmarks.checks import require_close
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.data.features.regions import Regions, half_precision, region_rows
from vlfast.data.features.stored import Members
from vlfast.data.sources import BOXES
from vlfast.vision.detector import Detector
from vlfast.vision.extraction import extract
from vlfast.vision.finder import Finder

# Width and height. As in COCO, most are 4:3 or 3:2, and about a quarter are upright.
SIZES = [
    *[(640, 480), (640, 427), (480, 640), (640, 480)] * 2,
    *[(640, 426), (427, 640), (500, 375), (640, 428), (612, 612), (640, 360), (640, 480)],
    (426, 640),
]
IMAGES = {"full": (400, 16), "small": (2, 2), "tiny": (2, 2)}  # in a lap: ours, the peer's


def write_detector(folder: Path, tiny: bool) -> str:
    """DETR-ResNet-50, or a miniature of it."""
    torch.manual_seed(0)
    config, edges = transformers.DetrConfig(num_labels=91), {}
    if tiny:
        backbone = transformers.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
        config = transformers.DetrConfig(
            backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1
        )
        edges = {"size": {"shortest_edge": 96, "longest_edge": 160}}
    model = transformers.DetrForObjectDetection(config)
    for weight in model.model.backbone.parameters():  # so that features neither fade nor explode
        torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    transformers.DetrImageProcessor(**edges).save_pretrained(folder)
    return str(folder)


def write_jpegs(folder: Path, count: int) -> list[Path]:
    """Blobs under grain, which makes them as large as COCO's files: about 160 KB."""
    rng, contents = np.random.default_rng(0), []
    for width, height in SIZES[:count]:
        blobs = Image.fromarray(rng.integers(30, 225, (12, 16, 3), np.uint8)).resize(
            (width, height)
        )
        grain = rng.integers(0, 24, (height, width, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(np.asarray(blobs) // 8 * 7 + grain).save(file, "JPEG", quality=96)
        contents.append(file.getvalue())
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(contents[number % len(contents)])
    return paths


class Loop:
    """`transformers` as its model card uses it: one image at a time, in float32."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.model = transformers.AutoModelForObjectDetection.from_pretrained(name).to(device)
        self.model.model.backbone.register_forward_hook(
            lambda _, __, stages: setattr(self, "maps", stages[-1][0])
        )
        self.maps = torch.empty(0)

    @torch.no_grad()
    def __call__(self, path: Path) -> Members:
        image = Image.open(path).convert("RGB")
        output = self.model(**self.processor(image, return_tensors="pt").to(self.model.device))
        classes = output.logits[0].float().softmax(1).roll(1, 1)
        scores, labels = classes[:, 1:].max(1)
        best = scores.topk(BOXES).indices
        boxes = box_convert(output.pred_boxes[0, best].float(), "cxcywh", "xyxy").clamp(0, 1)
        cells = boxes * boxes.new_tensor(self.maps.shape[:1:-1] * 2)
        features = roi_align(self.maps.float(), [cells], 1, aligned=True).flatten(1)
        pixels = boxes.cpu().numpy() * (image.size * 2)
        regions = Regions(features.cpu().numpy(), pixels, *image.size, classes[best].cpu().numpy())
        return half_precision(region_rows(regions)) | {
            "labels": np.append(0, labels[best].cpu() + 1)
        }


def run(bench: Bench, name: str) -> Iterator[Row]:
    folder = bench.scratch / name
    weights = write_detector(folder, bench.size.name == "tiny")
    ours, theirs = IMAGES[bench.size.name]
    detector, loop = Detector(weights, bench.device, bench.dtype), Loop(weights, bench.device)
    yield race(bench, name, detector, loop, write_jpegs(folder, ours), theirs)


def race(
    bench: Bench,
    name: str,
    finder: Finder,
    loop: Callable[[Path], Members],
    paths: list[Path],
    theirs: int,
) -> Row:
    """Checks the finder against `loop`, which then takes the first `theirs` of the files."""
    # The first image is 4:3, which both sides resize to the same shape.
    got, exact, rounded = next(extract(finder, paths[:1])), loop(paths[0]), None
    if bench.dtype != torch.float32:
        with torch.autocast(bench.device.type, bench.dtype):
            rounded = loop(paths[0])
    for member in sorted(exact.keys() - {"labels"}):
        mine, stock, *bf16 = (
            torch.tensor(m[member][1:]).float() for m in (got, exact, rounded) if m
        )
        # The peer rounds its resized pixels to whole grey levels.
        require_close(member, mine, stock, bf16[0] if bf16 else None, tolerance=1e-2)

    seconds = bench.race(
        {
            "ours": lambda: deque(extract(finder, paths), 0),
            "peer": lambda: deque(map(loop, paths[:theirs]), 0),
        }
    )
    return Row(
        name,
        bench.device.type,
        "images/s",
        len(paths) / seconds["ours"],
        "transformers, one image at a time",
        theirs / seconds["peer"],
        target_ratio=3.0 if bench.on_gpu else None,
        sizes={"images": len(paths), "peer_images": theirs, "batch": finder.batch_size},
    )
