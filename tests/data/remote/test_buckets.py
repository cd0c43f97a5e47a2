"""Streaming through the real s3fs and gcsfs, from servers on loopback and from nowhere else."""

import socket
from contextlib import ExitStack
from dataclasses import replace

import fsspec
import pytest
from support import buckets, helpers
from support.streaming_helpers import serve

from vlfast import evaluate
from vlfast.data import writer
from vlfast.data.reader import Split
from vlfast.data.remote import download
from vlfast.data.remote.address import locate
from vlfast.errors import InputError
from vlfast.train import train

ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST"}


@pytest.fixture(scope="module", autouse=True)
def fence(tmp_path_factory):
    """It is shown to hold, on a listener of this test's own, before any client runs."""
    with (
        socket.create_server((buckets.LOOPBACK, 0)) as other,
        buckets.fenced(tmp_path_factory.mktemp("home")) as fence,
        socket.socket() as client,
    ):
        for reach in socket.create_connection, client.connect, client.connect_ex:
            with pytest.raises(ConnectionRefusedError, match="not one of the test's servers"):
                reach(other.getsockname())
        fence.stopped.clear()
        yield fence


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", 1)
        helpers.write_split(root, "train", 4)
        helpers.write_split(root, "val", 2, seed=1)
    return root


@pytest.fixture(scope="module")
def endpoints(fence, root):
    servers = {"s3": buckets.s3_server, "gs": buckets.gcs_server}
    with ExitStack() as stack:
        yield {name: stack.enter_context(start(fence, root)) for name, start in servers.items()}


@pytest.fixture(autouse=True)
def clients(fence, endpoints, monkeypatch):
    """Fresh ones, without credentials."""
    for protocol, url in endpoints.items():
        monkeypatch.setenv(ENDPOINTS[protocol], url)
        fsspec.get_filesystem_class(protocol).clear_instance_cache()
    monkeypatch.setattr(download, "PAUSES", (0.001,))
    yield
    assert not fence.stopped


def sign_in(monkeypatch):
    for name, value in buckets.DUMMY_KEYS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("url", ["s3://private/set", "s3://public/set", "gs://public/set"])
def test_a_bucket_gives_the_results_of_a_folder(root, tiny, tmp_path, monkeypatch, capsys, url):
    if "private" in url:
        sign_in(monkeypatch)
    local = helpers.recipe("visdial_base", root, tiny, steps=4, shuffle_window=2)
    runs = [
        replace(local, data=data, out=tmp_path / name) for name, data in [("a", root), ("b", url)]
    ]
    runs = [replace(run, cache_dir=tmp_path / "cache") for run in runs]
    expected, found = (train("visdial_base", run) for run in runs)
    one, other = ((run.out / "last/model.safetensors").read_bytes() for run in runs)
    assert found == expected and one == other

    settings = {"checkpoint": (runs[1].out,), "cache_dir": tmp_path / "empty", "device": "cpu"}
    scored = evaluate.run(evaluate.Evaluation(data=url, out=tmp_path / "scores", **settings))
    assert scored == pytest.approx(expected)
    assert not Split.exists(url, "absent")
    assert "Trying again" not in capsys.readouterr().err


def test_a_private_bucket_denies_a_stranger_at_once(capsys):
    with pytest.raises(InputError, match=r"s3://private/set/val/manifest\.json.*403.*credentials"):
        Split("s3://private/set", "val")
    assert not capsys.readouterr().err


def test_credentials_that_cannot_be_used_do_not_close_a_public_bucket(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")  # without its secret
    assert Split.exists("s3://public/set", "val")


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("protocol", ENDPOINTS)
def test_a_denial_is_not_tried_again(fence, root, tmp_path, monkeypatch, capsys, protocol, status):
    sign_in(monkeypatch)
    with serve(root, lambda name, count: status) as server:
        monkeypatch.setenv(ENDPOINTS[protocol], fence.admit(server.server_port))
        address = locate(f"{protocol}://closed/set")
        for fetch in (
            lambda: download.fetch_json(address / "manifest.json"),
            lambda: download.download(address / "shard", "", 1, tmp_path / "shard"),
        ):
            with pytest.raises(InputError, match=f"(denied|{status}). Check the address and its"):
                fetch()
    assert server.requests and "Trying again" not in capsys.readouterr().err


@pytest.mark.parametrize("protocol", ENDPOINTS)
def test_a_missing_or_changed_shard_is_named(tmp_path, protocol):
    address, path = locate(f"{protocol}://public/set/val"), tmp_path / "shard"
    with pytest.raises(InputError, match=r"absent\.tar: there is no such file"):
        download.download(address / "absent.tar", "", 1, path)
    for size, message in (1, "more than the 1 bytes"), (None, "SHA-256"):
        with pytest.raises(InputError, match=message):
            download.download(address / "shard-000000.tar", "", size, path)
