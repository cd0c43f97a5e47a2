import importlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from vlfast.errors import InputError
from vlfast.ops.dispatch import PASSED_ON_GPU

ROOT = Path(__file__).parents[2]


@pytest.fixture
def tool(monkeypatch):
    """Imports a module of tools/."""
    monkeypatch.chdir(ROOT)  # where train_startup's process finds a vlfast that is not installed
    return importlib.import_module


@pytest.fixture
def bench(tool, tmp_path):
    def run(*flags):
        path = tmp_path / "rows.json"
        tool("bench").main(["--size=tiny", "--device=cpu", f"--json={path}", *map(str, flags)])
        return json.loads(path.read_text())

    return run


def test_every_case_checks_and_times(bench, tool, tmp_path, capsys):
    rows = bench("--chart", tmp_path / "chart.svg")
    names = [row["name"] for row in rows]
    needy = {"tags", "text_cross_encoder"}  # of NLTK's data, and of an optional peer
    for case in set(tool("benchmarks.cases").select([])) - needy:
        assert any(name.startswith(case) for name in names), case
    assert len(set(names)) == len(names)
    table = capsys.readouterr().out
    labels = {element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()}
    for row in rows:
        assert row["device"] == "cpu" and row["unit"] and row["peer"] and row["sizes"]
        assert 0 < row["value"] < np.inf and 0 < row["peer_value"] < np.inf
        faster = (row["value"] > row["peer_value"]) == row["unit"].endswith("/s")
        assert (row["ratio"] > 1) == faster
        assert row["name"] in table
        assert (row["name"] in labels) == row["peer_measured"]


def test_the_cross_encoder_is_checked_then_timed(bench):
    pytest.importorskip("sentence_transformers")
    rows = bench("--only", "text_cross_encoder")
    assert [row["name"] for row in rows] == ["text_cross_encoder", "text_cross_encoder_shared"]


def test_every_command_has_a_job(tool):
    assert tool("benchmarks.commands.jobs").JOBS.keys() == tool("benchmarks.cases").COMMANDS.keys()


def test_a_command_is_measured_at_each_share_and_without_the_benchs_memory(bench, tmp_path):
    flags = "--only", "command_shard_h5", "--scratch", tmp_path / "kept", "--shares", 0, 0.01
    rows = bench(*flags)
    assert [row["sizes"]["inputs"] for row in rows] == [10, 21]
    for row in rows:
        assert row["sizes"]["written_bytes"] > row["sizes"]["inputs"] * 36 * 2048 * 2
        assert row["cpu_seconds"] > 0
        assert row["peer_peak_memory_gb"] < 0.1  # this process holds torch, and so far more
    assert len(list((tmp_path / "kept").iterdir())) == 2


def test_a_command_that_fails_is_not_timed(bench, tool, monkeypatch, capsys):
    jobs = tool("benchmarks.commands.jobs")
    monkeypatch.setitem(jobs.JOBS, "help_train", partial(jobs.load, "exit('it broke')", "sys"))
    with pytest.raises(SystemExit, match="no timing for command_help_train"):
        bench("--only", "command_help_train")
    assert "it broke" in capsys.readouterr().err


def test_checking_a_card_leaves_out_the_cases_that_never_use_it(tool):
    cases = tool("benchmarks.cases")
    for name in cases.select([], check_gpu=True):
        source = inspect.getsource(inspect.getmodule(cases.load(name)))
        assert re.search(r"bench\.(device|op_row|budget_row)", source), name


def test_tags_are_checked_then_timed(bench, nltk_data, monkeypatch):
    rows = bench("--only", "tags")
    assert [row["name"] for row in rows] == ["tags_matching", "tags", "tags_all_cores"]
    monkeypatch.setattr("vlfast.vcr.tags.new_tags.NOUNS", ())
    with pytest.raises(SystemExit, match="no timing for tags"):
        bench("--only", "tags")


def test_tags_are_skipped_without_nltks_data(bench, monkeypatch, capsys):
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr("nltk.download", None)
    assert bench("--only", "tags") == []
    assert "Skipped: NLTK's" in capsys.readouterr().err


def test_the_checks_hold_in_bf16(bench):
    names = [
        "score_joint",
        "text_shared",
        "attention_co_shared",
        "linear_gelu",
        "adam",
        "vcr_embed",
        "vcr_train_answer",
        "vcr_score_answer",
    ]
    rows = bench("--precision=bf16", "--only", *names)
    assert {row["name"] for row in rows if row["precision"] == "bfloat16"} >= set(names)


def test_given_shards_without_images(bench, tool, tmp_path):
    from vlfast.visdial.sharding import shard_visdial

    generated = tool("benchmarks.world").Generated(tmp_path, tool("benchmarks.sizes").TINY)
    tokenizer = generated.world.tokenizer
    tokenizer.save(tmp_path)
    shard_visdial(tmp_path / "dialogs", tmp_path / "mine", "train", tokenizer)
    flags = "--data", tmp_path / "mine", "--split=train", "--text-encoder", tmp_path
    flags += ("--precision=bf16",)  # training's bf16 check, on a model with no ReLU to flip
    rows = bench(*flags, "--only", "score_shared", "train_base", "train_dense", "attention_co")
    assert [row["name"] for row in rows] == ["score_shared", "train_base"]
    assert all("language-only" in row["note"] for row in rows)


def _one_more(values):
    values[-1] += 1
    return values


def _another_token(chunk):
    chunk.inputs.text.tokens[0] += 1
    return chunk


def _same_values_other_gradient(out):
    return out + 0.1 * (out - out.detach())


@pytest.mark.parametrize(
    ("case", "target", "spoil"),
    [
        ("score_joint", "vlfast.ops.products.product", lambda out: 1.05 * out),
        ("score_shared", "vlfast.models.layers.co_attention", lambda o: (o[0], o[1].roll(40, 0))),
        ("text_shared", "vlfast.models.layers.attention", lambda out: out.roll(1, 0)),
        ("vcr_embed", "vlfast.models.layers.attention", lambda out: out.roll(1, 0)),
        ("train_base", "vlfast.models.layers.attention", _same_values_other_gradient),
        ("train_cc", "vlfast.models.layers.attention", _same_values_other_gradient),
        ("train_vqa", "vlfast.ops.products.product", lambda out: 1.05 * out),
        ("train_dense_shared", "vlfast.ops.products.product", lambda out: out * torch.nan),
        ("attention_regions", "benchmarks.ops.attention.attention", _same_values_other_gradient),
        ("add_norm", "benchmarks.ops.add_norm.add_norm", lambda out: out + 0.01),
        ("linear_gelu", "benchmarks.ops.linear_gelu.linear_gelu", torch.relu),
        ("adam", "benchmarks.ops.adam.adam", None),
        ("metrics", "vlfast.ops.ranking.true_ranks", _one_more),
        ("reader", "vlfast.data.reader.Split.read_json", lambda record: {"image_id": 0}),
        (
            "tsv",
            "vlfast.data.features.stored.region_rows",
            lambda r: replace(r, boxes=r.boxes[::-1]),
        ),
        ("vcr_train_answer", "vlfast.vcr.model.lstm", _same_values_other_gradient),
        ("vcr_score_rationale", "vlfast.vcr.model.lstm", lambda out: out.roll(1, 0)),
        ("batches_train_fast", "vlfast.visdial.task.pack", _another_token),
    ],
)
def test_a_wrong_output_is_never_timed(bench, monkeypatch, tmp_path, capsys, case, target, spoil):
    real = pkgutil.resolve_name(target)
    monkeypatch.setattr(target, lambda *arguments: spoil and spoil(real(*arguments)))
    with pytest.raises(SystemExit, match=f"no timing for {case}"):
        bench("--only", case)
    assert json.loads((tmp_path / "rows.json").read_text()) == []
    message = capsys.readouterr().err
    assert f"{case} failed" in message and "Traceback" not in message


def test_generated_lengths_are_the_real_ones(tool):
    world, rng = tool("benchmarks.world"), np.random.default_rng(0)
    real = {"caption": (12.5, 21), "question": (5.4, 9), "answer": (3.4, 11), "option": (4.7, 12)}
    real |= {"vcr_question": (7.2, 11), "vcr_answer": (8.4, 14), "vcr_rationale": (16.8, 32)}
    for kind, (mean, high) in real.items():
        lengths = world.draw_lengths(rng, kind, 50_000)
        assert lengths.mean() == pytest.approx(mean, abs=0.1)
        assert np.percentile(lengths, 95) == pytest.approx(high, abs=1)
    assert (world.draw_relevance(rng, 2000, 100) > 0).mean() == pytest.approx(0.12, abs=0.005)


@pytest.mark.parametrize("flags", [["--help"], ["--only", "scroe"]])
def test_help_and_a_wrong_name_list_the_cases_without_torch(flags):
    command = [sys.executable, "-X", "importtime", ROOT / "tools" / "bench.py", *flags]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == (flags != ["--help"])
    assert "score_joint" in done.stdout + done.stderr
    assert " torch\n" not in done.stderr and "Traceback" not in done.stderr


def test_checking_a_card_runs_the_tests_and_compiles_before_it_times(bench, tool, monkeypatch):
    card = tool("benchmarks.card")
    monkeypatch.setattr(card, "TESTS", [str(ROOT / "tests" / "data" / "test_order.py"), "-n=0"])
    commands, run = [], subprocess.run

    def recorded(command, **options):
        commands.append((command, run(command, **options)))
        return commands[-1][1]

    monkeypatch.setattr(subprocess, "run", recorded)
    (row,) = bench("--check-gpu", "--commit=abc1234", "--only", "score_joint")
    assert " passed" in row["tests"] and row["commit"] == "abc1234"
    (compiled,) = (result for command, result in commands if "score_joint" in command)
    assert compiled.returncode == 0 and "score_joint" in compiled.stdout


def test_nothing_is_timed_on_a_card_that_fails_its_tests(bench, tool, monkeypatch, tmp_path):
    (tmp_path / "test_card.py").write_text("def test_a_kernel(): assert 1 == 2")
    monkeypatch.setattr(tool("benchmarks.card"), "TESTS", [str(tmp_path), "-n=0"])
    with pytest.raises(InputError, match=r"(?s)Nothing is timed.*test_a_kernel"):
        bench("--check-gpu", "--only", "adam")
    assert not (tmp_path / "rows.json").exists()


@pytest.mark.parametrize(
    ("load", "processes", "refusal"),
    [("0", 1, None), ("[N/A]", 0, None), ("55", 1, "55% busy"), ("0", 2, "2 processes")],
)
def test_a_busy_card_is_refused(tool, monkeypatch, load, processes, refusal):
    card = tool("benchmarks.card")
    answers = {"gpu=utilization.gpu": [load], "compute-apps=pid": ["1"] * processes}
    monkeypatch.setattr(card, "query", lambda device, fields: answers[fields])
    with pytest.raises(InputError, match=refusal) if refusal else nullcontext():
        card.require_idle(torch.device("cpu"))


def test_every_fast_path_of_one_gpu_is_timed_switched_off(tool):
    timed = {path for paths in tool("benchmarks.cases").PATHS.values() for path in paths}
    assert timed >= PASSED_ON_GPU - {"bucket_events"}  # which needs several
