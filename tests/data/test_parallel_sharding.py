"""Sharding gives the same bytes, errors and notices whatever the number of cores."""

import json
import os
import select
import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest
from support.conversions import Vcr, VisDial, content, interrupt, kept_samples
from support.data_files import small_dialogs, write_json
from support.feature_layouts import IDS, LAYOUTS, read, write
from support.pretrain_helpers import write_cc, write_vqa

from vlfast.console import say
from vlfast.data import workers
from vlfast.data.workers import in_order
from vlfast.errors import InputError
from vlfast.visdial.annotations import read_dialogs

BATCHES = [
    "data.features.stored.IMAGES_AT_ONCE",
    "data.sharding.TEXTS_AT_ONCE",
    "data.sharding.SAMPLES_AT_ONCE",
    "visdial.annotations.DIALOGS_AT_ONCE",
    "visdial.sharding.CHUNK",
    "pretrain.sharding.LABELLED_AT_ONCE",
    "vcr.annotations.AT_ONCE",
    "vcr.prepare.h5_files.CHECKED_AT_ONCE",
    "vcr.prepare.samples.IMAGES_AT_ONCE",
    "vcr.prepare.samples.COUNTED_AT_ONCE",
]


@pytest.fixture
def cores(monkeypatch):
    """Sets their number, makes tiny inputs worth workers, and returns the list of forks."""
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())

    def use(count, batch=2):
        monkeypatch.setattr(workers, "cores", lambda: count)
        monkeypatch.setattr(workers, "WORTH_A_WORKER", 1)
        for name in BATCHES:
            monkeypatch.setattr(f"vlfast.{name}", batch)
        return forks

    before = psutil.Process().children()
    yield use
    assert psutil.Process().children() == before


@pytest.mark.parametrize("count", [1, 2, 5])
def test_results_notices_and_the_first_error_keep_their_order(cores, capsys, count):
    def work(number):
        if number in (4, 13, 30):
            say(f"at {number}")
        if number in (17, 19, 22):
            raise InputError(f"bad {number}")
        return number, os.getpid(), bytes([number]) * 200_000 * (number % 3)

    cores(count)
    results = []
    with pytest.raises(InputError) as caught:
        results.extend(in_order(work, range(40), 3))
    assert str(caught.value) == "bad 17" and capsys.readouterr().err == "at 4\nat 13\n"
    numbers, processes, payloads = zip(*results, strict=True)
    assert numbers == tuple(range(17)) and len(set(processes)) == count
    assert payloads == tuple(bytes([n]) * 200_000 * (n % 3) for n in numbers)


def test_workers_run_only_a_little_ahead(cores, tmp_path):
    cores(2)
    results = in_order(lambda number: (tmp_path / str(number)).touch(), range(100))
    next(results)
    time.sleep(0.2)
    results.close()
    assert len(list(tmp_path.iterdir())) <= 2 * (workers.SLOTS + 1) + 1


def test_a_killed_worker_is_reported(cores):
    cores(2)
    with pytest.raises(InputError, match="status -9, perhaps for lack of memory"):
        list(in_order(lambda n: n == 5 and os.kill(os.getpid(), signal.SIGKILL), range(8)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_end_with_a_killed_caller(cores):
    cores(3)
    reading, writing = os.pipe()
    if not (caller := os.fork()):
        try:
            for number in in_order(abs, range(100)):
                if number == 5:
                    os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.close(writing)
    assert os.waitstatus_to_exitcode(os.waitpid(caller, 0)[1]) == -signal.SIGKILL
    assert select.select([reading], [], [], 60)[0]  # which every worker's copy would keep open
    os.close(reading)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workers_read_every_layout(cores, tmp_path, layout):
    paths = write(layout, tmp_path)
    expected, forks = read(paths, IDS * 4), cores(2)
    np.testing.assert_equal(read(paths, IDS * 4), expected)
    assert forks


@pytest.mark.parametrize("method", ["visdial", "visdial text", "vcr"])
def test_a_stopped_conversion_goes_on_with_other_cores(cores, tmp_path, monkeypatch, method):
    case = (Vcr if method == "vcr" else VisDial)(tmp_path, monkeypatch)
    if method == "visdial text":
        case.flags |= {"features": [], "feature_source": None}
    case.convert(tmp_path / "one")
    forks = cores(2, batch=1)
    interrupt(partial(case.convert, tmp_path / "many"), case.samples // 2)
    assert forks and kept_samples(tmp_path / "many")
    cores(3, batch=1 if method == "vcr" else 5)
    case.convert(tmp_path / "many")
    assert content(tmp_path / "many") == content(tmp_path / "one")


@pytest.mark.parametrize("convert", [write_cc, write_vqa])
def test_pretraining_gives_the_same_bytes(cores, tmp_path, convert):
    for name in "one", "many":
        (tmp_path / name).mkdir()
    convert(tmp_path / "one", "val")
    forks = cores(3)
    convert(tmp_path / "many", "val")
    assert forks and content(tmp_path / "many") == content(tmp_path / "one")


@pytest.mark.parametrize("seed", range(6))
def test_the_first_bad_dialog_is_named_whatever_the_batches(cores, tmp_path, seed):
    rng, given = np.random.default_rng(seed), small_dialogs()
    dialogs = given["data"]["dialogs"] = json.loads(json.dumps(given["data"]["dialogs"] * 4))
    for dialog in dialogs[rng.integers(1, 12) :]:  # which agree with each other
        for turn in dialog["dialog"]:
            turn["answer_options"].append(0)
    dialogs[rng.integers(12)]["dialog"][1]["question"] = 99
    path, messages = write_json(tmp_path / "dialogs.json", given), set()
    for count, batch in (1, 100), (2, 1), (3, 4):
        cores(count, batch)
        with pytest.raises(InputError) as caught:
            read_dialogs(path)
        messages.add(str(caught.value))
    assert len(messages) == 1
