"""Regions without a detector: a vision transformer's patches, averaged over the cells of a grid.

The whole picture is stretched to the network's square. The centre crop that DINOv2's and CLIP's
processors take would hide whatever a question asks about the edges.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from vlfast.data.remote import hub
from vlfast.data.sources import BOXES, POOLED, Extractor
from vlfast.errors import InputError
from vlfast.vision.finder import ATTENTION, Finder, Pixels, Running
from vlfast.vision.images import Decodable, upright_rgb
from vlfast.vision.network import (
    REMEDY,
    load_weights,
    located,
    normalisation,
    opened,
    weights_digest,
)

GPU_BATCH = 32
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]


@dataclass(frozen=True)
class Family:
    model: str  # the class in `transformers` that holds the image tower alone
    settings: dict[str, Any] = field(default_factory=dict)  # which leave out its pooling head
    resizes_itself: bool = False  # fits its position table to any input without being asked
    last_norm: str | None = None  # one that the model applies to its class token alone


_CLIP = Family("CLIPVisionModel", last_norm="post_layernorm")
_SIGLIP = Family("SiglipVisionModel", {"vision_use_head": False})
FAMILIES = {  # by config.json's model_type
    "dinov2": Family("Dinov2Model", resizes_itself=True),
    "dinov2_with_registers": Family("Dinov2WithRegistersModel", resizes_itself=True),
    "vit": Family("ViTModel", {"add_pooling_layer": False}),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
}


class Backbone(Finder):
    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        boxes: int = BOXES,
        shortest_edge: int | None = None,
    ) -> None:
        """`name` is a hub model or a folder. `shortest_edge` replaces the side of its square."""
        self._model, processor, family = load_backbone(name)
        config = self._model.config
        size = processor.crop_size if processor.do_center_crop else processor.size
        side = shortest_edge or min(edge for edge in dict(size).values() if edge)
        self._patches = max(side // config.patch_size, 1)  # along a side
        self._side, self._resample = self._patches * config.patch_size, int(processor.resample)
        cells = min(math.isqrt(boxes), self._patches)
        mean, std = normalisation(processor)
        digest = weights_digest(self._model, config.model_type, mean, std, self._resample)
        self.extractor = Extractor(digest, cells**2, self._side, located(name), POOLED)

        super().__init__(device, GPU_BATCH, mean, std)
        self._shares = cell_shares(cells, self._patches).to(device)
        self._boxes = cell_boxes(cells).to(device)
        self._options = {} if family.resizes_itself else {"interpolate_pos_encoding": True}
        modules = self._model.named_modules()
        norms = (module for path, module in modules if path.split(".")[-1] == family.last_norm)
        self._last_norm = next(norms) if family.last_norm else nn.Identity()
        self._dtype = dtype
        self._model.eval().requires_grad_(False).to(device)
        for module in self._model.modules():  # sums between layers and norms stay in float32
            if isinstance(module, nn.Linear):
                module.to(dtype)  # or autocast would, at every call

    def read(self, picture: Decodable) -> Pixels:
        image = upright_rgb(picture)
        square = np.asarray(image.resize((self._side, self._side), self._resample))
        return Pixels(self._staged(square), *image.size)

    def prepare(self, image: Pixels) -> Pixels:
        return image._replace(values=self._uploaded(image))

    @torch.no_grad()
    def start(self, images: Sequence[Pixels]) -> Running:
        pixels = self._normalised(self._batch(images).float())
        mixed = torch.autocast(self.device.type, self._dtype, self._dtype != torch.float32)
        with self._lock, mixed, sdpa_kernel(ATTENTION):
            tokens = self._model(pixel_values=pixels, **self._options).last_hidden_state
        # Class and register tokens come first, and stand for no place in the picture.
        patches = self._last_norm(tokens[:, -(self._patches**2) :].float())
        return Running(images, [self._shares @ patches, self._boxes.repeat(len(patches), 1, 1)])


def cell_shares(cells: int, patches: int) -> Tensor:
    """[cells², patches²]: how much of a cell each patch covers. Both go row by row."""
    slivers = torch.eye(patches).repeat_interleave(cells, 0)  # whole ones make up either
    along = slivers.view(cells, patches, patches).mean(1)
    return torch.kron(along, along)


def cell_boxes(cells: int) -> Tensor:
    """[cells², 4]: corners, as fractions of the picture."""
    corners = torch.cartesian_prod(torch.arange(cells), torch.arange(cells)).flip(1)
    return torch.cat([corners, corners + 1], 1) / cells


def load_backbone(name: str) -> tuple[Any, Any, Family]:
    """The float32 image tower on the CPU, and its image processor."""
    import transformers

    with opened(name, "backbone", FAMILIES) as (folder, config):
        hub.model_folder(name, PROCESSOR_FILES, REMEDY)
        if not any(Path(folder, file).is_file() for file in PROCESSOR_FILES):
            raise InputError(
                f"{name} has no {PROCESSOR_FILES[0]}, which says how to scale its pixels. Save "
                "the model's image processor there too, with save_pretrained."
            )
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        family = FAMILIES[config.model_type]
        tower = getattr(transformers, family.model)
        return load_weights(tower, name, folder, "backbone", **family.settings), processor, family
