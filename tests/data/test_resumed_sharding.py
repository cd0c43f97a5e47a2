"""A conversion that stops goes on from its finished shards, to the bytes of an unbroken one."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from benchmarks.fake_features import random_regions
from support.conversions import Vcr, VisDial, content, interrupt, kept_samples, spy
from support.data_files import write_json
from support.helpers import TINY, write_checkpoint

from vlfast.data.partial import Partial
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.vcr.annotations import TASKS
from vlfast.vcr.bert.embedding import Embedder

TRACED = "data/writer.py", "data/journal.py", "data/partial.py"


@pytest.fixture
def visdial(tmp_path, monkeypatch):
    return VisDial(tmp_path, monkeypatch)


@pytest.fixture
def vcr(tmp_path, monkeypatch):
    return Vcr(tmp_path, monkeypatch)


def assert_resumes(case, out, expected, kept, **changes):
    """Sample 0 is left out of `worked_on`, since VisDial always reads it for its widths."""
    case.worked_on.clear()
    case.convert(out, **changes)
    assert case.worked_on == set(range(max(kept, 1), case.samples))
    assert content(out) == expected
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["val"]


def run_forked(convert, moment=None, signal_number=signal.SIGKILL):
    """Signals a real process at that line of the writer's, or else returns how many it ran."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with os.fdopen(reading) as pipe:
            lines = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == (0 if moment is None else -signal_number)
        return int(lines or 0)
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(TRACED):
            return None
        if event == "line" and next(lines) == moment:
            os.kill(os.getpid(), signal_number)
        return trace

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
        sys.settrace(trace)
        convert()
        os.write(writing, b"%d" % next(lines))
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("method", "kills"), [("visdial", 12), ("vcr", 4)])
def test_killed_at_any_line(method, kills, request, tmp_path):
    case = request.getfixturevalue(method)
    lines = run_forked(partial(case.convert, tmp_path / "unbroken"))
    expected, seen = content(tmp_path / "unbroken"), set()
    rng = random.Random(0)
    moments = [int((part + rng.random()) * lines / kills) for part in range(kills)]
    for moment in moments + [*range(lines - 11, lines, 2)] * (method == "visdial"):  # the renames
        out = tmp_path / str(moment)
        sent = signal.SIGTERM if moment == moments[1] else signal.SIGKILL
        run_forked(partial(case.convert, out), moment, sent)
        if Split.exists(out, "val"):
            assert content(out) == expected and not Partial.names(out)
            continue
        seen.add(kept := kept_samples(out))
        assert_resumes(case, out, expected, kept)
    assert len(seen) >= 3


@pytest.mark.parametrize("method", ["visdial", "vcr"])
def test_interrupted_twice_while_replacing(method, request, tmp_path, capsys):
    case, out = request.getfixturevalue(method), tmp_path / "out"
    case.convert(out)
    expected, step = content(out), case.samples // 3
    for _ in range(2):
        interrupt(partial(case.convert, out, overwrite=True), step)
        assert content(out) == expected
    assert "Repeat the command" in capsys.readouterr().err
    assert_resumes(case, out, expected, 2 * step, overwrite=True)
    assert "Resuming after" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["full disk", "torn journal", "changed shard"])
def test_only_whole_shards_are_kept(visdial, tmp_path, damage):
    visdial.convert(tmp_path / "unbroken")
    out, syncs = tmp_path / "out", itertools.count()
    hidden = Partial(out, "val")

    def fill_up(_):
        if next(syncs) == 7:  # after the job, and three shards with their receipts
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="No space left"):
        spy(patch, os, "fsync", fill_up)
        visdial.convert(out)
    assert len(list(hidden.split.iterdir())) == 3
    if damage == "torn journal":
        journal = hidden.folder / "journal.jsonl"
        journal.write_bytes(journal.read_bytes()[:-9])
    elif damage == "changed shard":
        path = hidden.split / "shard-000002.tar"
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    interrupt(partial(visdial.convert, out), 2)
    assert_resumes(visdial, out, content(tmp_path / "unbroken"), 8 if damage == "full disk" else 6)


def test_a_bad_record_and_a_typo_lose_nothing(visdial, tmp_path):
    visdial.write_features({6: random_regions(0, width=9)})  # the first that a second run reads
    for _ in range(2):
        visdial.worked_on.clear()
        with pytest.raises(InputError, match=r"line 7.*9 features.*line 1.*8 features"):
            visdial.convert(tmp_path / "out")
        assert kept_samples(tmp_path / "out") == 6
    assert min(visdial.worked_on) == 6
    with pytest.raises(InputError, match=r"absent\.tsv is not a file"):
        visdial.convert(tmp_path / "out", features=[tmp_path / "absent.tsv"])
    assert kept_samples(tmp_path / "out") == 6


def same_size_and_time(case):
    (path,) = case.flags["features"]
    before = path.stat()
    case.write_features({0: random_regions(99, count=1)})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def cased(case):
    """The same vocabulary."""
    case.flags["tokenizer"].save(folder := case.flags["dialogs"].with_name("cased"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | {"do_lower_case": False})
    return {"tokenizer": Tokenizer.load(folder)}


def no_question_tags(case):
    case.released.pickle("question", {item["annot_id"]: {} for item in case.released.items})


@pytest.mark.parametrize(
    ("method", "change", "named"),
    [
        ("visdial", same_size_and_time, "--features"),
        ("visdial", lambda case: {"dense": None}, "--dense"),
        ("visdial", cased, "word pieces"),
        ("vcr", lambda case: {"average_detections": True}, "--average-detections"),
        ("vcr", no_question_tags, "new tags"),
    ],
)
def test_other_inputs_start_over(method, change, named, request, tmp_path, capsys):
    case, out = request.getfixturevalue(method), tmp_path / "out"
    interrupt(partial(case.convert, out), 3)
    changes = change(case) or {}
    case.convert(tmp_path / "unbroken", **changes)
    assert_resumes(case, out, content(tmp_path / "unbroken"), 0, **changes)
    assert f"other inputs or settings. Changed: {named}." in capsys.readouterr().err


def test_bert_embeds_only_what_is_left(vcr, tmp_path, monkeypatch, capsys):
    config, pairs = replace(TINY, two_stream=False), []
    spy(monkeypatch, Embedder, "embed", lambda _, given: pairs.extend(given))
    vcr.flags |= dict.fromkeys(["answer_embeddings", "rationale_embeddings", "text_encoder"])
    vcr.flags |= {"bert": str(write_checkpoint(tmp_path / "bert", config)), "device": "cpu"}
    vcr.convert(tmp_path / "unbroken")
    for name in "out", "other":
        interrupt(partial(vcr.convert, tmp_path / name), 2)
    pairs.clear()
    vcr.convert(tmp_path / "out")
    ours, unbroken = (Split(tmp_path / name, "val") for name in ("out", "unbroken"))
    assert len(pairs) == 4 * sum((ours.items[task]["sample"] >= 2).sum() for task in TASKS) > 0
    assert ours.manifest.index_sha256 == unbroken.manifest.index_sha256
    for where in itertools.product(range(vcr.samples), ours.manifest.members):
        np.testing.assert_allclose(ours.read(*where), unbroken.read(*where), rtol=2**-10, atol=1e-5)

    shutil.rmtree(tmp_path / "bert")
    write_checkpoint(tmp_path / "bert", config, seed=1)
    vcr.convert(tmp_path / "other")
    assert "Changed: embeddings." in capsys.readouterr().err
