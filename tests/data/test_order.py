import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from vlfast.data.order import Order
from vlfast.errors import InputError


@pytest.mark.parametrize("seed", range(30))
def test_epochs_visit_items_once_window_by_window(seed):
    random = np.random.default_rng(seed)
    shards = random.integers(12, size=random.integers(1, 200)) * 3
    size, window = int(random.integers(1, 20)), [None, 1, 2, 5][seed % 4]
    order = Order(shards, size, seed, window)
    steps = order.steps_per_epoch
    assert steps == max(len(shards) // size, 1)
    for epoch in range(3):
        epochs, batches = zip(*(order.batch(epoch * steps + i) for i in range(steps)), strict=True)
        assert set(epochs) == {epoch}
        assert {len(batch) for batch in batches} == {min(size, len(shards))}
        items = np.concatenate(batches)
        assert len(set(items)) == len(items)
        if window:
            visited = list(dict.fromkeys(shards[items]))
            windows = [visited.index(shard) // window for shard in shards[items]]
            assert windows == sorted(windows)


def test_a_batch_depends_only_on_seed_and_step():
    shards = np.arange(100) // 10
    expected = [Order(shards, 8, 1, 3).batch(step)[1].tolist() for step in range(60)]
    order = Order(shards, 8, 1, 3)
    order.batch(0)[1][:] = 0
    steps = np.random.default_rng(0).integers(60, size=300).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert [items.tolist() for _, items in pool.map(order.batch, steps)] == [
            expected[step] for step in steps
        ]
    assert expected[0] != expected[order.steps_per_epoch]
    assert expected[0] != Order(shards, 8, -1, 3).batch(0)[1].tolist()


@pytest.mark.parametrize("window", [None, 2])
def test_every_item_is_as_likely_to_come_first_or_be_dropped(window):
    order = Order(np.arange(8) // 2, 7, 0, window)
    batches = np.array([order.batch(step)[1] for step in range(1600)])
    for counts in np.bincount(batches[:, 0]), 1600 - np.bincount(batches.ravel()):
        assert np.abs(counts - 200).max() < 55  # four standard deviations


@pytest.mark.parametrize(("items", "size", "window"), [(0, 1, None), (4, 0, None), (4, 1, 0)])
def test_bad_settings(items, size, window):
    with pytest.raises(InputError):
        Order(np.zeros(items, int), size, 0, window)


@pytest.mark.parametrize("seed", range(40))
def test_order_and_stages_match_their_definitions(seed, monkeypatch):
    monkeypatch.setattr("vlfast.data.order.BLOCK", 7)
    random = np.random.default_rng(seed)
    shards = random.integers(12, size=random.integers(1, 200)) * 3
    shards = np.sort(shards) if seed % 3 else shards
    size, window = int(random.integers(1, 30)), [None, 1, 2, 5][seed % 4]
    order = Order(shards, size, seed, window)
    start, stop = sorted(random.integers(3 * order.steps_per_epoch, size=2).tolist())
    ranks, stages = np.unique(shards, return_inverse=True)[1], {}
    for step in range(start, stop):
        epoch, position = divmod(step, order.steps_per_epoch)
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch,)))
        keys = bits.random_raw(len(shards))
        windows = bits.random_raw(ranks.max() + 1).argsort()[ranks] // (window or 12)
        items = np.lexsort((keys, windows))[position * size :][:size]
        assert order.batch(step)[1].tolist() == items.tolist()
        for number in windows[items]:
            stages[epoch, number] = set(shards[windows == number]), step + 1 - start
    assert [(set(own), end) for own, end in order.stages(start, stop)] == list(stages.values())


def test_memory_follows_the_window_and_not_the_set():
    shards = np.arange(1_000_000, dtype=np.int32) // 1000
    tracemalloc.start()
    Order(shards, 80, 0, 16).batch(5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < shards.nbytes / 2
