"""ImageNet weights under torchvision's names, which timm shares, from the hub or from disk."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vlfast.checkpoint.files import read_tensors
from vlfast.checkpoint.fit import misfits
from vlfast.data.files.documents import listing, read_json
from vlfast.data.remote import hub
from vlfast.errors import InputError
from vlfast.vcr.cnn.config import DEFAULT_RESNET, CnnConfig, source_prefix
from vlfast.vcr.cnn.network import ObjectCnn

WEIGHTS = "model.safetensors"
COUNTER = "num_batches_tracked"
PLACES = {
    "conv1": "backbone.0",
    "bn1": "backbone.1",
    "layer1": "backbone.4",
    "layer2": "backbone.5",
    "layer3": "backbone.6",
    "layer4": "after_roi_align.0",
}
EXPECTED = (
    f"Give --resnet-weights a plain ResNet-50 or ResNet-101: a timm model such as "
    f"{DEFAULT_RESNET}, a folder with its {WEIGHTS}, or torchvision's .pth file."
)


@dataclass(frozen=True)
class ResNet:
    config: CnnConfig
    weights: dict[str, Tensor]  # under ObjectCnn's names
    hub_name: str | None

    @property
    def source(self) -> str:
        """Names its features, whatever the path or the file's format."""
        digest = hashlib.sha256()
        for _, weight in sorted(self.weights.items()):
            digest.update(weight.float().contiguous().numpy().data)
        return source_prefix(self.config.depth) + digest.hexdigest()[:16]

    def frozen(self) -> ObjectCnn:
        with torch.random.fork_rng(devices=[]):
            cnn = ObjectCnn(self.config)
        cnn.load_state_dict(cnn.state_dict() | self.weights)
        return cnn.eval().requires_grad_(False)


def load_resnet(name: str) -> ResNet:
    if not (path := Path(name)).is_file():
        folder = hub.model_folder(name, [WEIGHTS, "config.json"], EXPECTED)
        settings, path = folder / "config.json", folder / WEIGHTS
        if not path.is_file():
            raise InputError(f"{name} has no {WEIGHTS}. {EXPECTED}")
        # Some of timm's variants have the plain ResNet's tensors, and compute something else.
        kind = read_json(settings, dict).get("architecture") if settings.is_file() else None
        if kind not in (None, "resnet50", "resnet101"):
            raise InputError(f"{name} is a {kind}. {EXPECTED}")

    weights = {}
    for key, weight in read_tensors(path).items():
        first, _, rest = key.removeprefix("module.").partition(".")
        if first != "fc" and not rest.endswith(COUNTER):
            weights[f"{PLACES.get(first, first)}.{rest}"] = weight
    if (config := infer_config(weights)) is None:
        raise InputError(f"{name} has no conv1.weight. {EXPECTED}")
    with torch.device("meta"):
        expected = ObjectCnn(config).state_dict()
    if wrong := [key for key in misfits(expected, weights) if not key.endswith(COUNTER)]:
        raise InputError(
            f"{name} differs from ResNet-{config.depth} in {listing(wrong, 3)}. {EXPECTED}"
        )
    return ResNet(config, weights, None if Path(name).exists() else name)


def infer_config(weights: dict[str, Tensor]) -> CnnConfig | None:
    """What the names and shapes of an ObjectCnn's weights show, which is not its `trunk_norm`."""
    if (stem := weights.get("backbone.0.weight")) is None or stem.dim() != 4:
        return None
    depth = 101 if "backbone.6.22.conv1.weight" in weights else 50
    return CnnConfig(depth, len(stem), masks="mask_upsample.weight" in weights)
