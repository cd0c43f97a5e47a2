"""Pictures that rows name by their paths, and pictures in WebDataset tars."""

import io
import pickle
import sys

import numpy as np
import pytest
import webdataset
from support.helpers import TOKENIZER
from support.row_files import write_rows
from support.vision_helpers import picture, write_backbone, write_detector

from vlfast import shard
from vlfast.data import writer
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.pretrain.sharding import shard_webdataset
from vlfast.vision.backbone import Backbone
from vlfast.vision.flags import CaptionFlags, RegionFlags
from vlfast.vision.images import Pictures
from vlfast.vision.regions import open_regions


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return {"backbone": str(write_backbone(tmp_path_factory.mktemp("vit"))), "devices": ("cpu",)}


@pytest.fixture
def reads(monkeypatch):
    names, original = [], Backbone.read
    monkeypatch.setattr(Backbone, "read", lambda s, p: names.append(str(p)) or original(s, p))
    return names


@pytest.fixture
def command(tmp_path, monkeypatch):
    TOKENIZER.save(tmp_path / "tokenizer")

    def run(*flags):
        common = "--split", "train", "--out", tmp_path, "--text-encoder", tmp_path / "tokenizer"
        monkeypatch.setattr(sys, "argv", ["shard", *map(str, (*flags, *common))])
        shard.main()
        return Split(tmp_path, "train")

    return run


def encoded(seed, kind="JPEG"):
    picture(seed).save(content := io.BytesIO(), kind)
    return content.getvalue()


def save(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(seed))
    return folder


def features(folder, count, **flags):
    """Of the first pictures, from files that are named by id."""
    flags = RegionFlags(images=(save(folder, [f"{n}.jpg" for n in range(count)]),), **flags)
    return [one["features"] for one in open_regions(flags, range(count)).starting_at(0)]


def test_a_name_finds_one_file_under_the_folders(tmp_path):
    names = "cats/1.jpg", "dogs/1.jpg", "my kitchen.JPG", "val/COCO_val_000007.jpg", "dog_2.jpg"
    folder = save(tmp_path / "photos", [*names, "../private.jpg"])
    find = Pictures([folder]).find
    for name in "cats/1.jpg", "./cats/1.jpg", "cats\\1.jpg", str(folder / "cats/1.jpg"):
        assert find(name) == folder / names[0]
    assert find("my kitchen") == folder / names[2]
    assert find("7") == find("COCO_val_000007.jpg") == folder / names[3]
    for name in "1", "1.jpg":
        with pytest.raises(InputError, match="which differ"):
            find(name)
    outside = "../private.jpg", str(tmp_path / "private.jpg")
    for name in "cat_2.jpg", "birds/1.jpg", "cats", "a\0", "x" * 5000, *outside:
        with pytest.raises(InputError, match="is not in"):
            find(name)


def test_the_rows_of_a_picture_share_one_extraction(tmp_path, backbone, reads, command):
    folder = save(tmp_path / "photos", ["cats/1.jpg", "dogs/1.jpg", "7.jpg"])
    names = ["cats/1.jpg", "dogs/1.jpg", "7", "./cats/1.jpg", "7.jpg", "dogs/1.jpg"]
    rows = [{"photo": name, "question": "w1", "A": "w2", "B": "w3", "key": "B"} for name in names]
    split = command(
        *("choices", "--rows", write_rows(tmp_path / "rows.csv", rows), "--images", folder),
        *("--columns", "image=photo", "options=A,B", "label=key"),
        *("--backbone", backbone["backbone"], "--devices", "cpu"),
    )
    table = split.items["rounds"]
    assert len(reads) == 3 and set(table["gt_index"]) == {1}
    assert table["sample"][table["place"].argsort()].tolist() == [0, 1, 2, 0, 2, 1]
    for sample, expected in enumerate(features(tmp_path / "by id", 3, **backbone)):
        np.testing.assert_array_equal(split.read(sample, "features"), expected)


class Unsafe:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.fixture
def tars(tmp_path):
    """Pictures 0 to 5, of which 1 comes twice, among samples that cannot be used."""
    first = [{"jpg": encoded(n), "txt": f"w{n} w9\n", "json": {"key": n}} for n in range(3)]
    first[1]["pyd"] = pickle.dumps(Unsafe())
    unusable = [
        {"jpg": encoded(7)[:700], "txt": "w7"},
        {"txt": "w7"},
        {"png": encoded(8, "PNG")},
        {"jpg": encoded(9), "txt": b"caf\xe9"},
    ]
    later = [{"jpg": encoded(n), "txt": f"w{n}"} for n in (3, 1, 4, 5)]
    (folder := tmp_path / "pipe:tars").mkdir()
    for number, samples in enumerate([first + unusable[:2], [], unusable[2:] + later]):
        with (folder / f"{number:05d}.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
            for key, sample in enumerate(samples):
                tar.write({"__key__": f"{number:05d}{key:04d}"} | sample)
    (folder / "00000_stats.json").write_text("{}")
    return folder


@pytest.mark.parametrize("network", ["backbone", "detector"])
def test_tars_give_the_regions_of_their_files(tmp_path, tars, backbone, command, capsys, network):
    name = backbone.get(network) or str(write_detector(tmp_path / "detector"))
    split = command("cc", "--webdataset", tars, f"--{network}", name, "--devices", "cpu")
    assert "2 with no complete picture and 2 with no caption" in capsys.readouterr().err
    sentences = [split.read_json(n)["sentences"] for n in range(split.manifest.samples)]
    assert sentences == [["w0 w9"], ["w1 w9", "w1"], ["w2 w9"], ["w3"], ["w4"], ["w5"]]
    (table,) = split.items.values()
    assert table["sample"].tolist() == [0, 1, 1, 2, 3, 4, 5]
    assert table["start"].tolist() == [0, 0, 2, 0, 0, 0, 0]
    flags = {network: name, "devices": ("cpu",)}
    for sample, expected in enumerate(features(tmp_path / "by id", 6, **flags)):
        np.testing.assert_array_equal(split.read(sample, "features"), expected)


def test_tars_resume_and_spread_over_devices(tmp_path, tars, backbone, reads, monkeypatch):
    def convert(name, **changes):
        flags = CaptionFlags(webdataset=(tars,), **backbone | changes)
        shard_webdataset(tmp_path, name, TOKENIZER, flags)
        return Split(tmp_path, name).manifest

    def append(self, sample):
        if len(self.rows("json")) == 4:
            raise KeyboardInterrupt
        original(self, sample)

    unbroken, original = convert("unbroken"), writer.SplitWriter.append
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.SplitWriter, "append", append)
        convert("resumed")
    reads.clear()
    assert convert("resumed") == unbroken and len(reads) == 2
    monkeypatch.setattr("vlfast.vision.extraction.START_METHOD", "fork")
    assert convert("spread", devices=("cpu", "cpu")) == unbroken


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: content.index(b"000020003.jpg")],
        lambda content: content[:3000],
        lambda content: content.replace(b"000020001.jpg", b"000020001.jpf"),
        lambda content: b"<html>" + content,
    ],
)
def test_a_damaged_tar_is_named(tmp_path, tars, backbone, damage):
    (path := tars / "00002.tar").write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"00002.tar is not a whole WebDataset tar.*Fetch it"):
        shard_webdataset(tmp_path, "train", TOKENIZER, CaptionFlags(webdataset=(tars,), **backbone))
