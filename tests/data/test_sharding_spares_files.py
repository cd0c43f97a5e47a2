"""Sharding and the cache delete or replace only what they can show that they wrote."""

import hashlib
from pathlib import Path

import pytest
from support.conversions import Vcr
from support.splits import arrays, fill

from vlfast.data import writer
from vlfast.data.reader import Split
from vlfast.data.remote.cache import Cache, Entry
from vlfast.data.writer import write_split
from vlfast.errors import InputError


def plant(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def shard(data, seed=0):
    with write_split(data, "train", overwrite=True, inputs={"seed": seed}) as split:
        split.resume()
        fill(split, seed)
    return Split(data, "train").manifest


@pytest.mark.parametrize(
    "name",
    [
        "train/shard-000000.tar",  # as any WebDataset's
        "train/manifest.json",
        "train/index.safetensors",
        ".train.lock",
        ".train.partial",
        ".train.partial/notes.txt",
        ".train.partial/shard-000000.tar",
        ".train.partial/journal.jsonl",
        ".train.partial/split/shard-000000.tar",
        ".train.partial/replaced/manifest.json",
    ],
)
def test_a_file_in_the_way_is_named_and_kept(tmp_path, name):
    path = plant(tmp_path / name, '{"my": "own"}')
    with pytest.raises(InputError, match=path.name):
        shard(tmp_path)
    assert path.read_text() == '{"my": "own"}'


@pytest.mark.parametrize("name", ["shard-000001.tar", "notes/a.txt"])
@pytest.mark.parametrize("meanwhile", [False, True])
def test_a_split_with_an_added_file_is_not_replaced(tmp_path, name, meanwhile):
    before, path = shard(tmp_path), tmp_path / "train" / name
    meanwhile or plant(path)
    with (
        pytest.raises(InputError, match="would be lost"),
        write_split(tmp_path, "train", True) as w,
    ):
        plant(path)
        fill(w, seed=1)
    assert path.read_text() == "mine" and Split(tmp_path, "train").manifest == before


def test_a_users_backup_stays(tmp_path):
    before = shard(tmp_path)
    (tmp_path / "train").rename(tmp_path / ".train.old")
    shard(tmp_path, seed=1), shard(tmp_path, seed=2)
    assert Split(tmp_path, ".train.old").manifest == before


def test_a_file_among_unfinished_shards_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    with pytest.raises(KeyboardInterrupt), write_split(tmp_path, "train", inputs={}) as split:
        split.resume()
        split.add("0", {}, arrays(0))
        raise KeyboardInterrupt
    path = plant(tmp_path / ".train.partial/split/notes.txt")
    with pytest.raises(InputError, match=r"notes\.txt is in the way"):
        shard(tmp_path)
    path.unlink()
    with write_split(tmp_path, "train") as split:  # which starts over
        path = plant(tmp_path / ".train.partial/notes.txt")
        fill(split)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("killed", [False, True])
def test_a_stop_between_the_two_renames_keeps_the_old_split(tmp_path, monkeypatch, killed):
    before, rename = shard(tmp_path), Path.rename

    def stopped(path, target):
        if path.name == "split" or (killed and path.name == "replaced"):
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", stopped)
        shard(tmp_path, seed=1)
    assert Split.exists(tmp_path, "train") != killed
    with pytest.raises(InputError, match="--overwrite"), write_split(tmp_path, "train"):
        pass
    assert Split(tmp_path, "train").manifest == before
    assert shard(tmp_path, seed=2) != before
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["train"]


def test_vcr_deletes_only_its_own_detections(tmp_path, monkeypatch):
    case, out = Vcr(tmp_path, monkeypatch), tmp_path / "out"
    path = plant(out / ".val.detections")
    case.convert(out)
    assert path.read_text() == "mine"


def test_the_cache_spares_another_programs_files_named_by_hash(tmp_path):
    key = hashlib.sha256(b"mine").hexdigest()
    planted = [plant(tmp_path / f"{key}{end}") for end in ("", ".part", ".fill", ".claim")]
    cache = Cache(tmp_path, 10)
    for name in key, "a" * 64:
        cache.open(Entry(name, 10, lambda path: path.write_bytes(bytes(10)), lambda _: 0)).close()
    assert not cache.path(key).exists()
    assert [path.read_text() for path in planted] == ["mine"] * 4
