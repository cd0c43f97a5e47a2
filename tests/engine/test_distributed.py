"""Training and scoring on several ranks, as real processes over gloo."""

import os
import signal
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from support import helpers, processes, vcr_helpers
from support.distributed import ENDLESS, assert_same_to_rounding, saved_step, three_updates
from support.distributed import flags as flags
from support.fused import Rerun, sized
from support.helpers import TINY, TOKENIZER, gradients, read_log, write_checkpoint, write_split
from support.processes import command, ended, results, run, started, succeed
from support.row_files import random_rows, write_rows
from support.streaming_helpers import serve
from support.vcr_bert import random_questions
from support.vcr_helpers import World

from vlfast import evaluate
from vlfast.arguments import parse_recipe
from vlfast.engine import graphs, ranks, reducer, run_folder
from vlfast.engine.updates import Updates
from vlfast.errors import InputError
from vlfast.methods import make_task
from vlfast.ops.dispatch import kernels
from vlfast.train import train
from vlfast.vcr.prepare.samples import write_vcr_split
from vlfast.visdial.choices import shard_choices
from vlfast.visdial.task import VisDialTask
from vlfast.vision.flags import RegionFlags

# VCR's last biases have a gradient of zero. With decay, Adam magnifies its rounding at each step.
EXACT = {"dropout": 0.0, "object_dropout": 0.0, "weight_decay": 0.0}


@pytest.fixture(scope="module")
def vcr(tmp_path_factory):
    folder = World("train").write(tmp_path_factory.mktemp("vcr"))
    World("val", seed=1).write(folder)
    return World("test", 1, seed=2).write(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    for split in "train", "val":
        write_vcr_split(folder, split, random_questions(3), TOKENIZER)
    init = write_checkpoint(folder / "init", replace(TINY, two_stream=False))
    return helpers.recipe("vcr_bert", folder, init, dropout=0.0, max_rows=200)


def wait_for(path, group):
    deadline = time.monotonic() + processes.PATIENCE
    while not (path.exists() and path.stat().st_size):
        assert time.monotonic() < deadline and all(process.is_alive() for process in group)
        time.sleep(0.02)


@pytest.mark.parametrize("seed", range(4))
def test_the_division_is_whole_even_and_of_fixed_counts(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        count, items = int(rng.integers(1, 10)), int(rng.integers(1, 50))
        sizes = rng.integers(1, 2 ** int(rng.integers(1, 12)), items, np.int16)
        shares = ranks.divide(sizes, count)
        assert sorted(np.concatenate(shares)) == list(range(items))
        assert list(map(len, shares)) == [len(range(at, items, count)) for at in range(count)]
        assert np.ptp([sizes[share].sum() for share in shares]) <= sizes.max()


@pytest.mark.parametrize(("count", "batch_size"), [(2, 5), (3, 2)], ids=["uneven", "idle rank"])
def test_ranks_make_the_updates_of_one_process(
    shards, tiny, vcr, bert, tmp_path, count, batch_size
):
    def visdial(name, **changes):
        changes |= {"dropout": 0.0, "min_lr": 1e-3, "lr": 1e-3, "val_dialogs": 1}
        return helpers.recipe(name, shards, tiny, **changes)

    rows = write_rows(tmp_path / "rows.jsonl", random_rows())  # of different numbers of options
    regions = RegionFlags((shards / "files/val/features.tsv",), "test")
    shard_choices(rows, tmp_path / "rows", "train", TOKENIZER, regions, hold_out=0.5)
    recipes = [
        replace(visdial("visdial_fast", max_rows=90), data=tmp_path / "rows", val_dialogs=None),
        visdial("visdial_base", max_rows=150),
        visdial("visdial_base", token_mask_rate=0.01, region_mask_rate=0.02),  # on some ranks only
        visdial("visdial_fast", max_rows=60),
        visdial("visdial_dense"),
        visdial("visdial_dense_fast", max_rows=400),
        vcr_helpers.recipe("tabvcr_answer", vcr, max_rows=200, **EXACT),
        vcr_helpers.recipe("r2c_rationale", vcr, resident="never", **EXACT),
        bert,
    ]
    recipes = [replace(settings, batch_size=batch_size) for settings in recipes]
    first, *others = results(count, tmp_path, three_updates, recipes)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    for ours, expected in zip(first, three_updates(recipes), strict=True):
        assert ours[0] == expected[0]
        torch.testing.assert_close(ours[1:], expected[1:], atol=1e-8, rtol=1e-8)


def sent_and_seeded(settings):
    """When each all-reduce starts, by the gradients added so far, and the ranks' random draws."""
    with patch.object(reducer, "BUCKET_BYTES", 2000):
        trainer = helpers.updates(settings)
    gradients(trainer)
    added, sent, start = [], [], ranks.start_sum
    for parameter in trainer.optimizer.parameters:  # called too if a kernel adds the gradient
        parameter.register_hook(lambda _: added.append(1))
    with (
        patch.object(
            ranks, "start_sum", lambda t: (sent.append((len(added), len(t))), start(t))[1]
        ),
    ):
        gradients(trainer, 2)
    return sent, len(trainer.batch(2).passes), len(trainer.optimizer.grad), torch.rand(4).tolist()


@pytest.mark.parametrize("name", ["visdial_base", "visdial_fast"])  # whose rounds are in pieces
def test_buckets_leave_once_during_the_last_pass(shards, tiny, tmp_path, name):
    changes = {"attention": "joint", "max_rows": 100, "dropout": 0.0, "batch_size": 6}
    settings = helpers.recipe(name, shards, tiny, **changes)
    one, other = results(2, tmp_path, sent_and_seeded, settings)
    for (*buckets, _), passes, size, _ in one, other:
        moments, lengths = zip(*buckets, strict=True)
        assert passes > 1 and sum(lengths) == size
        assert len(set(moments)) > len(buckets) / 2
    assert one[3] != other[3]  # so their dropout masks differ


def first_bf16_weights(settings):
    task = make_task(settings)
    task.compute_parameters()[0].data += ranks.rank()
    trainer = Updates(task, settings)
    before = task.compute_parameters()[0].data.clone()
    trainer.apply(trainer.batch(1))
    return before, task.compute_parameters()[0].data.clone()


def test_bf16_copies_are_the_same_on_all_ranks(vcr, tmp_path):
    settings = vcr_helpers.recipe("tabvcr_answer", vcr, precision="bf16")
    one, other = results(2, tmp_path, first_bf16_weights, settings)
    torch.testing.assert_close(one, other, atol=0, rtol=0)
    assert one[0].dtype == torch.bfloat16 and not torch.equal(*one)


def graphed_updates(settings):
    with (
        patch("vlfast.vcr.task.use_kernel", lambda *_: True),
        patch.object(graphs, "Recorder", Rerun),
    ):
        task = make_task(settings)
        task.model.double()
        trainer = Updates(task, settings)
        values = [trainer.apply(batch) for batch in trainer.batches(0, 8)]
    return values, [list(map(list, shapes)) for _, *shapes in trainer._graphs._captured]


def graphed_cases(recipes):
    # Steps of one row, so that these few objects fall in different buckets.
    with patch("vlfast.vcr.batches.bucket", lambda count, _: count + count % 2):
        return [graphed_updates(settings) for settings in recipes]


def test_graphs_with_batch_norms_are_captured_by_all_ranks_or_none(vcr, tmp_path):
    cases = ("tabvcr_answer", 6), ("tabvcr_answer", 5), ("r2c_answer", 5)
    recipes = [vcr_helpers.recipe(name, vcr, batch_size=size, **EXACT) for name, size in cases]
    one, other = results(2, tmp_path, graphed_cases, recipes)
    for (values, _), (expected, _) in zip(one, graphed_cases(recipes), strict=True):
        torch.testing.assert_close(values, expected, atol=1e-8, rtol=1e-8)
    assert one[0][1] == other[0][1] and 1 < len(one[0][1]) < 7
    assert one[1][1] == other[1][1] == []
    assert one[2][1] != other[2][1]  # without batch norms, each rank captures its own


def test_a_run_is_the_same_on_any_number_of_ranks(flags, shards, tmp_path):
    train(*parse_recipe(flags(out=tmp_path / "alone")))
    shown, silent = succeed(2, tmp_path, command, "train", flags("--max-steps", 3))
    assert "step 3: " in shown and "step 3" not in silent and "mrr" not in silent
    with serve(shards) as server:
        remote = flags("--data", server.url, "--cache-dir", tmp_path / "cache")
        assert "Resuming" in succeed(3, tmp_path, command, "train", remote)[0]
    assert {count for name, count in server.requests.items() if name.endswith(".tar")} == {1}
    assert_same_to_rounding(tmp_path / "run", tmp_path / "alone")


def run_all(evaluations, name):
    for settings in evaluations:
        evaluate.run(replace(settings, out=settings.out / name))


def test_evaluation_writes_the_same_files_even_with_fewer_items_than_ranks(
    shards, tiny, vcr, tmp_path
):
    lone = write_split(tmp_path / "lone", "test", count=1)
    released = tuple(vcr_helpers.write_released(tmp_path / f"{n}.th", seed=n) for n in range(2))
    cases = [(shards, "val", (tiny,)), (lone, "test", (tiny, tiny))]
    cases += [(vcr, "val", released), (vcr, "test", released[:1])]
    evaluations = [
        evaluate.Evaluation(
            data=data,
            split=split,
            checkpoint=models,
            out=tmp_path / str(n),
            device="cpu",
            max_rows=300,
        )
        for n, (data, split, models) in enumerate(cases)
    ]
    succeed(None, tmp_path, run_all, evaluations, "one")
    results(3, tmp_path, run_all, evaluations, "three")
    for settings in evaluations:
        one, three = (
            {path.name: path.read_bytes() for path in (settings.out / name).iterdir()}
            for name in ("one", "three")
        )
        assert {"metrics.json", "scores.npz"} < one.keys()
        assert three == one


def test_when_a_rank_is_killed_the_other_exits_and_the_run_resumes(flags, tmp_path):
    out, arguments = tmp_path / "run", flags(*ENDLESS, "--save-minutes", 0)
    with started(2, tmp_path, command, "train", arguments) as group:
        wait_for(out / "last/training.json", group)
        group[1].kill()
        statuses, outputs = ended(group, tmp_path)
    assert statuses == [1, -signal.SIGKILL]
    assert "lost contact" in outputs[0] and "Traceback" not in outputs[0]
    more = "--max-steps", saved_step(out) + 2
    succeed(2, tmp_path, command, "train", flags(*ENDLESS, *more))
    assert [record["step"] for record in read_log(out)] == list(range(1, more[1] + 1))


def test_sigterm_to_one_rank_saves_and_stops_all(flags, tmp_path):
    out = tmp_path / "run"
    with started(2, tmp_path, command, "train", flags(*ENDLESS)) as group:
        wait_for(out / "log.jsonl", group)
        group[1].terminate()
        assert ended(group, tmp_path)[0] == [128 + signal.SIGTERM] * 2
    assert saved_step(out) == read_log(out)[-1]["step"]


def terminated_in_validation():
    if os.environ["RANK"] == "1":
        patch.object(VisDialTask, "validate", lambda _: signal.raise_signal(signal.SIGTERM)).start()


def test_sigterm_in_a_validation_keeps_the_save_before_it(flags, tmp_path):
    arguments = flags("--no-validate-start")
    statuses, _ = run(2, tmp_path, command, "train", arguments, terminated_in_validation)
    assert statuses == [1, 128 + signal.SIGTERM]
    assert saved_step(tmp_path / "run") == 3


def unreadable_batch():
    if os.environ["RANK"] == "1":
        patch.object(VisDialTask, "passes", side_effect=InputError("A shard is damaged.")).start()


def unreadable_validation():
    if os.environ["RANK"] == "1":
        failure = InputError("A shard is damaged.")
        patch("vlfast.visdial.scoring.ScoringBatch.of", side_effect=failure).start()


def full_disk():
    patch.object(run_folder, "save_file", side_effect=OSError("No space left")).start()


@pytest.mark.parametrize(
    ("prepare", "more", "message"),
    [
        (unreadable_batch, [], "A shard is damaged."),
        (unreadable_validation, [], "A shard is damaged."),
        (full_disk, [], "No space left"),
        (None, ["--lr", 1e30, "--weight-decay", 0], "not finite at step 2"),
    ],
)
def test_an_error_on_one_rank_ends_all_with_its_message(flags, tmp_path, prepare, more, message):
    statuses, outputs = run(2, tmp_path, command, "train", flags(*more), prepare)
    assert statuses == [1, 1]
    assert all(message in output and "Traceback" not in output for output in outputs)


def test_a_live_runs_folder_is_refused_on_every_rank(flags, tmp_path):
    with run_folder.RunFolder.open(tmp_path / "run", *parse_recipe(flags())):
        statuses, outputs = run(2, tmp_path, command, "train", flags())
    assert statuses == [1, 1]
    assert all("Another run is using" in output for output in outputs)


def name_a_clusters_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"


def listening_addresses(process):
    """Of the process and all that it started."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    sockets = [one for member in family for one in member.net_connections("tcp")]
    return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}


def test_gpus_calls_torchrun_which_stays_on_loopback_and_passes_on_sigterm(tmp_path):
    out = tmp_path / "run"
    arguments = "--recipe", "visdial_fast", "--gpus", 2, "--device", "cpu", "--out", out, *ENDLESS
    with started(None, tmp_path, command, "train", arguments, name_a_clusters_interface) as group:
        try:
            wait_for(out / "log.jsonl", group)
            assert listening_addresses(group[0]) == {"127.0.0.1"}
        finally:
            group[0].terminate()
            (status,), (output,) = ended(group, tmp_path)
    assert status == 128 + signal.SIGTERM
    assert output.count("this is the demo") == output.count("Stopped after") == 1
    assert saved_step(out) == read_log(out)[-1]["step"]


def test_more_ranks_than_gpus_are_refused(flags, tmp_path):
    more = "--gpus", torch.cuda.device_count() + 1, "--device", "None"
    (status,), (output,) = run(None, tmp_path, command, "train", flags(*more))
    assert status == 1 and "need a GPU each" in output


def gpu_losses(settings):
    with kernels(settings.kernels), patch.object(reducer, "BUCKET_BYTES", 2000):
        trainer = Updates(make_task(settings), settings)
        return torch.stack([trainer.apply(batch) for batch in trainer.batches(0, 12)]).cpu()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("mode", ["stock", "fused"])
@pytest.mark.parametrize("method", ["visdial", "vcr"])
def test_one_cuda_rank_over_nccl_follows_a_plain_run(shards, vcr, tmp_path, method, mode):
    settings = vcr_helpers.recipe("tabvcr_answer", vcr, **EXACT)
    if method == "visdial":
        init = write_checkpoint(tmp_path / "init", sized(64), deviation=0.08)
        settings = helpers.recipe("visdial_base", shards, init, dropout=0.0)
    settings = replace(settings, device="cuda", kernels=mode, lr=1e-4)
    (values,) = results(1, tmp_path, gpu_losses, settings, device="cuda")
    torch.testing.assert_close(values, gpu_losses(settings), atol=0, rtol=2e-2)
