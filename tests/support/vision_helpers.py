"""Tiny random detectors and backbones, and images for them."""

import numpy as np
import torch
import transformers
from PIL import Image

WIDTH, LABELS, QUERIES, EDGES = 24, 5, 40, (96, 160)


def write_detector(folder, family="detr", seed=0, timm=False):
    """Its weights are large enough that boxes differ and depend on the image."""
    torch.manual_seed(seed)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, WIDTH], depths=[1, 1, 1], out_indices=[3]
    )
    config = transformers.AutoConfig.for_model(
        family,
        **({"backbone": "resnet10t"} if timm else {"backbone_config": backbone}),
        d_model=32,
        num_queries=QUERIES,
        num_labels=LABELS,
        num_feature_levels=1,
        **{
            f"{stack}_{name}": size
            for stack in ("encoder", "decoder")
            for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
        },
    )
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, 2 if "query_pos" in name else 1.2 * tensor[0].numel() ** -0.5)
        elif "backbone" in name and tensor.is_floating_point():  # so that folding has work to do
            tensor.uniform_(*(0.7, 1.3) if name.endswith(("weight", "var")) else (-0.2, 0.2))
    model.save_pretrained(folder)
    size = dict(zip(("shortest_edge", "longest_edge"), EDGES, strict=True))
    transformers.DetrImageProcessor(size=size).save_pretrained(folder)
    return str(folder)


def write_backbone(folder, family="dinov2", seed=0, side=32, patch=4):
    """As the family publishes it: with its text tower or classifier, and its centre crop."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32}
    # DINOv2's position table is for larger images than its processor makes.
    tower = sizes | {"patch_size": patch, "image_size": side * (1 + family.startswith("dinov2"))}
    if family in ("clip", "siglip"):
        tower = {"vision_config": tower, "text_config": sizes | {"vocab_size": 8}}
    kind = (
        transformers.AutoModelForImageClassification if family == "vit" else transformers.AutoModel
    )
    model = kind.from_config(transformers.AutoConfig.for_model(family, **tower))
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.add_(0.3 * torch.randn_like(tensor))
        elif tensor.ndim > 1:
            tensor.normal_(0, 0.2)
    model.save_pretrained(folder)
    square = {"height": side, "width": side}
    if family.startswith(("dinov2", "clip")):
        kind = (
            transformers.CLIPImageProcessor if "clip" in family else transformers.BitImageProcessor
        )
        processor = kind(size={"shortest_edge": side + 8}, crop_size=square)
    else:
        kind = (
            transformers.ViTImageProcessor if family == "vit" else transformers.SiglipImageProcessor
        )
        processor = kind(size=square)
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed, width=64, height=48):
    """Smooth blobs of colour."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_images(folder, image_ids):
    """JPEGs with COCO's names, in three shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"COCO_train2014_{image_id:012d}.jpg" for image_id in image_ids]
    for image_id, path in zip(image_ids, paths, strict=True):
        picture(image_id, *[(64, 48), (65, 48), (40, 60), (50, 50)][image_id % 4]).save(path)
    return paths
