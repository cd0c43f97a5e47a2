"""The CPU's attention kernel against the dense definition in float64."""

import pytest
import torch
from support.attention_cases import TEXT, USES, build, paired, random_plan, shared
from support.attention_checks import HEADS, assert_same, out_and_grad, three_ways
from support.cpu_kernels import DTYPES, assert_same_on_any_threads, assert_within_twice_stock
from support.cpu_kernels import lanes as lanes
from torch.utils.checkpoint import checkpoint

from vlfast.ops.attention import attention, co_attention
from vlfast.ops.dispatch import dropout_seed, kernels

SHARED = USES["shared"][0][0]


def check(dtype, use, head_width, rate=0.0, heads=HEADS, spread=1.0):
    assert_within_twice_stock(*three_ways("cpu", dtype, use, head_width, rate, heads, spread))


@DTYPES
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("use", USES)
def test_every_use(lanes, use, rate, dtype):
    check(dtype, USES[use], 32, rate, heads=1 if use == "ragged" else HEADS)


@DTYPES
@pytest.mark.parametrize(
    ("seed", "head_width"), list(enumerate([1, 3, 8, 12, 17, 48, 64, 80, 128]))
)
def test_random_plans_and_any_head_width(lanes, seed, head_width, dtype):
    plan = random_plan(seed, with_own=seed % 4 > 0)
    check(dtype, [(plan, False)], head_width, rate=0.5 * (seed % 2))


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(paired([512], [512]), id="longest_sequence"),
        pytest.param(shared([(224, [2, 300, 1])]), id="longest_option"),
        pytest.param(shared([(20, [1] * 300)]), id="many_one_token_options"),
        pytest.param(paired([1, 1], [1, 1]), id="one_row"),
        pytest.param(paired([70], [1]), id="one_region"),
        pytest.param(paired([0], [3], filler=70), id="no_query"),
        pytest.param(build([], [(0, 0)] * 5, 5, 5), id="no_run"),
    ],
)
def test_extreme_plans(lanes, plan):
    check(torch.float32, [(plan, False)], 64, heads=1)


@DTYPES
def test_scores_beyond_the_range_of_exp(lanes, dtype):
    check(dtype, USES["shared"], 64, heads=3, spread=60.0)


def merged(plan, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(plan.query_rows, 3 * HEADS * 20, generator=generator).to(dtype)


def test_no_rows(lanes):
    plan = build([], None, 0, 0)
    assert [t.shape for t in out_and_grad(merged(plan), plan)] == [(0, 40), (0, 120)]


@DTYPES
def test_nan_is_never_read_from_filler_and_never_lost_from_a_run(lanes, dtype):
    rows = merged(SHARED, dtype)
    expected = out_and_grad(rows, SHARED)
    rows[sum(TEXT) :] = torch.nan
    assert_same(out_and_grad(rows, SHARED), expected)
    rows[3, 40] = torch.nan  # a key of the first round's context, in the first head
    out = attention(rows, SHARED, HEADS)
    assert out[: TEXT[0], :20].isnan().all() and out.isnan().sum() == TEXT[0] * 20


def test_a_rows_bits_do_not_depend_on_the_rest_of_the_batch(lanes):
    whole, part = paired([30, 77, 5], [30, 77, 5]), paired([77], [77])
    rows = merged(whole)
    assert_same([t[30:107] for t in out_and_grad(rows, whole)], out_and_grad(rows[30:107], part))
    whole, part = shared([(9, [4] * 30)]), shared([(9, [4])])
    rows = merged(whole)
    alone = attention(torch.cat([rows[:9], rows[-4:]]), part, HEADS)
    assert_same(attention(rows, whole, HEADS)[-4:], alone[-4:])


@pytest.mark.parametrize("layout", ["inside_wider", "odd_start", "transposed"])
def test_any_layout_gives_the_same_result(layout):
    rows = merged(SHARED)
    left, right = (8, 16) if layout == "inside_wider" else (1, 2)
    view = torch.nn.functional.pad(rows, (left, right), value=torch.nan)[:, left:-right]
    if layout == "transposed":
        view = rows.T.contiguous().T
    assert_same(out_and_grad(view, SHARED), out_and_grad(rows, SHARED))


def test_dropout_changes_between_calls_and_a_checkpoint_repeats_it():
    def checkpointed(*arguments):
        return checkpoint(attention, *arguments, use_reentrant=False)

    rows = merged(SHARED)
    torch.manual_seed(0)
    first, second = out_and_grad(rows, SHARED, 0.1), out_and_grad(rows, SHARED, 0.1)
    assert not torch.equal(first[0], second[0])
    torch.manual_seed(0)
    assert_same(out_and_grad(rows, SHARED, 0.1, checkpointed), first)


@DTYPES
def test_threads_change_no_bit(lanes, monkeypatch, dtype):
    plans = [plan for plan, _ in USES["co_shared"]]

    def results():
        rows = [merged(plan, dtype).requires_grad_() for plan in plans]
        outs = co_attention(*rows, *plans, HEADS, 0.1)
        both = *outs, *torch.autograd.grad(outs, rows, outs)
        return *both, *out_and_grad(merged(SHARED, dtype), SHARED, 0.1)

    assert_same_on_any_threads(monkeypatch, results)


def test_the_op_follows_torchs_rules():
    plan = paired([20, 5], [20, 5])
    rows = merged(plan).requires_grad_()
    settings = [plan.query_tiles, plan.key_tiles], HEADS, 0.1, dropout_seed(rows, 0.1)
    torch.library.opcheck(torch.ops.vlfast.attention, (rows, None, plan.work, *settings))


def test_stock_selects_the_definition(monkeypatch):
    rows = merged(SHARED)
    ours = attention(rows, SHARED, HEADS)
    monkeypatch.delattr("vlfast._C.attention_cpu")
    with kernels("stock"):
        torch.testing.assert_close(attention(rows, SHARED, HEADS), ours)
