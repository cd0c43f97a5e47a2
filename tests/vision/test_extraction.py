"""From image files to shards, and on to training, evaluation and ranking."""

import json
import os
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
from support.helpers import TINY, TOKENIZER, WORDS, write_checkpoint
from support.image_shards import IDS, Case, first_round
from support.vision_helpers import LABELS, WIDTH, picture, write_detector

from vlfast import shard
from vlfast.data import writer
from vlfast.data.reader import Split
from vlfast.data.sources import DEFAULT_DETECTOR
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint
from vlfast.visdial import Ranker
from vlfast.vision.detector import Detector
from vlfast.vision.flags import RegionFlags
from vlfast.vision.regions import open_regions

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return write_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture
def case(tmp_path, detector):
    return Case(tmp_path, detector=detector)


@pytest.fixture
def read(monkeypatch):
    """The paths that a detector has read."""
    paths, original = set(), Detector.read
    monkeypatch.setattr(
        Detector, "read", lambda self, path: paths.add(path) or original(self, path)
    )
    return paths


def checkpoint_for(split, folder):
    config = replace(TINY, v_feature_size=WIDTH, v_target_size=1 + LABELS)
    return write_checkpoint(folder, config, split.manifest.feature_source)


def test_the_command_stores_each_images_regions(case, tmp_path, monkeypatch):
    TOKENIZER.save(tmp_path / "tokenizer")
    arguments = [
        *("shard", "visdial", "--dialogs", case.dialogs, "--split", "val", "--out", tmp_path),
        *("--text-encoder", tmp_path / "tokenizer", "--images", *case.images),
        *("--detector", case.detector, "--boxes", 7, "--devices", "cpu"),
    ]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    shard.main()
    split, detector = Split(tmp_path, "val"), Detector(case.detector, torch.device("cpu"), boxes=7)
    assert (split.manifest.feature_width, split.manifest.classes) == (WIDTH, 1 + LABELS)
    assert split.manifest.feature_source == str(detector.extractor)
    assert set(split.items["rounds"]["regions"]) == {8}
    for sample, path in enumerate(case.paths):
        found = detector.detect(path)
        regions = found.regions
        np.testing.assert_array_equal(
            split.read(sample, "features")[1:], np.float16(regions.features)
        )
        np.testing.assert_array_equal(
            split.read(sample, "classes")[1:], np.float16(regions.classes)
        )
        assert split.read(sample, "labels").tolist() == [0, *found.labels]
        corners = split.read(sample, "boxes")[1:, :4] * ([regions.width, regions.height] * 2)
        np.testing.assert_allclose(corners, regions.boxes, rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"images": ("a",), "features": ("b",)}, "Give one of them"),
        ({"images": ("a",), "feature_source": "mine"}, "describes --features"),
        ({"features": ("a",), "shortest_edge": 600}, "--shortest-edge applies to --images"),
        ({"images": ("a",), "boxes": 0}, "--boxes must"),
        ({"images": ("a",), "shortest_edge": 8}, "--shortest-edge must"),
    ],
)
def test_flags_that_disagree_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        RegionFlags(**flags)


def test_missing_images_are_listed_before_the_detector_loads(case):
    with pytest.raises(InputError, match=r"5 of 9 images.*104, 105, 106, 107, 108\."):
        case.convert(images=case.images[:1], detector=str(case.folder / "absent"))


def test_failed_downloads_can_be_skipped(case, capsys):
    flags = RegionFlags(images=case.images, detector=case.detector, devices=("cpu",))
    expected = list(open_regions(flags, [100, 104]).starting_at(1))
    case.paths[1].write_text("<html>Not found</html>")
    case.paths[2].write_bytes(case.paths[2].read_bytes()[:-200])
    source = open_regions(flags, [99, 100, 101, 102, 104], skip_missing=True)
    assert source.image_ids == [100, 104]
    assert "Skipping 2 files" in capsys.readouterr().err
    np.testing.assert_equal(list(source.starting_at(1)), expected)
    for image_ids, message in ([99], "1 of 1 images"), ([99, 101], "No file is"):
        with pytest.raises(InputError, match=message):
            open_regions(flags, image_ids, skip_missing=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shard_bytes", [30_000, 1 << 20])  # three samples a shard, or all
def test_a_damaged_image_costs_no_finished_work(
    case, read, device, shard_bytes, monkeypatch, capsys
):
    monkeypatch.setattr(writer, "SHARD_BYTES", shard_bytes)
    unbroken = case.convert("unbroken", devices=(device,)).manifest
    assert len(unbroken.shards) == (3 if shard_bytes == 30_000 else 1)
    contents = {index: case.paths[index].read_bytes() for index in (4, 7)}
    for index, content in contents.items():
        case.paths[index].write_bytes(content[:-200])
    for index, content in contents.items():
        for _ in range(2):
            with pytest.raises(InputError, match=case.paths[index].name):
                case.convert(devices=(device,))
            assert f"{index} samples stay" in capsys.readouterr().err
        case.paths[index].write_bytes(content)
    read.clear()
    assert case.convert(devices=(device,)).manifest == unbroken  # with each file's SHA-256
    assert read == set(case.paths[7:])


@pytest.mark.parametrize(("change", "kept"), [("image", 3), ("boxes", 0), ("place", 8)])
def test_only_what_a_change_touches_is_made_again(case, read, change, kept, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 30_000)
    case.paths[8].write_bytes(b"")
    with pytest.raises(InputError, match=case.paths[8].name):
        case.convert()
    picture(8).save(case.paths[8])
    flags = {"boxes": 35} if change == "boxes" else {}
    if change == "image":
        picture(0).save(case.paths[4])
    elif change == "place":
        case.detector = str(shutil.copytree(case.detector, case.folder / "moved"))
    read.clear()
    resumed = case.convert(**flags)
    assert read == set(case.paths[kept:])
    assert resumed.manifest == case.convert("unbroken", **flags).manifest


@pytest.mark.parametrize("device", DEVICES)
def test_several_devices_give_the_shards_of_one(case, device, monkeypatch):
    if device == "cpu":  # which saves importing everything again
        monkeypatch.setattr("vlfast.vision.extraction.START_METHOD", "fork")
    unbroken = case.convert("one device", devices=(device,)).manifest
    content = case.paths[7].read_bytes()
    case.paths[7].write_bytes(b"")
    with pytest.raises(InputError, match=rf"^Cannot read the image .*{case.paths[7].name}"):
        case.convert(devices=(device, device))
    case.paths[7].write_bytes(content)
    assert case.convert(devices=(device, device)).manifest == unbroken


def test_width_and_classes_flow_into_the_model(case, tiny, tmp_path):
    source = case.convert(split="train").manifest.feature_source
    fingerprint = case.convert().manifest.fingerprint
    with pytest.raises(InputError, match=r"holds extracted-.*--adapt"):
        case.train("visdial_fast", tiny)
    best = case.train("visdial_fast", tiny, "--adapt")
    checkpoint = load_checkpoint(best)
    assert checkpoint.feature_source == source
    assert (checkpoint.config.v_feature_size, checkpoint.config.v_target_size) == (
        WIDTH,
        1 + LABELS,
    )

    scores = case.evaluate(best)
    moved = case.convert("moved", detector=str(shutil.copytree(case.detector, tmp_path / "copy")))
    assert moved.manifest.fingerprint == fingerprint
    np.testing.assert_array_equal(case.evaluate(best, "moved"), scores)
    case.convert("other", detector=write_detector(tmp_path / "other detector", seed=1))
    with pytest.raises(InputError, match="was trained on extracted-"):
        case.evaluate(best, "other")


@pytest.mark.parametrize("device", DEVICES)
def test_ranking_a_path_uses_the_stored_features(case, read, device, tmp_path):
    split = case.convert(devices=(device,), boxes=9, shortest_edge=72)
    ranker = Ranker.from_checkpoint(checkpoint_for(split, tmp_path / "model"), device=device)
    dialog, seen = first_round(split, 0), set()
    for sample, path in enumerate(case.paths):
        stored = split.read(sample, "features"), split.read(sample, "boxes")
        ranked = ranker.rank(*dialog, path)
        assert ranked == ranker.rank(*dialog, stored)
        seen.add(tuple(ranked))
    assert len(seen) > 1
    read.clear()
    assert ranker.rank(*dialog, str(path)) == ranked and not read
    shutil.copy(case.paths[0], path)
    assert ranker.rank(*dialog, path) == ranker.rank(*dialog, case.paths[0]) != ranked
    with pytest.raises(InputError, match=r"Cannot read the image absent\.jpg"):
        ranker.rank(*dialog, "absent.jpg")


def test_ranking_a_path_needs_the_same_detector(case, tiny, tmp_path):
    first = shutil.copytree(case.detector, tmp_path / "first")
    split = case.convert(detector=os.path.relpath(first))
    model, arguments = (
        checkpoint_for(split, tmp_path / "model"),
        (*first_round(split, 0), case.paths[0]),
    )
    expected = Ranker.from_checkpoint(model, device="cpu").rank(*arguments)
    write_detector(first, seed=1)
    with pytest.raises(InputError, match=r"first has other weights.*detector="):
        Ranker.from_checkpoint(model, device="cpu").rank(*arguments)
    shutil.rmtree(first)
    with pytest.raises(InputError, match=r"(?s)first is not a folder.*detector="):
        Ranker.from_checkpoint(model, device="cpu").rank(*arguments)
    assert (
        Ranker.from_checkpoint(model, device="cpu", detector=case.detector).rank(*arguments)
        == expected
    )
    with pytest.raises(InputError, match="trained on test features"):
        Ranker.from_checkpoint(tiny, device="cpu").rank(*arguments)


@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_any_number_of_options_is_ranked(attention, tmp_path):
    text_only = replace(TINY, two_stream=False)
    model = write_checkpoint(tmp_path, text_only, attention=attention)
    ranker = Ranker.from_checkpoint(model, device="cpu")
    options = [f"{first} {second}" for first in WORDS for second in WORDS]  # more than one pass
    ranked = ranker.rank("w1", [], "w2", options, "ignored.jpg")
    scores = dict(ranked)
    assert sorted(scores) == sorted(options)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    for few in options[-1:], options[:2], options[::15]:
        expected = {option: scores[option] for option in few}
        assert dict(ranker.rank("w1", [], "w2", few)) == pytest.approx(expected, abs=1e-5)


def test_photos_to_ranks_with_the_real_detector(tmp_path):
    photos = {"chelsea.png": 17, "astronaut.png": 1, "coffee.png": 47}  # COCO's cat, person, cup
    case = Case(tmp_path, DEFAULT_DETECTOR, len(photos))
    case.images = (tmp_path / "photos",)
    case.images[0].mkdir()
    paths = [
        shutil.copy(Path(skimage.data_dir, name), case.images[0] / f"{image_id}.png")
        for image_id, name in zip(IDS, photos, strict=False)
    ]
    split = case.convert(shortest_edge=240)
    shutil.copytree(split.folder, tmp_path / "data" / "train")
    for sample, label in enumerate(photos.values()):
        assert split.read(sample, "features").shape == (37, 2048)
        assert split.read(sample, "classes")[:, 1 + label].max() > 0.9
        assert 1 + label in split.read(sample, "labels")[1:4]

    (tmp_path / "sizes.json").write_text(json.dumps(asdict(TINY)))
    text = write_checkpoint(tmp_path / "start", replace(TINY, two_stream=False))
    text = case.train("visdial_text_fast", text)
    both = case.train("visdial_fast", text, "--model-config", tmp_path / "sizes.json")
    dense = case.train("visdial_dense", both)
    config = load_checkpoint(dense).config
    assert (config.v_feature_size, config.v_target_size) == (2048, 92)

    scores, ranker = case.evaluate(dense), Ranker.from_checkpoint(dense, device="cpu")
    dialog = first_round(split, 0)
    ranked = ranker.rank(*dialog, paths[0])
    assert dict(ranked) == pytest.approx(dict(zip(dialog[3], scores[0], strict=True)), abs=1e-6)
    assert ranked == ranker.rank(*dialog, (split.read(0, "features"), split.read(0, "boxes")))
    assert ranked != ranker.rank(*dialog, paths[1])
