"""Small files that would take all memory or the whole stack are refused, under a cap on memory."""

import gzip
import io
import json
import resource
import shutil
import struct
import time
import zipfile
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.data_files import small_dialogs, write_json
from support.streaming_helpers import Handler, serve

from vlfast.analysis.saved import load_scores
from vlfast.arguments import parse_recipe
from vlfast.data.features.stored import ImageFeatures
from vlfast.data.files import limits
from vlfast.data.files.documents import file_sha256, read_json, read_toml
from vlfast.data.manifest import SEAL, Manifest, _sha256
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_checkpoint, load_text_encoder, read_config
from vlfast.pretrain.captions import read_captions
from vlfast.pretrain.questions import read_questions as read_vqa
from vlfast.vcr.annotations import read_questions as read_vcr
from vlfast.vcr.prepare.h5_files import _H5File
from vlfast.visdial.annotations import read_dialogs
from vlfast.visdial.dense import read_dense

SPARE_BYTES, SECONDS = 1 << 30, 10
DEEP = "[" * 100_000 + "]" * 100_000
HUGE = 10**6, 10**6


@contextmanager
def refused(message):
    """Quickly, in processor time, and with little more address space than is in use."""
    before, status = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if status.exists():
        used = int(status.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, before[1]))
    start = time.thread_time()
    try:
        with pytest.raises(InputError, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert time.thread_time() - start < SECONDS


def in_folder(load):
    return lambda path: load(path.parent)


JSON_READERS = {
    "dialogs.json": read_dialogs,
    "questions.json": lambda path: read_vqa([path]),
    "val.jsonl": read_vcr,
    "sizes.json": read_config,
    "config.json": in_folder(load_checkpoint),
    "manifest.json": in_folder(Manifest.read),
    "tokenizer_config.json": in_folder(Tokenizer.load),
}


@pytest.mark.parametrize("name", JSON_READERS)
def test_deep_json(tmp_path, name):
    (tmp_path / name).write_text(f'{{"extra": {DEEP}}}')
    with refused(f"{name}.* nested more than 64 levels"):
        JSON_READERS[name](tmp_path / name)


def test_deep_json_within_records_and_other_libraries_files(tmp_path):
    text = json.dumps(small_dialogs()).replace('"caption"', f'"extra": {DEEP}, "caption"')
    (tmp_path / "config.json").write_text(text)
    with refused("nested"):
        read_dialogs(tmp_path / "config.json")
    with refused("nested"):
        load_text_encoder(str(tmp_path))
    (tmp_path / "config.json").write_text(f'[{{"extra": {DEEP}}}]')
    with refused("nested"):
        read_dense(tmp_path / "config.json")
    (tmp_path / "config.json").unlink()
    (tmp_path / "tokenizer.json").write_text(f'{{"model": {DEEP}}}')
    with refused("damaged"):
        Tokenizer.load(tmp_path)


def test_the_depth_is_the_stated_one(tmp_path):
    for read, key in (read_json, ""), (read_toml, "a = "):
        levels = limits.DEPTH - bool(key)
        (path := tmp_path / "file").write_text(key + "[" * levels + "]" * levels)
        assert read(path)
        path.write_text(key + "[" * (levels + 1) + "]" * (levels + 1))
        with refused("nested"):
            read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"lr = {DEEP}", "nested"),
        ("lr = " + "{a = " * 20_000 + "1" + "}" * 20_000, "nested"),
        ("lr" + ".a" * 100_000 + " = 1", "nested"),
        ("[lr" + ' . "a"' * 40_000 + "]", "nested"),
        ("#" * 300_000, "256 KiB"),
    ],
    ids=["arrays", "tables", "key", "header", "large"],
)
def test_deep_toml(tmp_path, text, message):
    (path := tmp_path / "c.toml").write_text(text)
    with refused(rf"c\.toml.*{message}"):
        parse_recipe(["--recipe", "visdial_base", "--config", str(path)])


@pytest.mark.parametrize("read", [read_dialogs, read_captions])
def test_a_gzip_of_eight_gibibytes(tmp_path, read):
    (path := tmp_path / "f.gz").write_bytes(gzip.compress(b"\n" * (1 << 20)) * (8 << 10))
    with refused(r"f\.gz unpacks to more than 128 MiB plus 100 times"):
        read(path)


def test_an_honest_gzip_may_be_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALLOWANCE", 1000)
    numbers = np.random.default_rng(0).integers(9, size=300_000).tolist()
    (path := tmp_path / "f.gz").write_bytes(gzip.compress(json.dumps(numbers).encode()))
    assert read_json(path) == numbers


def npy(shape):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


@pytest.mark.parametrize("shape", [HUGE, (10**12, 0), (20_000, 2048)])
def test_numpy_files(tmp_path, shape):
    (tmp_path / "1.npy").write_bytes(npy(shape))
    with zipfile.ZipFile(tmp_path / "1.npz", "w") as archive:
        archive.writestr("features.npy", npy(shape))
    for name in "1.npy", "1.npz":
        with refused(f"{name}.*declared with the shape.*128 MiB"):
            ImageFeatures([tmp_path / name], [1], "mine")
    with refused(r"1\.npz.*declared with the shape"):
        load_scores(tmp_path / "1.npz")


def test_deep_text_in_saved_scores(tmp_path):
    text = np.frombuffer(f'{{"answers": {DEEP}}}'.encode(), np.uint8)
    np.savez(tmp_path / "scores.npz", format_version=1, method="visdial", text=text)
    with refused("nested"):
        load_scores(tmp_path)


@pytest.mark.parametrize(
    ("images", "regions", "chunks", "message"),
    [
        (10**12, 1, None, "the list of ids"),
        (1, 10**12, None, "an image's features"),
        (10**5, 1000, (10**5, 1000, 8), "a chunk of features"),
    ],
)
def test_h5_files(tmp_path, images, regions, chunks, message):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("image_id", (images,), "i8", chunks=True)
        file.create_dataset("features", (images, regions, 8), "f4", chunks=chunks, compression=1)
    with refused(rf"f\.h5, {message} is declared"):
        ImageFeatures([tmp_path / "f.h5"], [0], "mine")


def test_vcrs_h5_files(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("0/features", (3, 10**12), "f4", chunks=True)
    with ExitStack() as files, refused("0/features is declared"):
        _H5File(tmp_path / "f.h5", files, "").array("0/features", "image 0", 3)


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


BAD_TENSORS = {
    "shape": safetensors(
        json.dumps({"a": {"dtype": "F32", "shape": HUGE, "data_offsets": [0, 4 * 10**12]}})
    ),
    "deep": safetensors(f'{{"a": {DEEP}}}'),
    "header": struct.pack("<Q", 1 << 60),
}


@pytest.mark.parametrize("kind", BAD_TENSORS)
def test_weights(tiny, tmp_path, kind):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(BAD_TENSORS[kind])
    with refused(r"model\.safetensors"):
        load_checkpoint(folder)


@pytest.mark.parametrize(
    "sizes", [{"hidden_size": 10**6}, {"vocab_size": 10**30}, {"num_hidden_layers": 10**9}]
)
def test_a_models_sizes(tiny, tmp_path, sizes):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = read_json(folder / "config.json")
    write_json(folder / "config.json", config | {"model": config["model"] | sizes})
    with refused(r"config\.json"):
        load_checkpoint(folder)


def with_manifest(shards, folder, change):
    """A copy of val whose manifest is changed, and still has the right checksum."""
    split = shutil.copytree(shards / "val", folder / "val")
    fields = read_json(split / "manifest.json")
    del fields[SEAL]
    change(fields, split)
    write_json(split / "manifest.json", fields | {SEAL: _sha256(fields)})
    return folder


def many_samples(fields, _):
    fields["samples"] = fields["shards"][0]["samples"] = 10**12


def wide_rows(fields, _):
    fields["members"]["features"]["row_shape"] = HUGE


@pytest.mark.parametrize("change", [many_samples, wide_rows])
def test_a_manifests_sizes(shards, tmp_path, change):
    with refused(r"manifest\.json"):
        Split(with_manifest(shards, tmp_path, change), "val")


def test_a_served_manifest(tmp_path, monkeypatch):
    (tmp_path / "val").mkdir()
    (tmp_path / "val" / "manifest.json").write_text(f'{{"extra": {DEEP}}}')
    with serve(tmp_path) as server, refused("nested"):
        Split(server.url, "val")

    def end_headers(handler):
        handler.send_header("Content-Encoding", "gzip")
        BaseHTTPRequestHandler.end_headers(handler)

    monkeypatch.setattr(Handler, "end_headers", end_headers)
    monkeypatch.setattr("vlfast.data.remote.download.PAUSES", ())
    (tmp_path / "val" / "manifest.json").write_bytes(gzip.compress(b" " * (1 << 20)) * (8 << 10))
    with serve(tmp_path) as server, refused("that a manifest may take"):
        Split(server.url, "val")


@pytest.mark.parametrize("kind", BAD_TENSORS)
def test_an_index(shards, tmp_path, kind):
    def change(fields, split):
        (split / "index.safetensors").write_bytes(BAD_TENSORS[kind])
        fields["index_sha256"] = file_sha256(split / "index.safetensors")

    with refused("is not a split's index"):
        Split(with_manifest(shards, tmp_path, change), "val")
