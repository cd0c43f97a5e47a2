"""No damaged byte of a shard, an index, a manifest or the cache is ever used."""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import helpers, vcr_helpers
from support.splits import SAMPLES, arrays, fill
from support.streaming_helpers import serve

from vlfast.data import writer
from vlfast.data.checksums import PAGE, Checksums
from vlfast.data.manifest import INDEX, MANIFEST, Manifest
from vlfast.data.reader import Split
from vlfast.data.remote.address import locate
from vlfast.data.writer import write_split
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.train import train

FORMATS = pytest.mark.parametrize("version", [1, 2])
SHARD = "shard-000001.tar"


def in_format(version, folder):
    """Format 1 has the same tars, and neither the pages' checksums nor the manifest's own."""
    if version == 1:
        index = safetensors.numpy.load_file(folder / INDEX)
        del index["checksums"]
        safetensors.numpy.save_file(index, folder / INDEX)
        checksum = hashlib.sha256((folder / INDEX).read_bytes()).hexdigest()
        fields = asdict(Manifest.read(folder)) | {"format_version": 1, "index_sha256": checksum}
        (folder / MANIFEST).write_text(json.dumps(fields))
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch, version):
    monkeypatch.setattr(writer, "SHARD_BYTES", 16000)
    monkeypatch.setattr(writer, "BLOCK_BYTES", 3000)
    with write_split(tmp_path / "data", "train") as split:
        fill(split)
    return in_format(version, tmp_path / "data/train")


def flip(path, place, bit=0):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1 << bit]))


def flip_member(folder, member, sample=0):
    split = Split(folder.parent, folder.name)
    offset = safetensors.numpy.load_file(folder / INDEX)[f"spans/{member}"][sample, 0]
    flip(folder / f"shard-{split.sample_shards[sample]:06d}.tar", offset)


def unreadable(data):
    """The samples that are refused. What the others give must be right."""
    split, refused = Split(data, "train"), set(range(SAMPLES))
    for sample in range(SAMPLES):
        with suppress(InputError):
            assert split.read_json(sample) == {"text": "é" * sample}
            for name, expected in arrays(sample).items():
                np.testing.assert_array_equal(split.read(sample, name), expected, strict=True)
            refused.remove(sample)
    return refused


def test_a_pages_checksum_is_the_low_half_of_its_xxh3():
    """The values are the reference library's."""
    content = bytes(PAGE) + bytes(range(256)) * 16 + b"vlfast"
    for cuts in [], [0, 1, PAGE, PAGE + 5], [PAGE - 1, 2 * PAGE + 1], [7, 9, 2 * PAGE]:
        checksums = Checksums()
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            checksums.update(content[start:end])
        assert checksums.pages.tolist() == [0x48C689BA, 0x07879151, 0x96F020A2]
        assert checksums.sha256 == hashlib.sha256(content).hexdigest()


@FORMATS
def test_a_flipped_bit_stops_just_the_reads_of_its_page(tmp_path, version):
    """Format 1's shard is hashed by the first read, so this damage comes after that."""
    rng = np.random.default_rng(version)
    rows = rng.integers(256, size=(40, 700), dtype=np.uint8)
    with write_split(tmp_path, "train") as split:
        split.add("0", {}, {"rows": rows})
        split.finish("test", {}, helpers.TOKENIZER, None, {})
    folder, outcomes = in_format(version, tmp_path / "train"), set()
    split, path = Split(tmp_path, "train"), folder / "shard-000000.tar"
    split.read_json(0)
    offset = path.read_bytes().index(rows.tobytes())
    for _ in range(300):
        place, bit = int(rng.integers(path.stat().st_size)), int(rng.integers(8))
        start, end = np.sort(rng.choice(41, 2, replace=False)).tolist()
        touched = (
            (offset + 700 * start) // PAGE <= place // PAGE <= (offset + 700 * end - 1) // PAGE
        )
        outcomes.add(touched)
        flip(path, place, bit)
        each = np.arange(start, end)
        for read, arguments in [
            (split.read, (0, "rows", start, end - start)),
            (split.read_each, (0 * each, "rows", each, np.ones_like(each))),
        ]:
            if touched:
                with pytest.raises(InputError, match=r"000000\.tar is damaged.*sample 0.*Copy"):
                    read(*arguments)
            else:
                np.testing.assert_array_equal(np.vstack(read(*arguments)), rows[start:end])
        flip(path, place, bit)
    assert outcomes == {False, True}


@FORMATS
@pytest.mark.parametrize("damage", ["half zeroed", "swapped"])
def test_the_other_shards_stay_readable(folder, damage):
    one, other = folder / SHARD, folder / "shard-000002.tar"
    first, second = one.read_bytes(), other.read_bytes()
    assert len(first) == len(second)
    if damage == "swapped":
        one.write_bytes(second), other.write_bytes(first)
    else:
        one.write_bytes(first[: len(first) // 2].ljust(len(first), b"\0"))
    shards = Split(folder.parent, "train").sample_shards[list(unreadable(folder.parent))]
    assert set(shards) == ({1, 2} if damage == "swapped" else {1})


@FORMATS
def test_a_flipped_bit_in_the_manifest_is_refused_or_harmless(folder, version):
    path, rng = folder / MANIFEST, np.random.default_rng(0)
    before, content = Manifest.read(folder), path.read_bytes()
    decisive = range(content.index(b'"members"'), content.index(b'"index_sha256"'))
    for place in [*rng.choice(len(content), 100).tolist(), *decisive]:
        flip(path, place, bit := int(rng.integers(8)))
        with suppress(InputError):
            split = Split(folder.parent, "train")
            assert version == 1 or split.manifest == before
            for name, expected in arrays(1).items():
                np.testing.assert_array_equal(split.read(1, name), expected, strict=True)
            assert len(split.items["pairs"]["sample"]) == 2 * SAMPLES
            assert split.manifest.details["options"] >= 0
        flip(path, place, bit)


@FORMATS
def test_a_manifest_may_be_saved_with_other_spacing(folder):
    before, path = Manifest.read(folder), folder / MANIFEST
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Manifest.read(folder).fingerprint == before.fingerprint


def test_format_1s_number_of_options_is_checked(shards, tiny, tmp_path):
    folder = in_format(1, shutil.copytree(shards / "train", tmp_path / "train"))
    fields = json.loads((folder / MANIFEST).read_text())
    fields["details"]["options"] -= 1
    (folder / MANIFEST).write_text(json.dumps(fields))
    with pytest.raises(InputError, match=r"manifest\.json is damaged.*options"):
        make_task(helpers.recipe("visdial_base", tmp_path, tiny))


@FORMATS
def test_damage_in_the_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serve(folder.parent) as server:
        data = locate(server.url, tmp_path / "cache")
        split = Split(data, "train")
        split.hold("tokens")
        expected = split.read(0, "features")
        for path in tmp_path.glob("cache/shards/[!.]*"):  # after this process has checked them
            path.write_bytes(path.read_bytes()[::-1])
        with pytest.raises(InputError, match=r"cache's copy of .*000000\.tar is damaged.*Repeat"):
            split.read(0, "features")
        del split
        for path in tmp_path.glob("cache/indexes/[!.]*"):  # the index, and the held tokens
            flip(path, 5)
        split = Split(data, "train")
        split.hold("tokens")
        np.testing.assert_array_equal(split.read(0, "features"), expected)
        for sample in range(SAMPLES):
            np.testing.assert_array_equal(split.read(sample, "tokens"), arrays(sample)["tokens"])


@FORMATS
@pytest.mark.parametrize("member", ["tokens", "features"])
def test_visdial_neither_trains_nor_scores(shards, tiny, tmp_path, version, member):
    folder = in_format(version, shutil.copytree(shards / "train", tmp_path / "data/train"))
    flip_member(folder, member)
    with pytest.raises(InputError, match=r"000000\.tar is damaged"):
        train("a", helpers.recipe("visdial_base", folder.parent, tiny, out=tmp_path / "a", steps=9))
    with pytest.raises(InputError, match=r"000000\.tar is damaged"):
        run(Evaluation(checkpoint=(tiny,), data=folder.parent, split="train", out=tmp_path / "b"))
    assert not (tmp_path / "b/metrics.json").exists()


@FORMATS
@pytest.mark.parametrize("resident", [False, True])
def test_vcr_reads_no_damaged_embedding(tmp_path, version, resident):
    folder = in_format(version, vcr_helpers.World("train").write(tmp_path) / "train")
    reader = make_task(vcr_helpers.recipe("tabvcr_answer", tmp_path, resident="never")).reader
    flip_member(folder, "answer_embeddings")
    with pytest.raises(InputError, match=r"000000\.tar is damaged"):
        reader.keep_on(torch.device("cpu")) if resident else reader.batch(reader.items)


@pytest.mark.parametrize("method", ["visdial", "vcr", "cc", "vqa"])
def test_the_first_releases_shards_are_checked(format_1, method):
    split = Split(f"data/{method}", "train")
    assert split.manifest.format_version == 1
    flip(split.folder / "shard-000000.tar", 2000)
    with pytest.raises(InputError, match=r"000000\.tar is damaged.*SHA-256"):
        split.read_each(np.array([0]), "features")
