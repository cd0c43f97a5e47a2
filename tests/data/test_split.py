import dataclasses
import errno
import hashlib
import io
import itertools
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.data_files import small_tokenizer
from support.splits import SAMPLES, arrays, fill

from vlfast.data import shard_files, tar, writer
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.writer import write_split
from vlfast.errors import InputError


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 16000)
    monkeypatch.setattr(writer, "BLOCK_BYTES", 3000)
    with write_split(tmp_path / "données", "train") as split:
        fill(split)
    return tmp_path / "données"


def test_threads_read_back_every_member_through_few_files(data, monkeypatch):
    monkeypatch.setattr(shard_files, "OPEN_FILES", 2)
    split = Split(data, "train")
    manifest = split.manifest
    assert (manifest.method, manifest.samples, manifest.details) == ("test", 30, {"options": 4})
    assert (manifest.feature_source, manifest.feature_width, manifest.classes) == (
        "detector",
        24,
        None,
    )
    assert split.items["pairs"]["sample"].tolist() == [i // 2 for i in range(60)]
    assert len(manifest.shards) > 5

    def check(sample):
        assert split.read_json(sample) == {"text": "é" * sample}
        for name, expected in arrays(sample).items():
            np.testing.assert_array_equal(split.read(sample, name), expected, strict=True)

    before = len(list(Path("/dev/fd").iterdir()))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, np.random.default_rng(0).integers(SAMPLES, size=300)))
    assert len(list(Path("/dev/fd").iterdir())) <= before + 2


def test_stock_webdataset_reads_the_shards(data):
    import webdataset

    split = Split(data, "train")
    paths = sorted(split.folder.glob("*.tar"))
    checksums = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    assert checksums == [shard.sha256 for shard in split.manifest.shards]
    samples = list(webdataset.WebDataset(list(map(str, paths)), shardshuffle=False))
    assert [int(sample["__key__"]) for sample in samples] == list(range(SAMPLES))
    for number, sample in enumerate(samples):
        assert sample["__url__"] == str(paths[split.sample_shards[number]])
        assert json.loads(sample["json"]) == {"text": "é" * number}
        for name, expected in arrays(number).items():
            np.testing.assert_array_equal(np.load(io.BytesIO(sample[f"{name}.npy"])), expected)


@pytest.mark.parametrize("seed", range(20))
def test_stock_webdataset_writes_the_same_bytes(seed):
    import webdataset

    random = np.random.default_rng(seed)
    # With its header, 8704 bytes leave just the two closing blocks of a record.
    sizes = random.choice([0, 1, 511, 512, 513, 8704, 8705, 300_001], random.integers(1, 5))
    ours, theirs = b"", io.BytesIO()
    with webdataset.TarWriter(theirs, encoder=False, mtime=0) as stock:
        stock.tarstream.format = tarfile.USTAR_FORMAT
        for size in sizes.tolist():
            key, content = "z" * random.choice([1, 12, 96]), random.bytes(size)
            stock.write({"__key__": key, "npy": content})
            ours += tar.header(f"{key}.npy", size) + content + tar.padding(size)
    assert ours + tar.ending(len(ours)) == theirs.getvalue()


def test_a_name_too_long_for_its_header_is_refused():
    with pytest.raises(ValueError, match="over 100 characters"):
        tar.header("z" * 101, 0)


def test_fingerprint_follows_content_not_paths(data, tmp_path):
    small_tokenizer().save(tmp_path / "tokenizer")
    with write_split(tmp_path, "same") as split:
        fill(split, tokenizer=Tokenizer.load(tmp_path / "tokenizer"))
    with write_split(tmp_path, "other") as split:
        fill(split, seed=1)
    manifest = Split(data, "train").manifest
    assert manifest.fingerprint == Split(tmp_path, "same").manifest.fingerprint
    assert manifest.fingerprint != Split(tmp_path, "other").manifest.fingerprint
    assert manifest.fingerprint != dataclasses.replace(manifest, feature_source="b").fingerprint


def test_a_split_is_replaced_only_on_request_and_on_success(data):
    before = Split(data, "train").manifest
    with pytest.raises(InputError, match="--overwrite"), write_split(data, "train"):
        pass
    with pytest.raises(KeyboardInterrupt), write_split(data, "train", overwrite=True) as split:
        split.add("0", {}, arrays(0))
        raise KeyboardInterrupt
    assert Split(data, "train").manifest == before
    with write_split(data, "train", overwrite=True) as split:
        fill(split, seed=1)
    assert Split(data, "train").manifest != before
    assert [path.name for path in data.iterdir() if path.is_dir()] == ["train"]


def test_a_full_disk_leaves_no_split(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="No space left"), write_split(tmp_path, "val") as split:
        fill(split)
    assert not list(tmp_path.rglob("*.tar"))
    assert not Split.exists(tmp_path, "val")


def test_other_files_and_other_writers_are_safe(data):
    (data / "train" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds notes\.txt"), write_split(data, "train", True):
        pass
    with pytest.raises(InputError, match="cannot name a split"), write_split(data, "../up"):
        pass
    with write_split(data, "val") as split:
        with pytest.raises(InputError, match="Another process"), write_split(data, "val"):
            pass
        fill(split)
    assert Split.exists(data, "val")


def test_missing_splits(data):
    with pytest.raises(InputError, match="no split 'val', only train"):
        Split(data, "val")
    with pytest.raises(InputError, match="is not a folder"):
        Split(data / "absent", "val")
    with pytest.raises(InputError, match="folder above"):
        Split(data / "train", "train")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("shard-000001.tar", None, "is missing"),
        ("shard-000001.tar", lambda content: content[:-1], "but its manifest says"),
        ("index.safetensors", None, "missing or damaged"),
        ("index.safetensors", lambda content: content[:-1] + b"\7", "missing or damaged"),
        ("manifest.json", lambda content: content[:100], "truncated"),
        ("manifest.json", lambda content: b'{"format_version": 3}', "format version 3"),
        ("manifest.json", lambda content: b'{"format_version": 1}', "missing required field"),
    ],
)
def test_damaged_splits(data, file, damage, message):
    path = data / "train" / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        Split(data, "train")


def test_a_shard_cut_while_open(data):
    split = Split(data, "train")
    split.read(0, "features")
    os.truncate(split.folder / "shard-000000.tar", 100)
    with pytest.raises(InputError, match=r"000000\.tar is damaged.* sample 0 "):
        split.read(0, "features")


@pytest.mark.parametrize("files", [1, 3, 64])
def test_a_batch_equals_many_reads(data, files, monkeypatch):
    monkeypatch.setattr(shard_files, "GATHERED_FILES", files)
    split, random = Split(data, "train"), np.random.default_rng(files)
    for size, member in itertools.product([0, 1, 50], ["features", "tokens"]):
        samples = random.integers(SAMPLES, size=size)
        starts = random.integers(split.rows(member)[samples] + 1)
        counts = random.integers(split.rows(member)[samples] - starts + 1)
        wholes, parts = (split.read_each(samples, member, *span) for span in [(), (starts, counts)])
        for sample, start, count, whole, part in zip(
            samples, starts, counts, wholes, parts, strict=True
        ):
            expected = arrays(sample)[member]
            np.testing.assert_array_equal(whole, expected, strict=True)
            np.testing.assert_array_equal(part, expected[start:][:count], strict=True)


def test_gathering_equals_many_reads(data):
    split, random = Split(data, "train"), np.random.default_rng(0)
    samples = random.integers(SAMPLES, size=50)
    starts = random.integers(split.rows("features")[samples])
    counts = random.integers(split.rows("features")[samples] - starts + 1)
    out = np.full((counts.sum() + 3, 24), np.nan, np.float16)
    split.gather("features", samples, starts, counts, out)
    parts = [arrays(s)["features"][a:][:n] for s, a, n in zip(samples, starts, counts, strict=True)]
    assert np.array_equal(out, np.concatenate([*parts, np.zeros((3, 24))]))

    with pytest.raises(IndexError):
        split.gather("features", samples, starts, counts + 40, out)
    with pytest.raises(ValueError, match="outside the buffer"):
        split.gather("features", samples, starts, counts, out[:-4])
    for shard in (data / "train").glob("*.tar"):
        os.truncate(shard, 0)
    with pytest.raises(InputError, match=f"damaged.* sample {samples[counts > 0][0]} "):
        split.gather("features", samples, starts, counts, out)
