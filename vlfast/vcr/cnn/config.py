"""The shapes of the CNN and of what it reads."""

from dataclasses import dataclass
from typing import Literal

TrunkNorm = Literal["fixed", "tracked", "batch"]
Size = tuple[int, int]  # width, height

DEFAULT_RESNET = "timm/resnet50.tv_in1k"  # torchvision's first ImageNet weights, as in the paper
BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
CANVAS: Size = (768, 384)
MASK_SIZE = 14
CLASS_WIDTH = 128

# COCO's order. Class 0 is the whole image, so these count from 1.
COCO = (
    *("person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    *("trafficlight", "firehydrant", "stopsign", "parkingmeter", "bench", "bird", "cat", "dog"),
    *("horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella"),
    *("handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sportsball", "kite"),
    *("baseballbat", "baseballglove", "skateboard", "surfboard", "tennisracket", "bottle"),
    *("wineglass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich"),
    *("orange", "broccoli", "carrot", "hotdog", "pizza", "donut", "cake", "chair", "couch"),
    *("pottedplant", "bed", "diningtable", "toilet", "tv", "laptop", "mouse", "remote"),
    *("keyboard", "cellphone", "microwave", "oven", "toaster", "sink", "refrigerator", "book"),
    *("clock", "vase", "scissors", "teddybear", "hairdrier", "toothbrush"),
)
CLASSES = 1 + len(COCO)


@dataclass(frozen=True)
class CnnConfig:
    depth: int = 50
    stem_width: int = 64
    trunk_norm: TrunkNorm = "fixed"
    masks: bool = False  # and class embeddings

    @property
    def feature_width(self) -> int:
        return 32 * self.stem_width


def image_source(canvas: Size) -> str:
    """The feature source of a model that holds its own CNN."""
    return f"{canvas[0]}x{canvas[1]} image"


def source_prefix(depth: int) -> str:
    """How the name of a frozen ResNet's features begins. A hash of its weights follows."""
    return f"resnet{depth}-"
