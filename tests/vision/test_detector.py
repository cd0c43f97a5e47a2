"""The detector against `transformers` as it comes, alone and in batches."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.vision_helpers import (
    EDGES,
    LABELS,
    QUERIES,
    WIDTH,
    picture,
    write_detector,
    write_images,
)
from torchvision.ops import box_convert, roi_align

from vlfast.data.sources import Extractor
from vlfast.errors import InputError
from vlfast.vision import stream
from vlfast.vision.detector import Detector, input_shape, pool_boxes
from vlfast.vision.network import FAMILIES

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return write_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def arrays(found):
    regions = found.regions
    return regions.features, regions.boxes, regions.classes, found.labels, found.scores


@torch.no_grad()
def stock(name, image, device="cpu", bf16=False):
    """The features, boxes as fractions, and logits of every query."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(name).to(device)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    inputs = inputs.to(device)
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        output = model(**inputs)
        backbone = getattr(model.model.backbone, "conv_encoder", model.model.backbone)
        maps = backbone(inputs.pixel_values, inputs.pixel_mask)[-1][0].float().cpu()
    boxes = box_convert(output.pred_boxes[0].float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
    cells = boxes * torch.tensor(maps.shape[:1:-1] * 2)
    features = roi_align(maps, [cells], 1, aligned=True).flatten(1)
    return features, boxes, output.logits[0].float().cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "timm"), [*((family, False) for family in FAMILIES), ("detr", True)]
)
def test_boxes_are_those_of_the_stock_model(family, timm, device, tmp_path):
    name = write_detector(tmp_path, family, timm=timm)
    image = picture(0, 128, 96)  # which neither side resizes
    image.save(tmp_path / "a.png")
    detector = Detector(name, torch.device(device))
    found = detector.detect(tmp_path / "a.png")

    features, boxes, logits = stock(name, image)
    if family == "detr":
        confidences = logits.softmax(1)[:, :-1]
        classes = torch.cat([1 - confidences.sum(1, keepdim=True), confidences], 1)
    else:
        confidences = logits.sigmoid()
        odds = torch.cat([torch.ones(QUERIES, 1), confidences / (1 - confidences)], 1)
        classes = odds / odds.sum(1, keepdim=True)
    scores, labels = confidences.max(1)
    boxes *= torch.tensor([128, 96] * 2)
    # Matched by box, since rounding may swap two queries of nearly equal score.
    best = torch.cdist(torch.tensor(found.regions.boxes).double(), boxes.double()).argmin(1)
    assert len(best.unique()) == 36 and len(detector.class_names) == 1 + LABELS
    np.testing.assert_allclose(found.scores, scores.topk(36).values, atol=1e-4)
    for got, expected in zip(
        arrays(found), (features, boxes, classes, labels + 1, scores), strict=True
    ):
        np.testing.assert_allclose(got, expected[best], atol=1e-4 * expected.max().item())


@pytest.mark.parametrize("device", DEVICES)
def test_resizing_is_the_processors(name, device, tmp_path):
    detector = Detector(name, torch.device(device))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    noise = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    for image in noise, noise[:60, :40]:
        got = detector.prepare(detector.read(Image.fromarray(image))).values.cpu()
        expected = processor(image, return_tensors="pt").pixel_values
        # The processor rounds to whole grey levels after each of its two passes.
        torch.testing.assert_close(
            got, expected, rtol=0, atol=1.01 / 255 / min(processor.image_std)
        )


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_rounds_no_worse_than_autocast(name, device, tmp_path):
    image = picture(0, 128, 96)
    image.save(tmp_path / "a.png")
    found = Detector(name, torch.device(device), torch.bfloat16, QUERIES).detect(tmp_path / "a.png")

    def summary(features, boxes, scores):  # which the order of the queries does not change
        return [np.sort(np.asarray(values), 0) for values in (features, boxes, scores)]

    exact, rounded = (
        summary(features, boxes, logits.softmax(1)[:, :-1].amax(1))
        for features, boxes, logits in (stock(name, image), stock(name, image, device, bf16=True))
    )
    ours = summary(found.regions.features, found.regions.boxes / ([128, 96] * 2), found.scores)
    for got, expected, theirs in zip(ours, exact, rounded, strict=True):
        assert 1e-5 < np.linalg.norm(got - expected) <= 3 * np.linalg.norm(theirs - expected)


def test_pooling_takes_the_mean_under_each_box():
    maps = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor(
        [[[0, 0, 1, 1], [0.25, 0.5, 0.75, 1]], [[0.5, 0, 1, 0.25], [0, 0, 0.125, 1]]]
    )
    parts = maps[0], maps[0, :, 2:, 2:6], maps[1, :, :1, 4:], maps[1, :, :, :1]
    expected = torch.stack([part.mean((1, 2)) for part in parts]).view(2, 2, 3)
    torch.testing.assert_close(pool_boxes(maps, boxes), expected)


def test_shapes_are_few_and_barely_stretched():
    assert input_shape(480, 640, 800, 1333) == (800, 1066)
    assert input_shape(640, 427, 800, 1333) == (1200, 800)
    assert input_shape(1, 5000, 800, 1333) == (66, 1333)
    sizes = np.random.default_rng(0).integers(320, 641, (2000, 2)).tolist()
    shapes = [input_shape(*size, 800, 1333) for size in sizes]
    assert len(set(shapes)) <= 21 and np.max(shapes) == 1333
    stretch = np.divide(*np.divide(shapes, sizes).T)
    assert np.abs(np.log(stretch)).max() < 0.05


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        pytest.param("cuda", torch.float32, marks=needs_gpu),
        pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
    ],
)
@pytest.mark.parametrize("patience", [2, 1024])
def test_an_image_does_not_depend_on_its_batch(
    name, device, dtype, patience, tmp_path, monkeypatch
):
    monkeypatch.setattr(stream, "PATIENCE", patience)
    paths = write_images(tmp_path, range(19))
    detector = Detector(name, torch.device(device), dtype)
    alone = [detector.detect(path) for path in paths]
    assert not np.allclose(alone[0].regions.features, alone[4].regions.features, atol=0.01)

    sizes, start = [], detector.start
    monkeypatch.setattr(
        detector, "start", lambda images: sizes.append(len(images)) or start(images)
    )
    detector.batch_size = 8
    for got, expected in zip(stream.detect_files(detector, paths), alone, strict=True):
        assert got.regions.features.shape == (36, WIDTH)
        for one, other in zip(arrays(got), arrays(expected), strict=True):
            np.testing.assert_allclose(one, other, atol=1e-4 * other.max())
    assert max(sizes) == (2 if patience == 2 else 8) and sum(sizes) == 19


@pytest.mark.parametrize("device", DEVICES)
def test_images_before_a_damaged_one_come_first(name, device, tmp_path):
    paths = write_images(tmp_path, range(9))
    paths[6].write_bytes(b"")
    detector, found = Detector(name, torch.device(device)), []
    detector.batch_size = 8
    with pytest.raises(InputError, match=paths[6].name):
        found.extend(stream.detect_files(detector, paths))
    assert len(found) == 6


@needs_gpu
def test_a_batch_never_waits_for_cuda(name, tmp_path):
    (path,) = write_images(tmp_path, [0])
    detector = Detector(name, torch.device("cuda"), torch.bfloat16)
    expected = detector.detect(path)
    torch.cuda.set_sync_debug_mode("error")
    try:
        running = detector.start([detector.prepare(detector.read(path))])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_array_equal(running.wait()[0].regions.features, expected.regions.features)


def test_the_source_identifies_weights_and_settings(name, tmp_path):
    def identity(name, **settings):
        extractor = Detector(str(name), CPU, **settings).extractor
        assert Extractor.parse(str(extractor)) == extractor
        return extractor.identity

    copy = shutil.copytree(name, tmp_path / "a copy (2)")
    first = identity(name)
    assert first == identity(copy, dtype=torch.bfloat16, shortest_edge=EDGES[0])
    processor = copy / "preprocessor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"image_std": [1, 1, 1]}))
    others = [identity(copy), identity(name, boxes=10), identity(name, shortest_edge=64)]
    others.append(identity(write_detector(tmp_path / "other", seed=1)))
    processor.unlink()
    others.append(identity(copy))
    assert len({first, *others}) == 6 and others[-1].endswith("-800px")


def test_what_is_not_a_detector_is_refused(name, tmp_path):
    with pytest.raises(InputError, match="Cannot load the detector"):
        Detector(str(tmp_path), CPU)
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"is a bert model.*detr"):
        Detector(str(tmp_path), CPU)
    transformers.AutoModel.from_pretrained(name).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks \d+ weights, such as bbox_predictor"):
        Detector(str(tmp_path), CPU)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="Cannot load the detector"):
        Detector(str(tmp_path), CPU)
