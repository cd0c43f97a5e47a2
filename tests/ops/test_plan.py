import dataclasses

import numpy as np
import pytest
import torch
from support.attention_cases import build, paired, random_plan, shared, visibility


def read_work(plan):
    """The (tiles, ranges) of the queries, then of the keys."""
    ends = np.cumsum([8 * plan.query_tiles, 8 * plan.key_tiles, 2 * plan.query_rows])
    query_tiles, key_tiles, own, owners = np.split(plan.work.numpy(), ends)
    return (
        (query_tiles.reshape(-1, 8), own.reshape(-1, 2)),
        (key_tiles.reshape(-1, 8), owners.reshape(-1, 2)),
    )


def pairs(tiles, ranges, shape):
    """How often one side's tiles pair each row with each of the other side's."""
    count = np.zeros(shape, int)
    for start, end, common_start, common_end, own_start, own_end in tiles[:, :6]:
        count[start:end, common_start:common_end] += 1
        for row in range(start, end if own_start < own_end else start):
            count[row, max(ranges[row, 0], own_start) : min(ranges[row, 1], own_end)] += 1
    return count


@pytest.mark.parametrize("with_own", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_work_holds_each_pair_and_each_row_once(seed, with_own):
    plan = random_plan(seed, with_own)
    sees = visibility(plan).numpy()
    queries, keys = read_work(plan)
    assert np.array_equal(pairs(*queries, sees.shape), sees)

    from_keys = pairs(*keys, sees.T.shape).T
    if with_own:  # a key's span of owners may enclose queries that own nothing
        idle = (queries[1][:, 0] == queries[1][:, 1])[:, None]
        from_keys[idle & ~sees] = 0
    assert np.array_equal(from_keys, sees)

    for (tiles, _), rows in zip((queries, keys), sees.shape, strict=True):
        written = np.unpackbits(tiles[:, 6:].copy().view(np.uint8), bitorder="little")
        for start, end in tiles[:, :2]:
            assert end - start <= 64
            written[start:end] += 1
        assert np.array_equal(written, np.arange(len(written)) < rows)


def test_what_a_graph_captures_depends_only_on_sizes():
    def captured(plan):
        return plan.work.shape, plan.query_tiles, plan.key_tiles, plan.query_rows, plan.key_rows

    most_tiles = shared([(65, [65]), (1, [1]), (1, [62, 3])], filler=2)
    fewest_tiles = shared([(1, []), (1, []), (1, [])], filler=195 + 2)
    assert captured(most_tiles) == captured(fewest_tiles)
    assert captured(paired([65, 1], [1, 65])) == captured(paired([0, 66], [2, 64]))


def test_replacing_the_tensors_keeps_the_rest():
    plan = random_plan(0, True)
    moved = dataclasses.replace(plan, work=plan.work.to("meta"))
    assert moved.work.is_meta and moved.work.dtype == torch.int32
    assert (moved.query_tiles, moved.key_tiles) == (plan.query_tiles, plan.key_tiles)


@pytest.mark.parametrize(
    ("runs", "own", "message"),
    [
        ([(0, 4, 0, 2)], None, "run 0: its queries"),
        ([(-1, 2, 0, 2)], None, "run 0: its queries"),
        ([(2, 1, 0, 2)], None, "run 0: its queries"),
        ([(0, 2, 0, 2), (1, 3, 2, 4)], None, "run 1: its queries"),
        ([(0, 2, 1, 1)], None, "run 0: it has queries but no common key"),
        ([(0, 2, 0, 9)], None, "run 0: its keys"),
        ([(0, 2, 0, 2), (2, 3, 1, 4)], None, "run 1: its keys"),
        ([(0, 2, 0, 2), (2, 3, 3, 5)], [(0, 0), (2, 4), (0, 0)], "run 1: its keys"),
        ([(0, 3, 0, 2)], [(0, 0), (1, 3), (0, 0)], "row 1: its own range must follow"),
        ([(0, 3, 0, 2)], [(3, 5), (0, 0), (2, 5)], "row 2: its own range must follow"),
        ([(0, 3, 0, 2)], [(3, 6), (3, 5), (0, 0)], "row 1: its own range must follow"),
        ([(0, 3, 0, 2)], [(0, 0), (0, 0), (7, 9)], "row 2: its own range must ascend"),
        ([(0, 3, 0, 2)], [(5, 4), (0, 0), (0, 0)], "row 0: its own range must ascend"),
        ([(0, 3, 0, 2)], [(0, 0)], "shape"),
    ],
)
def test_a_malformed_plan_is_refused(runs, own, message):
    with pytest.raises(ValueError, match=message):
        build(runs, own, 3, 8)
