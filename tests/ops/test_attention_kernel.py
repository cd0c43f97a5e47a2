"""The attention kernels against the dense definition in float64."""

import dataclasses

import pytest
import torch
from support.attention_cases import TEXT, USES, build, paired, random_plan, shared
from support.attention_checks import (
    HEADS,
    assert_same,
    on,
    out_and_grad,
    seed_of_next_call,
    three_ways,
)
from torch.utils.checkpoint import checkpoint

from vlfast.errors import InputError
from vlfast.ops.attention import attention, co_attention, split_projection
from vlfast.ops.attention_kernel import HEAD_WIDTHS, dropout_mask
from vlfast.ops.dispatch import dropout_seed, kernels

pytestmark = pytest.mark.usefixtures("nan_buffers")


def check(device, use, head_width, rate=0.0, heads=HEADS, spread=1.0):
    results = three_ways(device, torch.bfloat16, use, head_width, rate, heads, spread)
    for actual, plain, exact in zip(*results, strict=True):
        error, rounding = (actual - exact).abs(), (plain - exact).abs()
        # 1e-5 is float32's rounding, for gradients that bf16 finds to be exactly zero.
        assert error.max() <= 2 * rounding.max() + 1e-5
        assert error.mean() <= 2 * rounding.mean() + 1e-5


@pytest.mark.parametrize("head_width", HEAD_WIDTHS)
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("use", USES)
def test_every_use(kernel_device, use, rate, head_width):
    check(kernel_device, USES[use], head_width, rate)


@pytest.mark.parametrize("seed", range(12))
def test_random_plans(kernel_device, seed):
    plan = random_plan(seed, with_own=seed % 4 > 0)
    check(kernel_device, [(plan, False)], HEAD_WIDTHS[seed % 3], rate=0.5 * (seed % 2), heads=1)


@pytest.mark.parametrize(
    ("plan", "merged"),
    [
        pytest.param(paired([512], [512]), True, id="longest_sequence"),
        pytest.param(shared([(224, [2, 300, 1])]), True, id="longest_option"),
        pytest.param(shared([(20, [1] * 1100)]), True, id="many_one_token_options"),
        pytest.param(paired([1, 1], [1, 1]), True, id="one_row"),
        pytest.param(paired([70], [1]), False, id="one_region"),
        pytest.param(paired([0], [3], filler=70), False, id="no_query"),
        pytest.param(build([], [(0, 0)] * 5, 5, 5), True, id="no_run"),
    ],
)
def test_extreme_plans(kernel_device, plan, merged):
    check(kernel_device, [(plan, merged)], 64, heads=1)


def test_a_lone_key_passes_no_gradient_to_its_queries(kernel_device):
    check(kernel_device, [(paired([70], [1]), False)], 128, rate=0.1)


def test_scores_beyond_the_range_of_exp(kernel_device):
    check(kernel_device, USES["shared"], 64, heads=3, spread=60.0)


def merged_case(device, plan=USES["shared"][0][0]):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(plan.query_rows, 3 * HEADS * 32, generator=generator)
    return rows.to(device, torch.bfloat16), on(device, plan)


def test_no_rows(kernel_device):
    out, grad = out_and_grad(*merged_case(kernel_device, build([], None, 0, 0)))
    assert (out.shape, grad.shape) == ((0, 64), (0, 192))


def test_nan_in_filler_rows_is_never_read(kernel_device):
    rows, plan = merged_case(kernel_device)
    expected = out_and_grad(rows, plan)
    rows[sum(TEXT) :] = torch.nan
    out = attention(rows.requires_grad_(), plan, HEADS)
    out_grad = out.detach().clone()
    out_grad[sum(TEXT) :] = torch.nan
    assert_same((out, *torch.autograd.grad(out, rows, out_grad)), expected)


@pytest.mark.parametrize("layout", ["inside_wider", "odd_start", "odd_stride", "transposed"])
def test_any_layout_gives_the_same_result(kernel_device, layout):
    rows, plan = merged_case(kernel_device, paired([20, 5], [20, 5]))
    left, right = {"inside_wider": (8, 16), "odd_start": (1, 7)}.get(layout, (0, 3))
    view = torch.nn.functional.pad(rows, (left, right), value=torch.nan)[:, left:-right]
    if layout == "transposed":
        view = rows.T.contiguous().T
    assert_same(out_and_grad(view, plan), out_and_grad(rows, plan))


def test_an_unused_output_and_a_broadcast_gradient(kernel_device):
    rows, plan = merged_case(kernel_device, paired([20, 5], [20, 5]))
    a, b = rows.clone().requires_grad_(), rows.flip(0).requires_grad_()
    actual = torch.autograd.grad(co_attention(a, b, plan, plan, HEADS)[0].sum(), (a, b))
    out = attention((a[:, :64], b[:, 64:]), plan, HEADS)
    assert_same(actual, torch.autograd.grad(out, (a, b), torch.ones_like(out)))


def test_the_kernel_reads_no_numpy_field(kernel_device):
    rows, plan = merged_case(kernel_device)
    bare = dataclasses.replace(plan, runs=None, own=None)
    assert_same(out_and_grad(rows, bare), out_and_grad(rows, plan))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_and_no_correlation(kernel_device, rate):
    plan, seed = paired([256], [256]), seed_of_next_call(kernel_device, rate)

    def standardised(seed, direction=0):
        keep = dropout_mask(seed, rate, plan, 4, direction).double()
        return (keep - (1 - rate)) / (rate * (1 - rate)) ** 0.5

    z = standardised(seed)
    corners = z * z.roll(1, 1) * z.roll(1, 2) * z.roll((1, 1), (1, 2))
    others = [standardised(seed, 1), standardised(seed + 1), z.roll(1, 0)]
    others += [z.roll(step, axis) for axis in (1, 2) for step in (1, 2, 8, 16, 64)]
    for sample in [z, corners, *(z * other for other in others)]:
        assert abs(sample.mean()) < 5 / z.numel() ** 0.5
    for axis in (1, 2):  # no query and no key has a rate of its own
        assert 0.8 < z.sum(axis).square().mean() / 256 < 1.2


def test_the_mask_is_the_same_on_a_cpu(kernel_device, monkeypatch):
    seed, plan = torch.tensor([2**61 + 12345]), paired([40], [70])
    theirs = dropout_mask(seed.to(kernel_device), 0.3, plan, 3, 1).cpu()
    monkeypatch.undo()  # the emulator
    assert torch.equal(dropout_mask(seed, 0.3, plan, 3, 1), theirs)


def test_dropout_changes_between_calls_and_a_checkpoint_repeats_it(kernel_device):
    def checkpointed(*arguments):
        return checkpoint(attention, *arguments, use_reentrant=False)

    rows, plan = merged_case(kernel_device)
    torch.manual_seed(0)
    first, second = out_and_grad(rows, plan, 0.1), out_and_grad(rows, plan, 0.1)
    assert not torch.equal(first[0], second[0])
    torch.manual_seed(0)
    assert_same(out_and_grad(rows, plan, 0.1, checkpointed), first)


def test_ops_follow_torchs_rules(kernel_device):
    rows, plan = merged_case(kernel_device, paired([20, 5], [20, 5]))
    query, *keys = split_projection(rows)
    merged = (rows.clone().requires_grad_(), None, plan.work)
    split = (query.clone().requires_grad_(), torch.cat(keys, 1).requires_grad_(), plan.work)
    tiles = [plan.query_tiles, plan.key_tiles]
    settings = (HEADS, 0.1, dropout_seed(rows, 0.1))
    torch.library.opcheck(torch.ops.vlfast.attention, (*merged, tiles, *settings))
    torch.library.opcheck(torch.ops.vlfast.co_attention, (*merged, *split, 2 * tiles, *settings))


@pytest.mark.parametrize(
    ("dtype", "heads", "message"), [(torch.float32, 2, "bfloat16"), (torch.bfloat16, 4, "not 16")]
)
def test_what_the_kernel_cannot_take_falls_back_unless_forbidden(
    kernel_device, dtype, heads, message
):
    rows, plan = merged_case(kernel_device)
    with pytest.raises(InputError, match=message):
        attention(rows.to(dtype), plan, heads)
    with kernels("auto"):
        assert attention(rows.to(dtype), plan, heads).isfinite().all()


@pytest.mark.parametrize(("to", "message"), [("meta", "must all be on"), (torch.int64, "int32")])
def test_a_misplaced_plan_is_refused(kernel_device, to, message):
    rows, plan = merged_case(kernel_device)
    with pytest.raises(ValueError, match=message):
        attention(rows, on(to, plan), HEADS)


@pytest.mark.parametrize("kernel_device", ["cuda"], indirect=True)
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_a_graph_replays_new_plans_with_new_masks(kernel_device, rate):
    rows, captured = merged_case(kernel_device, shared([(70, [6] * 10), (9, [1])], filler=10))
    other = on(kernel_device, shared([(3, [2, 80]), (65, [])]))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        out_and_grad(rows, captured, rate)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = out_and_grad(rows, captured, rate)

    captured.work.copy_(other.work)
    torch.manual_seed(0)
    expected = [out_and_grad(rows, other, rate) for _ in range(2)]
    assert torch.equal(expected[0][0], expected[1][0]) == (rate == 0)
    torch.manual_seed(0)
    for result in expected:
        for tensor in replayed:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_same(replayed, result)
