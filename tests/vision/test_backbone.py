"""Regions from a vision transformer's patches, against `transformers` and through to ranks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.image_shards import Case, first_round
from support.vision_helpers import WIDTH, picture, write_backbone, write_detector

from vlfast.data import writer
from vlfast.data.sources import Extractor
from vlfast.errors import InputError
from vlfast.visdial import Ranker
from vlfast.vision.backbone import FAMILIES, Backbone, cell_boxes, cell_shares
from vlfast.vision.detector import Detector
from vlfast.vision.extraction import SingleImages, extract
from vlfast.vision.flags import RegionFlags

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"))


@torch.no_grad()
def stock_patches(name, image, side):
    """[width, y, x] for the whole image, stretched to a square."""
    model = transformers.AutoModel.from_pretrained(name)
    tower, kind = getattr(model, "vision_model", model), model.config.model_type
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    square = image.resize((side, side), processor.resample)
    pixels = processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")
    options = {} if "dinov2" in kind else {"interpolate_pos_encoding": True}
    tokens = tower(**pixels, **options).last_hidden_state[0]
    if kind.startswith("clip"):
        tokens = tower.post_layernorm(tokens)
    leading = ("siglip" not in kind) + getattr(model.config, "num_register_tokens", 0)
    return tokens[leading:].T.unflatten(1, (side // 4, side // 4))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_region_is_the_mean_of_the_patches_in_its_box(family, device, tmp_path):
    name, image = write_backbone(tmp_path, family), picture(1, 120, 60)
    for side in None, 48:
        patches = stock_patches(name, image, side or 32)
        found = Backbone(name, torch.device(device), boxes=16, shortest_edge=side).detect(image)
        regions, count = found.regions, patches.shape[1]
        assert (regions.width, regions.height, regions.classes) == (120, 60, None)
        assert regions.boxes[[0, 1, -1]].tolist() == [
            [0, 0, 30, 15],
            [30, 0, 60, 15],
            [90, 45, 120, 60],
        ]
        for box, features in zip(regions.boxes, regions.features, strict=True):
            left, top, right, bottom = (box * count / [120, 60, 120, 60]).round().astype(int)
            expected = patches[:, top:bottom, left:right].mean((1, 2))
            # cuDNN's convolutions round to TF32.
            np.testing.assert_allclose(features, expected, atol=1e-4 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("patches", [1, 7, 14, 16, 27])
def test_a_patch_counts_by_its_area_in_the_cell(patches):
    squares = cell_boxes(patches).double()
    for cells in range(1, min(patches, 8) + 1):
        boxes = cell_boxes(cells).double()[:, None]
        sides = boxes[..., 2:].minimum(squares[:, 2:]) - boxes[..., :2].maximum(squares[:, :2])
        expected = sides.clamp(0).prod(2) * cells**2
        torch.testing.assert_close(cell_shares(cells, patches), expected.float())


def test_a_corner_that_the_centre_crop_would_drop_reaches_its_region(name):
    backbone, plain = Backbone(name, CPU), picture(2, 300, 120)
    marked = plain.copy()
    marked.paste("red", (250, 0, 300, 20))
    before, after = (backbone.detect(image).regions for image in (plain, marked))
    changed = np.linalg.norm(after.features - before.features, axis=1).argmax()
    np.testing.assert_allclose(after.boxes[changed], [250, 0, 300, 20], rtol=1e-6)


def test_the_grid_is_never_finer_than_the_patches(name):
    backbone = Backbone(name, CPU, boxes=144, shortest_edge=35)
    assert (backbone.extractor.boxes, backbone.extractor.shortest_edge) == (64, 32)
    assert backbone.detect(picture(0, 1, 1)).regions.features.shape == (64, WIDTH)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["dinov2", "vit", "clip", "siglip"])
def test_bf16_is_close_and_does_not_depend_on_the_batch(family, device, tmp_path):
    name, images = write_backbone(tmp_path, family), [picture(seed) for seed in range(3)]
    fast = Backbone(name, torch.device(device), torch.bfloat16)
    for image, members in zip(images, extract(fast, images), strict=True):
        exact = Backbone(name, CPU).detect(image).regions.features
        got = fast.detect(image).regions.features
        assert 0 < np.linalg.norm(got - exact) < 0.03 * np.linalg.norm(exact)
        np.testing.assert_array_equal(members["features"][1:], np.float16(got))


@pytest.mark.parametrize("kind", [Backbone, Detector])
def test_a_pil_image_gives_its_files_rows_and_is_not_changed(kind, name, tmp_path):
    name = name if kind is Backbone else write_detector(tmp_path / "detector")
    source = Extractor.parse(str(kind(name, CPU).extractor))
    images, path, exif = (
        SingleImages(source, None, CPU, torch.float32),
        tmp_path / "a.png",
        Image.Exif(),
    )
    exif[0x0112] = 6  # turned by a quarter
    picture(3).convert("P").save(path, exif=exif)
    with Image.open(path) as image:
        for got, expected in zip(images.rows(image), images.rows(path), strict=True):
            np.testing.assert_array_equal(got, expected)
        assert (image.size, image.mode) == ((64, 48), "P")
        before = images.rows(image)[0]
        image.paste(0, (0, 0, 30, 30))
        assert not np.array_equal(images.rows(image)[0], before)
    with pytest.raises(InputError, match="no pixels"):
        images.rows(Image.new("RGB", (0, 4)))


def test_the_source_follows_the_weights_and_settings_but_not_the_folder(name, tmp_path):
    def identity(name, **settings):
        return Backbone(str(name), CPU, **settings).extractor.identity

    assert identity(shutil.copytree(name, tmp_path / "copy")) == identity(name)
    transformers.BitImageProcessor(crop_size=32, image_std=[1, 1, 1]).save_pretrained(
        tmp_path / "copy"
    )
    others = [identity(tmp_path / "copy"), identity(write_backbone(tmp_path / "other", seed=1))]
    others += [identity(name, boxes=16), identity(name, shortest_edge=48)]
    assert len({identity(name), *others}) == 5


def test_pictures_to_ranks(name, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    case, first = Case(tmp_path), shutil.copytree(name, tmp_path / "first")
    flags = {"backbone": str(first), "precision": "float32"}
    content = case.paths[6].read_bytes()
    case.paths[6].write_bytes(b"")
    with pytest.raises(InputError, match=f"Cannot read the image .*{case.paths[6].name}"):
        case.convert(**flags)
    case.paths[6].write_bytes(content)
    read, original = [], Backbone.read
    monkeypatch.setattr(Backbone, "read", lambda *given: read.append(given[1]) or original(*given))
    split = case.convert(**flags)
    assert case.paths[6] in read and case.paths[0] not in read
    assert split.manifest == case.convert("unbroken", **flags).manifest
    assert (split.manifest.feature_width, split.manifest.classes) == (WIDTH, None)
    assert split.read(0, "boxes").shape == (37, 5)

    case.convert(split="train", **flags)
    best = case.train("visdial_fast", tiny, "--adapt")
    case.convert("coarse", boxes=16, **flags)
    with pytest.raises(InputError, match=r"holds pooled-\w+-16boxes.*on pooled-\w+-36boxes-32px"):
        case.evaluate(best, "coarse")

    dialog, stored = first_round(split, 1), (split.read(1, "features"), split.read(1, "boxes"))
    ranker = Ranker.from_checkpoint(best, device="cpu", precision="float32")
    ranked = ranker.rank(*dialog, stored)
    assert ranker.rank(*dialog, case.paths[1]) == ranked != ranker.rank(*dialog, case.paths[2])
    write_backbone(first, seed=1)
    with pytest.raises(InputError, match=r"other weights.*that backbone's hub name"):
        Ranker.from_checkpoint(best, device="cpu").rank(*dialog, case.paths[1])
    moved = Ranker.from_checkpoint(best, device="cpu", precision="float32", detector=name)
    assert moved.rank(*dialog, case.paths[1]) == ranked


def test_what_is_not_a_whole_backbone_is_refused(name, tmp_path):
    with pytest.raises(InputError, match=r"is a detr model.*siglip.*goes to --detector"):
        Backbone(write_detector(tmp_path / "detector"), CPU)
    with pytest.raises(InputError, match=r"is a dinov2 model.*goes to --backbone"):
        Detector(name, CPU)
    copy = shutil.copytree(name, tmp_path / "copy")
    shutil.copy(tmp_path / "detector/model.safetensors", copy)
    with pytest.raises(InputError, match=r"lacks \d+ weights"):
        Backbone(str(copy), CPU)
    (copy / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        Backbone(str(copy), CPU)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"images": ()}, "--backbone applies to --images"),
        ({"detector": "other"}, "--detector and --backbone"),
        ({"boxes": 20}, "square number"),
    ],
)
def test_flags_that_do_not_fit_a_backbone_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        RegionFlags(**{"images": (Path("images"),), "backbone": "name"} | flags)
