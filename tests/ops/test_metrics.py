import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from vlfast.errors import InputError
from vlfast.metrics import option_ranks, round_metrics, visdial_metrics
from vlfast.ops import ranking
from vlfast.ops.dispatch import kernels


def sorted_ranks(row):
    order = sorted(range(len(row)), key=lambda i: (-row[i], i))
    return [place + 1 for _, place in sorted(zip(order, range(len(row)), strict=True))]


def sorted_metrics(scores, gt_index, dense_rounds, relevance):
    ranks = [sorted_ranks(row) for row in scores.tolist()]
    true = np.array([row[i] for row, i in zip(ranks, gt_index, strict=True)])
    metrics = {"mrr": np.mean(1 / true), "mean_rank": true.mean()}
    metrics |= {f"r{k}": np.mean(true <= k) for k in (1, 5, 10)}
    ndcg = []
    for row, gains in zip(dense_rounds, relevance.tolist(), strict=True):
        if count := np.count_nonzero(gains):
            ranked = [gain for _, gain in sorted(zip(ranks[row], gains, strict=True))]
            actual, ideal = (
                sum(gain / math.log2(i + 2) for i, gain in enumerate(order[:count]))
                for order in (ranked, sorted(gains, reverse=True))
            )
            ndcg.append(actual / ideal)
    metrics["ndcg_excluded"] = len(relevance) - len(ndcg)
    return metrics | ({"ndcg": np.mean(ndcg)} if ndcg else {})


def random_rounds(options, dtype, rounds=23):
    """Rounds from tie-free to all tied, with infinities, and relevance from none to all."""
    rng = np.random.default_rng(options)
    scores = rng.normal(size=(rounds, options))
    scores[::2] = np.round(scores[::2] * rng.choice([0, 1, 30], (len(scores[::2]), 1)))
    scores[rng.random(scores.shape) < 0.02] = np.inf
    scores[rng.random(scores.shape) < 0.02] = -np.inf
    dense = rng.permutation(rounds)[: rounds // 2]
    relevant = rng.random((len(dense), options)) < np.linspace(0, 1, len(dense))[:, None]
    relevance = relevant * rng.integers(1, 6, relevant.shape) / 5
    return scores.astype(dtype), rng.integers(options, size=rounds), dense, relevance


@pytest.fixture(scope="module")
def case(golden):
    tensors = load_file(golden / "metrics.safetensors")
    return {key: tensors[key] for key in ("scores", "gt_index", "relevance", "dense_round_id")}


def test_golden(golden, case):
    expected = json.loads((golden / "metrics.json").read_text())
    names = {"mrr": "mrr", "r1": "r@1", "r5": "r@5", "r10": "r@10", "mean_rank": "mean"}
    wanted = {ours: expected[theirs] for ours, theirs in names.items()}
    metrics = visdial_metrics(**case)
    assert metrics == pytest.approx(wanted | {"ndcg": expected["ndcg"], "ndcg_excluded": 0})
    assert json.loads(json.dumps(metrics)) == metrics
    assert visdial_metrics(case["scores"], case["gt_index"]) == pytest.approx(wanted)
    for dialog, ndcg in enumerate(expected["ndcg_per_dialog"]):
        alone = {key: value[dialog : dialog + 1] for key, value in case.items()}
        assert visdial_metrics(**alone)["ndcg"] == pytest.approx(ndcg)
    ranks = option_ranks(case["scores"])
    assert ranks.dtype == np.int32
    np.testing.assert_array_equal(ranks, load_file(golden / "metrics.safetensors")["ranks"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [1, 2, 7, 15, 16, 17, 32, 33, 100, 257, 800])
def test_counting_equals_sorting(options, dtype):
    scores, gt_index, dense, relevance = random_rounds(options, dtype)
    assert option_ranks(scores).tolist() == [sorted_ranks(row) for row in scores.tolist()]
    for gains in (relevance, relevance.astype(np.float32)):
        expected = sorted_metrics(scores, gt_index, dense, gains)
        assert round_metrics(scores, gt_index, dense, gains) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("options", [1, 31, 32, 33, 100, 257])
def test_kernels_equal_sorting(kernel_device, monkeypatch, options, dtype):
    monkeypatch.setattr(ranking, "_threads", lambda: pytest.fail("ranked on the host"))
    scores, *labels = random_rounds(options, np.float64)
    scores[0] = 1 + np.arange(options) * 1e-12
    scores = torch.tensor(scores.T.copy(), device=kernel_device, dtype=dtype, requires_grad=True).T
    assert option_ranks(scores).tolist() == [sorted_ranks(row) for row in scores.tolist()]
    expected = sorted_metrics(scores, *labels)
    labels = [torch.tensor(array, device=kernel_device) for array in labels]
    assert round_metrics(scores, *labels) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("options", [1, 33, 100])
def test_labels_on_the_device_stay_there(kernel_device, monkeypatch, options):
    scores, gt_index, _, relevance = random_rounds(options, np.float32, rounds=24)
    ids, relevance = 1 + np.arange(12) % 2, relevance.astype(np.float32)
    arrays = scores.reshape(12, 2, -1), gt_index.reshape(12, 2), relevance, ids
    tensors = [torch.tensor(array, device=kernel_device) for array in arrays]
    expected = sorted_metrics(scores, gt_index, 2 * np.arange(12) + ids - 1, relevance)
    monkeypatch.setattr("vlfast.metrics._array", lambda *_: pytest.fail("copied to the host"))
    assert visdial_metrics(*tensors) == pytest.approx(expected, rel=1e-12)
    del expected["ndcg"], expected["ndcg_excluded"]
    assert visdial_metrics(*tensors[:2]) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("gt_index", value) for value in (-1, 100, 2**32)],
        *[("dense_round_id", value) for value in (0, 11, 2**40)],
        *[("relevance", value) for value in (-0.5, math.nan, math.inf)],
    ],
)
def test_a_bad_label_on_the_device_is_located(kernel_device, case, name, value):
    tensors = {key: torch.tensor(array, device=kernel_device) for key, array in case.items()}
    assert ranking.tally(*map(tensors.get, ("scores", "gt_index", "dense_round_id", "relevance")))
    tensors[name][5] = value
    with pytest.raises(InputError, match=rf"{name}\[5"):
        visdial_metrics(**tensors)


def test_kernels_on_the_golden_scores(kernel_device, case):
    tensors = {key: torch.tensor(value, device=kernel_device) for key, value in case.items()}
    assert visdial_metrics(**tensors) == pytest.approx(visdial_metrics(**case), rel=1e-12)
    tensors["scores"][3, 4, 99] = torch.nan
    for call in (lambda: visdial_metrics(**tensors), lambda: option_ranks(tensors["scores"])):
        with pytest.raises(InputError, match=r"scores\[3, 4, 99\] is NaN"):
            call()


def test_scores_that_no_kernel_takes_move_to_the_host(kernel_device):
    pair = torch.tensor([2**53, 2**53 + 1], device=kernel_device)
    assert option_ranks(pair).tolist() == [2, 1]
    with kernels("stock"):
        assert option_ranks(pair.bfloat16()).tolist() == [1, 2]


@pytest.mark.parametrize("options", [1, 7, 100])
def test_stock_selects_the_definitions_on_a_cpu(options, monkeypatch):
    rounds = random_rounds(options, np.float32)
    metrics, ranks = round_metrics(*rounds), option_ranks(rounds[0])
    monkeypatch.setattr(ranking.dispatch, "extension", None)
    with kernels("stock"):
        assert round_metrics(*rounds) == pytest.approx(metrics, rel=1e-12)
        np.testing.assert_array_equal(option_ranks(rounds[0]), ranks)


def test_threads_change_nothing(monkeypatch):
    rounds = random_rounds(100, np.float32, rounds=33_000)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    metrics = round_metrics(*rounds)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert round_metrics(*rounds) == metrics
    expected = np.argsort(-rounds[0], kind="stable").argsort() + 1
    np.testing.assert_array_equal(option_ranks(rounds[0]), expected)
    assert metrics["mean_rank"] == expected[np.arange(33_000), rounds[1]].mean()


def test_ties_go_to_the_lower_index():
    scores = [0.0, -np.inf, np.inf, -0.0, np.inf, -np.inf, 0.0]
    assert option_ranks(scores).tolist() == [3, 6, 1, 4, 2, 7, 5]
    assert round_metrics([scores], [3])["mean_rank"] == 4


@pytest.mark.parametrize(
    "pair",
    [
        [1.0, 1 + 1e-12],
        np.array([1, 0, 1 + 1e-12])[::2],
        np.array([1, 1 + 1e-12], ">f8"),
        np.array([1, 1 + np.finfo(np.longdouble).eps], np.longdouble),
        np.array([2**30, 2**30 + 1], np.int32),
        np.array([-(2**63), 1 - 2**63]),
        np.array([2**64 - 2, 2**64 - 1], np.uint64),
        torch.tensor([2**53, 2**53 + 1]),
        torch.tensor([1, 1 + 1e-12], dtype=torch.float64),
    ],
)
def test_close_scores_are_not_rounded_into_ties(pair):
    assert option_ranks(pair).tolist() == [2, 1]


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda array: array.astype(np.float16),
        lambda array: array.astype(np.uint8),
        lambda array: array[::-1].copy()[::-1],
        lambda array: torch.tensor(array).bfloat16(),
        lambda array: torch.tensor(array.T.copy()).permute(*reversed(range(array.ndim))),
        lambda array: torch.tensor(array).float().requires_grad_(),
        lambda array: list(torch.tensor(array).float().requires_grad_()),
    ],
)
def test_any_container_and_dtype(case, convert):
    whole = case | {
        "scores": option_ranks(-case["scores"]),
        "relevance": np.round(case["relevance"] * 5),
    }
    converted = {key: convert(value) for key, value in whole.items()}
    assert visdial_metrics(**converted) == visdial_metrics(**whole)


def test_rounds_without_a_relevant_option_are_left_out():
    scores, gt_index = [[3, 2, 1], [1, 2, 3]], [0, 0]
    some = round_metrics(scores, gt_index, [0, 1], [[0, 0, 0], [0, 0, 1]])
    assert (some["ndcg"], some["ndcg_excluded"]) == (1, 1)
    plain = round_metrics(scores, gt_index)
    assert round_metrics(scores, gt_index, [1], [[0, 0, 0]]) == plain | {"ndcg_excluded": 1}
    assert round_metrics(scores, gt_index, [], []) == plain | {"ndcg_excluded": 0}


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("scores", (3, 4, 99), np.nan, r"scores\[3, 4, 99\] is NaN"),
        ("gt_index", (1, 2), 100, r"gt_index\[1, 2\] is 100.* from 0 to 99"),
        ("gt_index", (1, 2), -1, r"gt_index\[1, 2\] is -1"),
        ("gt_index", (1, 2), 0.5, r"gt_index\[1, 2\] is 0.5"),
        ("dense_round_id", 5, 0, r"dense_round_id\[5\] is 0.* from 1 to 10"),
        ("dense_round_id", 5, 11, r"dense_round_id\[5\] is 11"),
        ("relevance", (2, 7), -0.5, r"relevance\[2, 7\] is -0.5"),
        ("relevance", (2, 7), np.nan, r"relevance\[2, 7\] is NaN"),
        ("relevance", (2, 7), np.inf, r"relevance\[2, 7\] is inf"),
    ],
)
def test_a_bad_value_is_located(case, name, index, value, message):
    spoilt = case[name].astype(np.float32)
    spoilt[index] = value
    with pytest.raises(InputError, match=message):
        visdial_metrics(**case | {name: spoilt})


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (visdial_metrics, ([[1, 2]], [0]), r"Pass \[dialogs, rounds, options\]"),
        (visdial_metrics, ([[[1, 2]]], [0]), r"gt_index has shape \[1\].* need \[1, 1\]"),
        (visdial_metrics, ([[[1, 2]]], [[0]], [[1, 0]]), "both relevance and dense_round_id"),
        (visdial_metrics, (np.zeros((0, 10, 5)), np.zeros((0, 10))), "at least one round"),
        (round_metrics, ([[1, 2]], [0], [0], [[1, 0, 0]]), r"relevance has shape \[1, 3\]"),
        (round_metrics, ([[1, 2]], [0], [1], [[1, 0]]), r"dense_rounds\[0\] is 1"),
        (round_metrics, ([[1, 2]], [0], [False], [[1, 0]]), "not a mask"),
        (round_metrics, ([[1, 2]], [0], [0]), "both relevance and dense_rounds"),
        (round_metrics, ([[np.nan]], [0]), r"scores\[0, 0\] is NaN"),
        (option_ranks, ([[1, 2], [3]],), "different lengths"),
        (option_ranks, ([[]],), "at least one option"),
        (option_ranks, (1.0,), "at least one option"),
        (option_ranks, (["1", "2"],), "real numbers"),
        (option_ranks, ([[1, 2], [3, np.nan]],), r"scores\[1, 1\] is NaN"),
        (option_ranks, (np.array([1, np.nan], np.longdouble),), r"scores\[1\] is NaN"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)


def test_numpy_input_does_not_import_torch():
    code = (
        "import sys, vlfast; vlfast.metrics.visdial_metrics([[[1, 2]]], [[0]], [[0, 1]], [1]);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
