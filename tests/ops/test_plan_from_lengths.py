"""Plans from lengths, against attention over one sequence at a time."""

import numpy as np
import pytest
import torch
from support.naive import attend

from vlfast.ops.attention import attention
from vlfast.ops.plan import AttentionPlan

HEADS, WIDTH = 2, 64


@pytest.mark.parametrize("seed", range(3))
def test_sequences_attend_to_themselves_or_to_their_keys(seed):
    lengths, key_lengths = np.random.default_rng(seed).integers(1, 70, (2, 5)).tolist()
    rows, keys = (torch.randn(sum(each), 3 * WIDTH) for each in (lengths, key_lengths))
    found = attention(rows, AttentionPlan.from_lengths(torch.tensor(lengths)), HEADS)
    expected = [attend(one, one, HEADS) for one in rows.split(lengths)]
    torch.testing.assert_close(found, torch.cat(expected))

    plan = AttentionPlan.from_lengths(lengths, key_lengths)
    found = attention((rows[:, :WIDTH].contiguous(), keys[:, WIDTH:].contiguous()), plan, HEADS)
    pairs = zip(rows.split(lengths), keys.split(key_lengths), strict=True)
    torch.testing.assert_close(found, torch.cat([attend(*pair, HEADS) for pair in pairs]))


def test_options_see_their_context_and_themselves():
    contexts, options = [3, 5, 2], [[2, 1], [], [4, 1, 3]]
    sizes = [[context, *own] for context, own in zip(contexts, options, strict=True)]
    rows, expected = torch.randn(sum(map(sum, sizes)), 3 * WIDTH), []
    for whole, own in zip(rows.split([*map(sum, sizes)]), sizes, strict=True):
        context, *rest = whole.split(own)
        expected.append(attend(context, context, HEADS))
        expected += [attend(option, torch.cat([context, option]), HEADS) for option in rest]
    found = attention(rows, AttentionPlan.from_shared_lengths(contexts, options), HEADS)
    torch.testing.assert_close(found, torch.cat(expected))


@pytest.mark.parametrize("given", [([2, -1],), ([1.5],), ([[1]],), ([2**31],), ([1, 2], [1])])
def test_bad_lengths_are_refused(given):
    with pytest.raises(ValueError, match="lengths must"):
        AttentionPlan.from_lengths(*given)
