"""A ResNet cut after layer3: a frozen trunk reads the picture, and layer4 reads each box."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlfast.extras import needs_extra
from vlfast.vcr.cnn.config import BLOCKS, CLASS_WIDTH, CLASSES, CnnConfig

with needs_extra("vision", "VCR's CNN"):
    from torchvision.models.resnet import Bottleneck
    from torchvision.ops import roi_align

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
STRIDE = 16  # of the trunk
ROI_SIZE = 7
MASK_CHANNELS = 32


@dataclass(frozen=True)
class Scenes:
    pixels: Tensor  # uint8 [pictures, height, width, 3]
    boxes: Tensor  # [rows, 5]: the picture's place in `pixels`, then x1, y1, x2, y2
    masks: Tensor | None = None  # [rows, 14, 14]


class BatchStatistics(nn.BatchNorm2d):
    """Uses the batch's statistics even in evaluation. The running ones are kept, unread."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.track_running_stats = False

    def forward(self, input: Tensor) -> Tensor:
        return F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)


class ObjectCnn(nn.Module):
    """Members have the released names. The trunk's weights are buffers, so nothing trains them."""

    def __init__(self, config: CnnConfig) -> None:
        super().__init__()
        self.config = config
        width, blocks = config.stem_width, BLOCKS[config.depth]
        norm = BatchStatistics if config.trunk_norm == "batch" else nn.BatchNorm2d
        moved = config.depth == 50  # the released code changes the strides of this one alone
        self.backbone = nn.Sequential(
            nn.Conv2d(3, width, 7, 2, 3, bias=False),
            norm(width),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            _layer(width, width, blocks[0], 1, norm),
            _layer(4 * width, 2 * width, blocks[1], 2, norm, moved),
            _layer(8 * width, 4 * width, blocks[2], 2, norm, moved),
        )
        for module in self.backbone.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, weight.detach())
        self.after_roi_align = nn.Sequential(
            _layer(16 * width, 8 * width, blocks[3], 1 if moved else 2, nn.BatchNorm2d)
        )
        self.mask_upsample = nn.Conv2d(1, MASK_CHANNELS, 3, 2, 1) if config.masks else None
        self.object_embed = nn.Embedding(CLASSES, CLASS_WIDTH) if config.masks else None
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and self.config.trunk_norm != "fixed")
        return self

    def forward(self, scenes: Scenes, dtype: torch.dtype) -> Tensor:
        """Each box's features [rows, width] in the weights' type. `dtype` is the convolutions'."""
        precise = next(self.parameters()).dtype
        # The permutation leaves the channels last in memory, which convolutions prefer and keep.
        pixels = scenes.pixels.permute(0, 3, 1, 2).to(precise)
        for channel, mean, deviation in zip(pixels.unbind(1), MEAN, DEVIATION, strict=True):
            channel.sub_(255 * mean).div_(255 * deviation)
        lowered = torch.autocast(pixels.device.type, torch.bfloat16, dtype == torch.bfloat16)
        with lowered:
            maps = self.backbone(pixels)
        rois = roi_align(maps.to(precise), scenes.boxes.to(precise), ROI_SIZE, 1 / STRIDE)
        if self.mask_upsample is not None:
            assert scenes.masks is not None
            rois[:, :MASK_CHANNELS] += self.mask_upsample(scenes.masks[:, None].to(precise) - 0.5)
        with lowered:
            rois = self.after_roi_align(rois.contiguous(memory_format=torch.channels_last))
        return rois.mean((2, 3), dtype=precise)

    def with_classes(self, features: Tensor, classes: Tensor) -> Tensor:
        """What the downsample net reads."""
        if self.object_embed is None:
            return features
        return torch.cat([features, self.object_embed(classes)], 1)


def _layer(
    inputs: int,
    width: int,
    blocks: int,
    stride: int,
    norm: type[nn.BatchNorm2d],
    stride_first: bool = False,
) -> nn.Sequential:
    shortcut = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False), norm(4 * width))
    first = Bottleneck(inputs, width, stride, shortcut, norm_layer=norm)
    if stride_first:
        first.conv1.stride, first.conv2.stride = first.conv2.stride, first.conv1.stride
    rest = (Bottleneck(4 * width, width, norm_layer=norm) for _ in range(blocks - 1))
    return nn.Sequential(first, *rest)
