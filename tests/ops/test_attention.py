"""The plain PyTorch path against the dense definition."""

import pytest
import torch
from support.attention_cases import build, dense_attention, paired, random_plan, shared, visibility

from vlfast.ops.attention import attention, attention_reference, co_attention

HEADS, WIDTH = 3, 12


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
        for shape in shapes
    ]


def check_reference(plan):
    *inputs, grad = draw(
        *[(getattr(plan, f"{s}_rows"), WIDTH) for s in ("query", "key", "key", "query")]
    )
    actual = attention_reference(*inputs, plan, HEADS)
    expected = dense_attention(*inputs, visibility(plan), HEADS)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad)
    )


@pytest.mark.parametrize("with_own", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_reference_on_random_plans(seed, with_own):
    check_reference(random_plan(seed, with_own))


@pytest.mark.parametrize("pruned", [False, True])
def test_reference_on_shared_rounds(pruned):
    check_reference(shared([(70, [1, 6, 80, 3] * 3), (1, []), (5, [2])], 7, pruned))


@pytest.mark.parametrize(("runs", "rows"), [([], 0), ([], 5), ([(2, 2, 0, 3)], 5)])
def test_reference_without_any_query(runs, rows):
    check_reference(build(runs, None, rows, rows))


def test_co_attention_takes_keys_from_the_other_stream():
    a_to_b, b_to_a = paired([5, 9], [3, 4]), paired([1, 1], [5, 9])
    a, b_query, b_keys = draw((14, 3 * WIDTH), (2, WIDTH), (7, 2 * WIDTH))
    a_query, *a_keys = a.chunk(3, 1)
    expected = (
        dense_attention(a_query, *b_keys.chunk(2, 1), visibility(a_to_b), HEADS),
        dense_attention(b_query, *a_keys, visibility(b_to_a), HEADS),
    )
    torch.testing.assert_close(co_attention(a, (b_query, b_keys), a_to_b, b_to_a, HEADS), expected)


@pytest.mark.parametrize(
    ("rows", "heads", "message"),
    [
        (torch.zeros(4, 36), 3, "its plan needs"),
        (torch.zeros(5, 37), 3, "its plan needs"),
        ((torch.zeros(5, 12), torch.zeros(6, 24)), 3, "its plan needs"),
        ((torch.zeros(5, 12), torch.zeros(5, 12)), 3, "its plan needs"),
        (torch.zeros(5, 36), 5, "does not divide"),
    ],
)
def test_wrong_shapes_are_refused(rows, heads, message):
    with pytest.raises(ValueError, match=message):
        attention(rows, paired([5], [5]), heads)
