"""The commands `verify` and `inspect`."""

import hashlib
import re
import shutil
import sys
from dataclasses import replace

import pytest
import safetensors.numpy
from support.data_files import small_tokenizer
from support.splits import arrays, fill

from vlfast import shard
from vlfast.data import writer
from vlfast.data.manifest import Manifest
from vlfast.data.reader import Split
from vlfast.data.writer import write_split


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shard", *map(str, arguments)])
        shard.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 30000)
    with write_split(tmp_path, "train") as split:
        fill(split)
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    return tmp_path


def test_every_bad_file_is_named(data, run):
    assert run("verify", data) == f"{data / 'train'}: ok\n{data / 'val'}: ok\n"
    shutil.copytree(data / "train", data / "test")
    (data / "test/manifest.json").unlink()
    (data / "train/shard-000000.tar").unlink()
    for name, end in (
        ("shard-000001.tar", b""),
        ("shard-000002.tar", b"!"),
        ("index.safetensors", b"!"),
    ):
        path = data / "train" / name
        path.write_bytes(path.read_bytes()[:-1] + end)
    with pytest.raises(SystemExit) as stop:
        run("verify", "--data", data)
    assert re.findall(rf"{data}/(\S+?):? (\w+)", stop.value.code) == [
        ("test/manifest.json", "No"),
        ("train/index.safetensors", "does"),
        ("train/shard-000000.tar", "cannot"),
        ("train/shard-000001.tar", "has"),
        ("train/shard-000002.tar", "does"),
    ]
    assert run("verify", data, "--split", "val").endswith(f"{data / 'val'}: ok\n")


@pytest.mark.parametrize(
    ("key", "place", "value", "message"),
    [
        ("spans/features", (29, 1), 2**60, "features of sample 29 outside shard-00000[1-9]"),
        ("spans/features", (0, 1), 1000, "features of sample 0 outside shard-000000"),
        ("spans/json", (3, 0), -1, "json of sample 3 outside"),
        ("items/pairs/sample", 5, 30, "pairs that name no sample"),
        ("checksums", 2, 0, "checksums of the shards' pages"),
        ("spans/tokens", None, None, "one span of tokens a sample"),
        ("items/pairs/sample", None, None, "the 60 rows of the table pairs"),
    ],
)
def test_an_index_that_is_wrong_under_its_checksum(data, run, key, place, value, message):
    path, manifest = data / "val/index.safetensors", Manifest.read(data / "val")
    index = safetensors.numpy.load_file(path)
    if place is None:
        index[key] = index[key][1:]
    else:
        index[key][place] = value
    safetensors.numpy.save_file(index, path)
    manifest = replace(manifest, index_sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    (data / "val/manifest.json").write_bytes(manifest.to_json())
    with pytest.raises(SystemExit, match=f"val/index.safetensors .*{message}"):
        run("verify", data)


def test_an_unfinished_conversion_is_reported(data, run):
    with pytest.raises(KeyboardInterrupt), write_split(data, "v1.0", inputs={}) as split:
        split.resume()
        for sample in range(10):
            split.add(str(sample), {}, arrays(sample))
        raise KeyboardInterrupt
    message = "v1.0 is unfinished, with 1 shards done"
    with pytest.raises(SystemExit, match=message):
        run("verify", data)
    assert message in run("inspect", data)
    assert message not in run("inspect", data, "--split", "val")


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_the_wrong_folder(data, run, command):
    for arguments, message in [
        ([], "Name one data set"),
        ([data, "--data", data / "val"], "Name one data set"),
        ([data / "absent"], "is not a folder"),
        (["http://127.0.0.1/shards"], "reads local folders"),
        ([data / "val"], "is a single split"),
        ([data, "--split", "dev"], "no split 'dev', only train, val"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(command, *arguments)


def test_inspect(data, run):
    lines = [" ".join(line.split()) for line in run("inspect", data, "--split", "val").split("\n")]
    shards = Split(data, "val").manifest.shards
    assert lines[:7] == [
        str(data / "val"),
        "method: test",
        "samples: 30",
        f"shards: {len(shards)}, {sum(one.size for one in shards) / 1000:.1f} kB in all",
        f"tokenizer: custom (vocabulary {small_tokenizer().vocabulary_hash[:12]})",
        "feature_source: detector",
        "options: 4",
    ]
    assert "tokens int32 [rows] 0 1 3 3 1.43" in lines
    assert "table pairs: 60 items least median 95% most mean" in lines
    assert "sample 0 14 28 29 14.50" in lines
