"""Loads a `transformers` image model and identifies its weights. Prepares a detector to run."""

import hashlib
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from vlfast.data.remote import hub
from vlfast.errors import InputError
from vlfast.extras import needs_extra

FAMILIES = ("detr", "conditional_detr", "deformable_detr")  # as config.json's model_type
FOLDABLE = re.compile(r"resnet(\d|$)")  # backbones that define a norm right after its convolution
REMEDY = "Name a hub model or, when offline, a folder written by save_pretrained."
TRAINED = {"detector": "for object detection", "backbone": "on images, and saved whole"}
OTHER_ROLE = {
    "detector": "A vision transformer goes to --backbone.",
    "backbone": "An object detector goes to --detector.",
}


def load_network(name: str) -> tuple[Any, Any]:
    """The float32 detector on the CPU, and its image processor."""
    import transformers
    from transformers.utils import IMAGE_PROCESSOR_NAME

    with opened(name, "detector", FAMILIES) as (folder, _):
        hub.model_folder(name, [IMAGE_PROCESSOR_NAME], REMEDY)
        model = load_weights(transformers.AutoModelForObjectDetection, name, folder, "detector")
        if (folder / IMAGE_PROCESSOR_NAME).is_file():
            return model, transformers.AutoImageProcessor.from_pretrained(folder)
        return model, transformers.DetrImageProcessor()  # whose defaults the families share


@contextmanager
def opened(name: str, role: str, families: Collection[str]) -> Iterator[tuple[Path, Any]]:
    """The folder and config of the flag `role`'s model. Failures to load more become messages."""
    import transformers
    from safetensors import SafetensorError

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it lists the weights that are not used
    try:
        with needs_extra("vision", f"The {role} {name}"):
            folder = hub.model_folder(name, [transformers.utils.CONFIG_NAME], REMEDY)
            config = transformers.AutoConfig.from_pretrained(folder)
            if config.model_type not in families:
                raise InputError(
                    f"{name} is a {config.model_type} model. Give --{role} one of the types "
                    f"{', '.join(families)}. {OTHER_ROLE[role]}"
                )
            yield folder, config
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the {role} {name!r}. {REMEDY}\n{error}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_weights(kind: Any, name: str, folder: Path, role: str, **settings: Any) -> Any:
    """A model of the class `kind`, in float32, none of whose weights is left random."""
    hub.weight_files(name, REMEDY)
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **settings
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}. Give --{role} a model "
            f"that was trained {TRAINED[role]}."
        )
    return model


def normalisation(processor: Any) -> tuple[list[float], list[float]]:
    """Each colour's mean and deviation, for pixels between 0 and 1."""
    if processor.do_normalize:
        return list(processor.image_mean), list(processor.image_std)
    return [0.0] * 3, [1.0] * 3


def located(name: str) -> str:
    """A name by which the model is found from any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def weights_digest(model: nn.Module, *settings: object) -> str:
    """Of the values alone, since their names and order change with files and library versions."""
    digests = {
        hashlib.sha256(tensor.contiguous().numpy().data).digest()
        for tensor in model.state_dict().values()
        if tensor.is_floating_point()
    }
    return hashlib.sha256(b"".join(sorted(digests)) + repr(settings).encode()).hexdigest()[:16]


def streamline(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Changes the model in place, for batches without padding.

    The heads stay in float32: bf16 would put corners on a grid of 1/256, and tie many scores.
    """
    model.eval().requires_grad_(False)
    body, backbone = model.model, model.config.backbone_config
    if FOLDABLE.match(getattr(backbone, "backbone", None) or backbone.model_type):
        _fold_norms(body.backbone)
    model.to(device, memory_format=torch.channels_last)
    if dtype != torch.float32:
        body.forward = torch.autocast(device.type, dtype)(body.forward)
        for norm in body.modules() if device.type == "cpu" else ():
            if isinstance(norm, nn.LayerNorm):  # autocast keeps these in float32 on a GPU alone
                norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    if model.config.model_type == "detr":
        for module in body.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.to(dtype)  # or autocast would, at every call
        for stack in body.encoder, body.decoder:
            stack.register_forward_pre_hook(_without_masks, with_kwargs=True)


def _fold_norms(backbone: nn.Module) -> None:
    for parent in list(backbone.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for (_, conv), (name, norm) in itertools.pairwise(children):
            if isinstance(conv, nn.Conv2d) and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                statistics = norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
                setattr(parent, name, nn.Identity())


def _without_masks(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """To find that a mask hides nothing, `transformers` would wait for the GPU."""
    return args, {name: None if name.endswith("_mask") else value for name, value in kwargs.items()}
