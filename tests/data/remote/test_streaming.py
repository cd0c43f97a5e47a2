"""Remote data gives local data's results. Every address is on loopback, or a stand-in's."""

import base64
import errno
import json
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
import tomllib
from collections import Counter
from concurrent import futures
from dataclasses import replace
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import _registry
from support import helpers, processes, vcr_helpers
from support.streaming_helpers import FAULTS, cached_bytes, flaky, read_at_random, serve

from vlfast import evaluate, stopping
from vlfast.arguments import parse_recipe
from vlfast.data import writer
from vlfast.data.manifest import Manifest
from vlfast.data.order import Order
from vlfast.data.reader import Split
from vlfast.data.remote import download
from vlfast.data.remote.address import locate
from vlfast.data.remote.cache import Cache, Entry
from vlfast.data.remote.streaming import FETCHER
from vlfast.errors import InputError
from vlfast.train import train
from vlfast.visdial.rounds import RoundReader

SHARDS = 12
SHARD = "train/shard-000003.tar"


class Absent(fsspec.AbstractFileSystem):
    def __init__(self, **_):
        raise ImportError


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "PAUSES", (0.001,) * 5)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    for protocol in "s3", "gs":  # the real clients would look for credentials on the network
        monkeypatch.setitem(_registry, protocol, Absent)
    yield
    join_fetchers()


def join_fetchers():
    for thread in threading.enumerate():
        if thread.name == FETCHER:
            thread.join(5)
            assert not thread.is_alive()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """One image in each shard."""
    root = tmp_path_factory.mktemp("served")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", 1)
        helpers.write_split(root, "train", SHARDS)
        helpers.write_split(root, "val", 5, seed=1)
        for seed, split in enumerate(["train", "val"]):
            vcr_helpers.World(split, 40, seed).write(root / "vcr")
    return root


def room(folder, count):
    """GiB for the largest shards."""
    return sum(sorted(path.stat().st_size for path in folder.glob("*/*.tar"))[-count:]) / 2**30


def fetches(server, split):
    return [count for name, count in server.requests.items() if f"{split}/shard" in name]


def wait_for(server, names):
    deadline = time.monotonic() + 20
    while not all(server.requests[name] for name in names):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def weights(run):
    return (run / "last" / "model.safetensors").read_bytes()


def test_a_failing_server_changes_no_result_and_secrets_stay_out(root, tiny, tmp_path, capsys):
    local = helpers.recipe(
        "visdial_base", root, tiny, steps=18, shuffle_window=2, out=tmp_path / "a"
    )
    expected = train("visdial_base", local)
    cache, gib, sizes = tmp_path / "cache", room(root, 4), []
    with serve(root, flaky(0)) as server:
        url = server.url.replace("//", "//user:hunter%2F2@") + "/?signature=hunter%2F3%3D"
        remote = replace(local, data=url, out=tmp_path / "b", cache_dir=cache, cache_gib=gib)
        (cache / "shards").mkdir(parents=True)
        server.watch = lambda: sizes.append(cached_bytes(cache))
        assert train("visdial_base", remote) == expected
        assert weights(remote.out) == weights(local.out)

        server.fault = flaky(1)
        server.requests.clear()
        scoring = evaluate.Evaluation(out=tmp_path / "c", checkpoint=(tiny,), data=root)
        streamed = replace(scoring, out=tmp_path / "d", data=url)
        assert evaluate.run(streamed) == evaluate.run(scoring)
    assert (tmp_path / "c/ranks.json").read_text() == (tmp_path / "d/ranks.json").read_text()
    assert all(server.faults[fault] for fault in FAULTS)
    assert gib * 2**29 < max(sizes) <= gib * 2**30

    basic = "Basic " + base64.b64encode(b"user:hunter/2").decode()
    assert server.credentials == {(basic, "signature=hunter%2F3%3D")}
    said = capsys.readouterr().err
    assert "Trying again" in said and "hunter" not in said + repr(remote)
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter" in p.read_bytes()]
    assert tomllib.loads((remote.out / "config.toml").read_text())["data"] == server.url


@pytest.mark.parametrize("resident", ["never", "always"])
def test_vcr_streams_in_a_few_passes(root, tmp_path, resident):
    settings = {"epochs": 1, "shuffle_window": 1, "resident": resident, "batch_size": 2}
    settings["patience"] = None  # which would add validations
    local = vcr_helpers.recipe("tabvcr_answer", root / "vcr", out=tmp_path / "a", **settings)
    local = replace(local, max_rows=100, workers=1, cache_gib=room(root / "vcr", 3))
    expected = train("tabvcr_answer", local)
    with serve(root) as server:
        remote = replace(local, data=f"{server.url}/vcr", out=tmp_path / "b")
        assert train("tabvcr_answer", remote) == expected
        assert weights(remote.out) == weights(local.out)
        # One pass for the tags, and one to train, validate or load.
        assert max(fetches(server, "train")) == max(fetches(server, "val")) == 2

        server.requests.clear()
        scoring = evaluate.Evaluation(
            out=tmp_path / "c", checkpoint=(local.out / "best",), data=local.data, max_rows=100
        )
        streamed = replace(scoring, data=remote.data, cache_gib=local.cache_gib, workers=1)
        streamed = replace(streamed, out=tmp_path / "d")
        assert evaluate.run(streamed) == evaluate.run(scoring) == expected
        assert max(fetches(server, "val")) == 1  # the tags are still there


def test_vcr_bert_reads_each_shard_once(root, tmp_path):
    config = replace(helpers.TINY, two_stream=False)
    init = helpers.write_checkpoint(tmp_path / "bert", config)
    local = helpers.recipe("vcr_bert", root / "vcr", init, steps=6, out=tmp_path / "a")
    local = replace(local, shuffle_window=3, cache_gib=room(root / "vcr", 2))
    with serve(root) as server:
        remote = replace(local, data=f"{server.url}/vcr", out=tmp_path / "b")
        assert train("vcr_bert", remote) == train("vcr_bert", local)
    assert weights(remote.out) == weights(local.out)
    assert fetches(server, "train") == fetches(server, "val") == [1] * 5


def test_scoring_fetches_ahead_of_its_reader(root, tiny, tmp_path, monkeypatch):
    read = RoundReader.read

    def read_once_fetched(reader, items):
        last = min(reader.table["sample"][items[0]] + 2, 4)
        wait_for(server, {f"val/shard-{last:06d}.tar"})
        return read(reader, items)

    monkeypatch.setattr(RoundReader, "read", read_once_fetched)
    monkeypatch.setattr(Split, "hold", lambda *_: None)  # whose pass would fill the cache
    with serve(root) as server:
        evaluate.run(evaluate.Evaluation(out=tmp_path, checkpoint=(tiny,), data=server.url))
    assert fetches(server, "val") == [1] * 5


def test_a_late_thread_fetches_nothing_that_its_reader_has_passed(root, tmp_path, monkeypatch):
    guard, first, swept = Cache._guard, threading.Lock(), threading.Event()

    def stall_one_thread(cache):
        if threading.current_thread().name == FETCHER and first.acquire(blocking=False):
            swept.wait(60)
        return guard(cache)

    monkeypatch.setattr(Cache, "_guard", stall_one_thread)
    monkeypatch.setattr("vlfast.data.remote.streaming.unless_signalled", lambda work, _: work())
    with serve(root) as server:
        split = Split(locate(server.url, tmp_path, room(root, 2)), "train")
        for (sample,) in split.sweep(np.arange(SHARDS), "read"):
            split.read(sample, "tokens")
        swept.set()
        join_fetchers()
    assert first.locked()
    assert fetches(server, "train") == [1] * SHARDS


def test_a_run_keeps_its_window_wherever_its_data_moves(root, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("vlfast.arguments.REMOTE_WINDOW", 2)
    base = helpers.recipe("visdial_base", root, tiny, steps=6, val_dialogs=1)

    def run(name, **changes):
        train("visdial_base", replace(base, out=tmp_path / name, **changes))
        return weights(tmp_path / name)

    with serve(root) as server:
        small = {"data": server.url, "cache_gib": room(root, 4)}
        run("remote", max_steps=2, **small)
        run("remote", max_steps=4, data=server.url, cache_dir=tmp_path / "other")
        assert run("remote") == run("windowed", shuffle_window=2)

        run("local", max_steps=3)
        with pytest.raises(InputError, match=r"shuffles the whole set.*--cache-gib 0\.01"):
            run("local", **small)
        with pytest.raises(InputError, match="shuffle_window was None and is now 2"):
            run("local", shuffle_window=2, **small)
        assert run("local", data=server.url) == run("whole") != weights(tmp_path / "windowed")
        with pytest.raises(InputError, match="two windows of 3 shards"):
            run("wide", shuffle_window=3, **small)


def test_shards_arrive_a_window_ahead_and_once(root):
    with serve(root) as server:
        split = Split(locate(server.url, cache_gib=room(root, 4)), "train")
        order = Order(split.sample_shards, 1, 0, 2)
        stages = [stage.shards for stage in order.stages(0, SHARDS)]
        batches = (order.batch(step)[1][0] for step in range(SHARDS))
        for step, sample in enumerate(split.ahead(batches, order, 0, SHARDS)):
            due = {f"train/shard-{n:06d}.tar" for stage in stages[: step // 2 + 2] for n in stage}
            wait_for(server, due)
            assert {name for name in list(server.requests) if "shard" in name} == due
            assert split.read_json(sample)["image_id"] == 100 + sample
    assert fetches(server, "train") == [1] * SHARDS


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [(503, "503, after 6 tries", 6), (403, "403.*credentials", 1), (404, "no such file", 1)],
)
def test_a_lasting_failure_names_the_shard(root, tiny, tmp_path, fault, message, tries):
    with serve(root, lambda name, count: fault if name == SHARD else None) as server:
        url = f"{server.url}?key=hunter2"
        settings = helpers.recipe("visdial_base", url, tiny, steps=9, out=tmp_path / "run")
        with pytest.raises(InputError, match=f"{server.url}/{SHARD}: .*{message}") as caught:
            train("visdial_base", settings)
    assert caught.value.__context__ is None and "hunter" not in str(caught.value)
    assert tries <= server.requests[SHARD] <= 2 * tries  # ahead of its reader, then for it
    assert json.loads((settings.out / "last/training.json").read_text())["step"] == 0


def test_a_redirects_signature_arrives_as_it_was_sent(root):
    query = "credential=a%2Fb%3Ac&signature=%7Ed%2b%3D"

    def redirect(name, _):
        return f"/{name.removeprefix('moved/')}?{query}" if name.startswith("moved/") else None

    with serve(root, redirect) as server:
        split = Split(f"{server.url}/moved", "train")
        assert split.read_json(3) == Split(root, "train").read_json(3)
    assert {sent for _, sent in server.credentials} == {"", query}


@pytest.mark.parametrize("key", ["X-Amz-Signature", "x-goog-signature", "AWSAccessKeyId"])
def test_a_presigned_address_that_is_denied_is_explained(root, key):
    with serve(root, lambda *_: 403) as server, pytest.raises(InputError) as caught:
        Split(f"{server.url}?a=1&{key}=hunter2", "train")
    assert "valid for one file" in str(caught.value) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize("fault", [*FAULTS, "stall", 429])
def test_only_a_clear_answer_means_that_a_split_is_absent(root, monkeypatch, fault):
    monkeypatch.setattr(download, "SILENT_SECONDS", 0.1 if fault == "stall" else 60)
    with serve(root, lambda name, count: fault if count == 1 else None) as server:
        assert Split.exists(server.url, "val")
        assert not Split.exists(server.url, "absent")
        with pytest.raises(InputError, match="has no split 'absent'"):
            Split(server.url, "absent")
        server.fault = lambda name, count: fault
        monkeypatch.setattr(download, "PAUSES", ())
        with pytest.raises(InputError, match=r"Cannot fetch .*/val/manifest\.json"):
            Split.exists(server.url, "val")


def with_a_path_for_a_checksum(content):
    return replace(Manifest.parse(content, ""), index_sha256="../index").to_json()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda content: content[:-1] + b"!", "SHA-256"),
        (SHARD, lambda content: content[:-1], "but its manifest says"),
        (SHARD, lambda content: content + b"!", "more than"),
        ("train/index.safetensors", lambda content: content[:-1] + b"!", "SHA-256"),
        ("train/manifest.json", lambda c: c.replace(b'256": "', b'256": "0'), "damaged"),
        ("train/manifest.json", with_a_path_for_a_checksum, "hexadecimal"),
    ],
)
def test_a_corrupt_file_is_never_used(root, tmp_path, file, damage, message):
    shutil.copytree(root / "train", tmp_path / "train")
    (tmp_path / file).write_bytes(damage((root / file).read_bytes()))
    with serve(tmp_path) as server, pytest.raises(InputError, match=f"{file}.*{message}"):
        Split(locate(server.url, tmp_path / "cache"), "train").read(3, "tokens")
    assert not list(tmp_path.glob("cache/shards/[!.]*"))


def test_the_cache_is_keyed_by_content_and_mends_itself(root, tmp_path):
    expected = Split(root, "train").read_json(3)
    with serve(root) as first, serve(root) as second:
        for server in first, second:
            assert Split(locate(server.url, tmp_path), "train").read_json(3) == expected
        assert list(second.requests) == ["train/manifest.json"]
        for path in tmp_path.glob("*/[!.]*"):
            path.write_bytes(bytes(path.stat().st_size))
        assert Split(locate(second.url, tmp_path), "train").read_json(3) == expected


@pytest.mark.parametrize("count", [2, SHARDS])
def test_two_processes_share_the_cache_within_its_bound(root, tmp_path, count):
    context, gib = multiprocessing.get_context("spawn"), room(root, count)
    together = context.Barrier(2)
    with serve(root) as server:
        readers = [
            context.Process(
                target=read_at_random, args=(server.url, root, tmp_path, gib, seed, together)
            )
            for seed in range(2)
        ]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join(60)
            reader.kill()
    assert [reader.exitcode for reader in readers] == [0, 0]
    assert (max(fetches(server, "train")) == 1) == (count == SHARDS)


def entry(letter):
    return Entry(letter * 64, 10, lambda path: path.write_text(letter * 10), lambda path: True)


def test_eviction_spares_readers_claims_and_other_files(tmp_path):
    cache = Cache(tmp_path, 20)
    (tmp_path / "notes.txt").write_text("1000")
    for letter, suffix in ("e", ".fill"), ("e", ".part"), ("f", ".claim"):  # of a killed run
        cache.path(letter * 64).with_suffix(suffix).write_text("1000")

    def present():
        return "".join(sorted(path.name[0] for path in tmp_path.glob("[!.]*")))

    with cache.open(entry("a")):
        with cache.open(entry("b")):
            assert cache.try_open(entry("c")) is None
        cache.open(entry("c")).close()
        assert present() == "acn"
    with cache.claims() as claim:
        claim(["a" * 64, "c" * 64])
        cache.fetch_ahead(entry("b"), iter([True, False]).__next__)
        assert [cache.path(key * 64).exists() for key in "abc"] == [True, False, True]
        cache.open(entry("b")).close()  # or two runs could wait for each other for ever
    assert present() in ("abn", "bcn")


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("gs", "gcs"), ("http", "http")])
def test_a_missing_package_names_its_extra(monkeypatch, protocol, extra):
    monkeypatch.setitem(_registry, protocol, Absent)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        Split(f"{protocol}://127.0.0.1/data", "train")


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_a_buckets_passing_failures_and_a_full_disk(root, monkeypatch, protocol):
    failures = [TimeoutError(), None, ConnectionResetError(), None, None, OSError(errno.ENOSPC, "")]

    class Bucket(fsspec.AbstractFileSystem):
        cachable = False

        def _open(self, path, mode="rb", **_):
            if failures and (failure := failures.pop(0)):
                raise failure
            return LocalFileSystem().open(root / path.partition("bucket/")[2])

        def isdir(self, path):
            return False

    monkeypatch.setitem(_registry, protocol, Bucket)
    split = Split(f"{protocol}://bucket", "train")
    assert split.read_json(3) == Split(root, "train").read_json(3)
    with pytest.raises(InputError, match=r"shard-000004\.tar: No space left.*--cache-dir"):
        split.read_json(4)
    assert not Split.exists(f"{protocol}://bucket", "absent")


@pytest.mark.parametrize(
    "data",
    [
        "pipe:cat hunter2",
        "simplecache::http://127.0.0.1/hunter2",
        "http://127.0.0.1/a::file://hunter2",
        "ftp://user:hunter2@127.0.0.1/a",
        "http://user:hunter2/x@127.0.0.1/a",
        "http://user:2/hunter2@127.0.0.1/a",
        "http://127.0.0.1/a#hunter2",
        "http:/127.0.0.1/a?hunter2",
        "s3://key:hunter2@bucket/a",
        "gs://bucket/a?hunter2",
        Path("http://127.0.0.1/a?hunter2"),
    ],
)
def test_other_addresses_are_refused_without_being_repeated(data):
    with pytest.raises(InputError) as caught:
        locate(data)
    assert "hunter2" not in str(caught.value)


def test_flags_and_toml_keep_an_address_whole(tmp_path, capsys):
    url, path = "https://user:hunter2@127.0.0.1:8/a%20b?x=hunter2", tmp_path / "run.toml"
    path.write_text(f'data = "{url}"\ncache_gib = 3')
    for source in ["--data", url, "--cache-gib", "3"], ["--config", str(path)]:
        data = parse_recipe(["--recipe", "visdial_base", *source, "--cache-dir", "c"])[1].data
        assert (data.secret_url, data.cache_dir, data.cache_gib) == (url, Path("c"), 3)
    assert parse_recipe(["--recipe", "visdial_base", "--data", "a:b"])[1].data == Path("a:b")
    for flags in ["--config", str(path), "--help"], ["--data", f"{url}#x"]:
        with pytest.raises((SystemExit, InputError)) as caught:
            parse_recipe(["--recipe", "visdial_base", *flags])
        assert "hunter2" not in "".join([*capsys.readouterr(), str(caught.value)])


def test_an_index_stays_while_its_split_is_open(root, tmp_path):
    with serve(root) as server:
        data = locate(server.url, tmp_path, room(root, 2))
        split = Split(data, "train")
        indexes = Cache(tmp_path / "indexes", 0, strict=False)
        path = indexes.path(split.manifest.index_sha256)
        indexes.open(entry("a")).close()
        assert path.exists()
        del split
        indexes.open(entry("b")).close()
        assert not path.exists()


def signal_in_a_wait(number, server_has_hung):
    """Signals this process once it has waited for a shard, with the server hung, for 0.5 s."""
    os.environ["no_proxy"] = "*"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Split.hold = lambda *_: None  # which would meet the shard on the main thread
    polls = Counter()

    def wait(waited, seconds):
        polls[waited[0]] += server_has_hung.exists()
        if polls[waited[0]] == 10 and not polls["sent"]:
            polls["sent"] = 1
            os.kill(os.getpid(), number)
        return futures.wait(waited, seconds)

    stopping.wait = wait


def signalled(root, folder, count, number, hung, command, flags):
    def fault(name, _):
        if name == hung:
            (folder / "hung").touch()
            return "hang"

    prepare = partial(signal_in_a_wait, number, folder / "hung")
    with serve(root, fault) as server:
        flags = [*flags, "--data", server.url, "--cache-dir", folder / "cache"]
        return processes.run(count, folder, processes.command, command, flags, prepare)


@pytest.mark.parametrize(("count", "number"), [(None, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_ends_the_wait_for_a_shard_and_loses_no_step(root, tiny, tmp_path, count, number):
    def flags(out):
        common = "--recipe visdial_base --batch-size 2 --steps 12 --shuffle-window 1 --device cpu"
        return [*common.split(), "--workers", 1, "--init", tiny, "--out", tmp_path / out]

    split = Split(root, "train")
    shards = split.sample_shards[split.items["rounds"]["sample"]]
    order = Order(shards, 2, 0, 1)
    needs = [set(shards[order.batch(step)[1]].tolist()) for step in range(12)]
    late = min(set.union(*needs) - needs[0])
    done = next(step for step, needed in enumerate(needs) if late in needed)

    hung = f"train/shard-{late:06d}.tar"
    statuses, outputs = signalled(root, tmp_path, count, number, hung, "train", flags("run"))
    assert statuses == [128 + number] * (count or 1), outputs
    assert f"Stopped after step {done}." in outputs[0]
    assert json.loads((tmp_path / "run/last/training.json").read_text())["step"] == done
    for out in "run", "unbroken":
        processes.succeed(
            count, tmp_path, processes.command, "train", [*flags(out), "--data", root]
        )
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


def test_ctrl_c_ends_the_wait_of_an_evaluation(root, tiny, tmp_path):
    flags = ["--checkpoint", tiny, "--out", tmp_path / "out", "--split", "train"]
    statuses, outputs = signalled(root, tmp_path, None, signal.SIGINT, SHARD, "evaluate", flags)
    assert statuses == [130] and "Traceback" not in outputs[0], outputs
