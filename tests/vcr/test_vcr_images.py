"""`shard vcr --images`: the ResNet's features, the masks, the new tags, and bad files."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
import torch
import torchvision
from matplotlib.path import Path as Outline
from PIL import Image
from safetensors.torch import save_file
from support.vision_helpers import picture, write_detector
from torchvision.transforms import functional

from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.vcr.cnn import extraction
from vlfast.vcr.cnn.demo import CPU, random_resnet
from vlfast.vcr.cnn.extraction import Extraction, Scene
from vlfast.vcr.cnn.pictures import Picture, grid_mask, stack
from vlfast.vcr.cnn.weights import load_resnet
from vlfast.vcr.prepare import from_images
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.sharding import shard_vcr

CANVAS = (96, 48)
BOXES = [[4, 6, 30, 40, 0.9], [20, 2, 60, 30, 0.8]]
METADATA = {"boxes": BOXES, "segms": [[[[4, 6], [30, 6], [4, 40]]], []], "width": 64, "height": 48}


def write_questions(folder, nouns, objects=("person", "dining table")):
    """One image for each noun, which its first answer uses."""
    with (folder / "val.jsonl").open("w") as file:
        for number, noun in enumerate(nouns):
            choices = [[[0], "has", "a", noun, "."], ["no"], [[1]], ["yes"]]
            question = {"annot_id": f"val-{number}", "img_id": f"val-{number}", "objects": objects}
            question |= {"img_fn": f"é/{number}.jpg", "metadata_fn": f"é/{number}.json"}
            question |= {"question": ["why", "?"], "answer_label": 0, "rationale_label": 1}
            question |= {"answer_choices": choices, "rationale_choices": [["so"]] * 4}
            print(json.dumps(question), file=file)
    (folder / "é").mkdir()
    return folder / "val.jsonl"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_file(random_resnet(50), folder / "model.safetensors")
    write_detector(folder / "detector")
    config = json.loads((path := folder / "detector/config.json").read_text())
    path.write_text(json.dumps(config | {"id2label": dict.fromkeys(config["id2label"], "Cup")}))
    return folder


@pytest.fixture
def given(models, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(from_images, "CANVAS", CANVAS)
    annotations = write_questions(tmp_path, ["cup", "plan", "cup", "cup"])
    for number in range(4):
        picture(number).save(tmp_path / f"é/{number}.jpg")
        (tmp_path / f"é/{number}.json").write_text(json.dumps(METADATA))
    how = {"resnet_weights": str(models), "text_encoder": str(tiny), "device": "cpu"}
    how |= {"store_images": True, "no_new_tags": True}
    return VcrInputs(annotations, "val", tmp_path / "data", tmp_path, **how)


@pytest.fixture
def tagged(given, models, nltk_data):
    return replace(given, no_new_tags=False, detector=str(models / "detector"), min_score=0.0)


def shard(given):
    shard_vcr(given)
    return Split(given.out, "val")


def extract(resnet, scenes, canvas, device=CPU, start=0):
    numbers = range(len(scenes))
    with ExitStack() as threads:
        work = Extraction(resnet, numbers, scenes.__getitem__, canvas, False, device, 2)
        read = work.images(threads, {}, {}).read
        return [read(number) for number in numbers[start:]]


@pytest.mark.parametrize("depth", [50, 101])
def test_features_are_those_of_torchvisions_resnet(tmp_path, depth):
    with torch.device("meta"):
        net = torchvision.models.get_model(f"resnet{depth}")
    torch.manual_seed(depth)
    for name, tensor in net.to_empty(device="cpu").eval().state_dict().items():
        if tensor.dim() > 1:
            tensor.uniform_(-1, 1).mul_(1.5 * tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(*(0.7, 1.3) if name.endswith(("weight", "var")) else (-0.2, 0.2))
    torch.save(net.state_dict(), tmp_path / "resnet.pth")
    if depth == 50:
        for layer in net.layer2, net.layer3:
            layer[0].conv1.stride, layer[0].conv2.stride = (2, 2), (1, 1)
        net.layer4[0].conv2.stride = net.layer4[0].downsample[0].stride = (1, 1)

    image, box = picture(0, 101, 96), [10.0, 20, 70, 90]  # halved to 50 x 48, with 23 at each side
    padded = functional.pad(image.resize((50, 48), Image.Resampling.BILINEAR), [23, 0])
    pixels = functional.to_tensor(padded)
    pixels = functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        maps = torch.nn.Sequential(*list(net.children())[:7])(pixels[None])
        boxes = [torch.tensor([[23.0, 0, 73, 48], [28, 10, 58, 45]])]
        rois = torchvision.ops.roi_align(maps, boxes, 7, 1 / 16, -1, aligned=False)
        expected = net.layer4(rois).mean((2, 3))

    resnet = load_resnet(str(tmp_path / "resnet.pth"))
    ((found, _),) = extract(resnet, [Scene(np.asarray(image), np.array([box]), [[]])], CANVAS)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)
    assert (expected[0] - expected[1]).abs().max() > 1e-2


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batches_give_each_image_its_own_features(models, monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    boxes = np.array(BOXES, np.float32)[:, :4]
    scenes = [Scene(np.asarray(picture(n, 64, 48 + n)), boxes[: n % 3], []) for n in range(5)]
    resnet = load_resnet(str(models))
    alone = [rows for rows, _ in extract(resnet, scenes, CANVAS)]
    monkeypatch.setattr(extraction, "BATCH", {device: 3})
    rounding = 1e-5
    if device == "cuda":  # which computes in bf16
        lowered = [
            resnet.frozen()(stack([Picture.fit(s.image, s.boxes, CANVAS)], CANVAS), torch.bfloat16)
            for s in scenes
        ]
        rounding = np.abs(np.concatenate(lowered) - np.concatenate(alone)).max()
    batched = [rows for rows, _ in extract(resnet, scenes, CANVAS, torch.device(device), start=1)]
    assert np.abs(np.concatenate(batched) - np.concatenate(alone[1:])).max() <= 3 * rounding


def test_masks_agree_with_matplotlib():
    rng = np.random.default_rng(0)
    for _ in range(100):
        box = np.sort(rng.uniform(0, 100, (2, 2)), 0).ravel()
        polygons = [rng.uniform(0, 100, (rng.integers(3, 9), 2)) for _ in range(rng.integers(3))]
        xs, ys = (np.linspace(box[axis], box[axis + 2], 29)[1::2] for axis in (0, 1))
        points = [(x, y) for y in ys for x in xs]
        inside = [np.zeros(196, bool), *(Outline(p).contains_points(points) for p in polygons)]
        assert (grid_mask(box, polygons).ravel() == np.any(inside, 0)).all()


def test_stored_images_keep_their_boxes_and_masks(given, tmp_path, capsys):
    short = METADATA | {"segms": [[[[4, 6], [30, 40]], []], None]}
    (tmp_path / "é/1.json").write_text("\ufeff" + json.dumps(short), "utf-8")
    (tmp_path / "é/2.json").write_text(json.dumps({"boxes": BOXES}))
    split = shard(given)
    assert "6 objects have no polygon" in capsys.readouterr().err
    assert split.read(0, "boxes").tolist() == [[0, 0, 64, 48], *(box[:4] for box in BOXES)]
    filled = [split.read(sample, "masks").mean((1, 2)).round(1).tolist() for sample in range(3)]
    assert filled == [[1, 0.5, 0], [1, 0, 0], [1, 0, 0]]
    stored = Picture.decode(split.read(3, "jpeg"), split.read(3, "boxes"))
    assert np.abs(stored.pixels - np.asarray(Image.open(tmp_path / "é/3.jpg"), int)).mean() < 2

    scenes = stack([stored] * 2, CANVAS, np.array([[0.0, 0.5], [0.999, 0.5]]))
    assert scenes.boxes[[0, 3]].tolist() == [[0, 0, 0, 64, 48], [1, 32, 0, 96, 48]]
    assert (scenes.pixels[1, :, 32:].numpy() == stored.pixels).all()
    assert not scenes.pixels[1, :, :32].any()


def test_a_new_tag_is_the_mean_of_its_labels_detections(tagged, models, tmp_path, capsys):
    split = shard(tagged)
    said = capsys.readouterr().err
    assert "3 of 4 images have a word" in said
    assert "new tags in 18.8% of answers and 0.0% of rationales" in said
    assert split.rows("features").tolist() == [4, 3, 4, 4]

    path = tmp_path / "é/2.jpg"
    boxes = from_images.Detector(tagged.detector, CPU).detect(path).regions.boxes
    scene = Scene(np.asarray(Image.open(path)), boxes, [])
    ((rows, _),) = extract(load_resnet(str(models)), [scene], CANVAS)
    np.testing.assert_allclose(split.read(2, "features")[3], rows[1:].mean(0), 1e-3, 1e-4)
    none = shard(replace(tagged, min_score=1.0, overwrite=True))
    assert none.manifest.details["new_tag_shares"]["answers"] == 0


@pytest.mark.parametrize(("broken", "detected", "extracted"), [(3, 1, 4), (1, 0, 3)])
def test_replacing_a_corrupt_image_loses_no_work(
    tagged, tmp_path, monkeypatch, broken, detected, extracted
):
    expected = shard(replace(tagged, out=tmp_path / "unbroken")).manifest
    whole = (path := tmp_path / f"é/{broken}.jpg").read_bytes()
    path.write_bytes(whole[:-200])
    with pytest.raises(InputError, match=f"Cannot read the image .*{broken}.jpg"):
        shard(tagged)
    path.write_bytes(whole)

    seen, loaded, detect, load = [], [], from_images.detect_files, from_images.ImageFiles.load
    monkeypatch.setattr(from_images, "detect_files", lambda d, p: seen.extend(p) or detect(d, p))
    monkeypatch.setattr(from_images.ImageFiles, "load", lambda s, n: loaded.append(n) or load(s, n))
    assert shard(tagged).manifest == expected
    assert (len(seen), len(loaded)) == (detected, extracted)
    assert not tagged.detections_journal.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": BOXES[:1]}, "of question val-2, has 1 boxes for 2 objects"),
        ({"segms": [[]]}, "has 1 lists of polygons for 2 objects"),
        ({"boxes": [BOXES[0], [20, 20, 10, 10]]}, "which is not two corners"),
        ({"boxes": [BOXES[0], [1, 2, 3]]}, r"2.json: .*boxes\[1\]"),
        ({"boxes": [BOXES[0], [70, 2, 80, 9]]}, r"2.json.*Box 1, .* lies outside the image"),
        ({"width": 64, "height": 64}, "is 64x48 when upright, but .* one of 64x64"),
        ({"width": 48, "height": 64}, "outside the image.*swapped"),
    ],
)
def test_metadata_must_fit(given, tmp_path, change, message):
    (tmp_path / "é/2.json").write_text(json.dumps(METADATA | change))
    with pytest.raises(InputError, match=message):
        shard(given)


def test_missing_files_and_wrong_flags(given, tmp_path):
    for changes, message in [
        ({"images": None}, "--resnet-weights needs --images"),
        ({"attribute_features": tmp_path}, "each supplies the features"),
        ({"min_score": 0.2}, "--no-new-tags or --min-score"),
        ({"min_score": 50, "no_new_tags": False}, "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            replace(given, **changes | {"device": None})
    (tmp_path / "é/1.jpg").unlink()
    (tmp_path / "é/3.json").unlink()
    with pytest.raises(InputError, match=r"lacks 2 of the 8 files .*1.jpg, .*3.json"):
        shard(given)
    given.annotations.write_text(given.annotations.read_text().replace("img_fn", "name"))
    with pytest.raises(InputError, match=r"line 1: .*needs img_fn"):
        shard(given)


def test_weights_are_known_by_their_values(models, tmp_path):
    weights, source = random_resnet(50), load_resnet(str(models)).source
    torch.save(weights | {"fc.bias": torch.zeros(3)}, path := tmp_path / "same.pth")
    assert load_resnet(str(path)).source == source
    weights["layer4.2.bn3.bias"][0] += 1
    torch.save(weights, path)
    assert load_resnet(str(path)).source != source
    del weights["layer2.3.conv1.weight"]
    torch.save(weights, path)
    with pytest.raises(InputError, match=r"differs from ResNet-50 in backbone\.5\.3\.conv1"):
        load_resnet(str(path))
    shutil.copy(models / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text('{"architecture": "resnetaa50"}')
    with pytest.raises(InputError, match="is a resnetaa50"):
        load_resnet(str(tmp_path))


def test_real_models_ground_a_cat(tiny, nltk_data, tmp_path):
    annotations = write_questions(tmp_path, ["cat"], ["cat", "cat"])
    Image.fromarray(skimage.data.chelsea()[100:]).save(tmp_path / "é/0.jpg")
    boxes = [[0, 0, 400, 200], [410, 0, 450, 30]]  # the cat, and the wall
    (tmp_path / "é/0.json").write_text(json.dumps({"boxes": boxes}))
    how = {"resnet_weights": "timm/resnet50.a1_in1k", "text_encoder": str(tiny), "device": "cpu"}
    split = shard(VcrInputs(annotations, "val", tmp_path / "data", tmp_path, **how))
    assert split.manifest.details["resnet_weights"] == "timm/resnet50.a1_in1k"
    _, cat, wall, tag = torch.from_numpy(split.read(0, "features")).float()
    assert len(tag) == 2048
    assert torch.cosine_similarity(tag, cat, 0) > 0.9 > torch.cosine_similarity(tag, wall, 0)
