"""Samples follow their stated distribution, whatever came before and whatever runs beside them."""

import math
import threading

import numpy as np
import pytest

import tensorwell as tw
from tabular import fields, keys_of, row, rows
from tensorwell_core.table.limits import MAX_PRIORITY
from tensorwell_core.table.priorities import SumTree, level_lengths


@pytest.fixture
def path():
    return "embedded"


def assert_follows(counts, weights):
    """Pearson's statistic, within five of its standard deviations."""
    expected = weights / weights.sum() * counts.sum()
    assert not counts[weights == 0].any()
    drawn = weights > 0
    statistic = ((counts - expected)[drawn] ** 2 / expected[drawn]).sum()
    freedom = drawn.sum() - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


def filled(store, length):
    """It has gone round one and a half times."""
    table = store.table("t", {"key": "int64"}, length)
    table.extend({"key": np.arange(length // 2)})
    return table, table.extend({"key": np.arange(length // 2, length // 2 + length)})


@pytest.mark.parametrize("length", [50, 4095, 4096, 200_000], ids=lambda n: f"{n} rows")
@pytest.mark.parametrize("prioritized", [False, True])
def test_draws_follow_the_distribution(store, length, prioritized):
    table, ids = filled(store, length)
    priorities = np.random.default_rng(0).choice([0, 0.5, 1, 4], length)
    table.set_priorities(ids, priorities)
    weights = priorities if prioritized else np.ones(length)
    found = table.sample(200_000, seed=1, prioritized=prioritized)
    places = found.ids - ids[0]
    assert (found["key"] == found.ids).all()
    assert (found.probabilities == weights[places] / weights.sum()).all()
    for bins in (np.arange(length) % 32, np.arange(length) * 50 // length):
        assert_follows(
            np.bincount(bins[places], minlength=bins.max() + 1), np.bincount(bins, weights)
        )


def test_huge_priorities_leave_no_trace(store):
    table, ids = filled(store, 10_000)
    random = np.random.default_rng(0)
    for _ in range(300):
        table.set_priorities(random.choice(ids, 64), 10.0 ** random.uniform(-30, 30, 64))
    for some in np.array_split(ids, 200):
        table.set_priorities(some, 0)
    with pytest.raises(tw.NotFound, match="every priority is zero"):
        table.sample(1, prioritized=True)
    table.set_priorities(ids[[7, 9000]], [2.0**-1000, 3 * 2.0**-1000])
    found = table.sample(1000, prioritized=True)
    assert dict(zip(found.ids, found.probabilities, strict=True)) == {ids[7]: 0.25, ids[9000]: 0.75}


@pytest.mark.parametrize("priority", [5e-324, MAX_PRIORITY])
def test_extreme_priorities(store, priority):
    table, ids = filled(store, 5000)
    table.set_priorities(ids, np.where(ids % 2, priority, 0))
    found = table.sample(1000, prioritized=True)
    assert (found.ids % 2).all()
    assert found.probabilities == pytest.approx(1 / 2500)


@pytest.mark.parametrize("slots", [100, 5000, 140_000])
def test_rounding_never_lands_on_a_priority_of_zero(slots):
    random = np.random.default_rng(0)
    tree = SumTree([np.zeros(length) for length in level_lengths(slots)])
    tree.leaves[:slots] = 10.0 ** random.uniform(-9, 9, slots) * (random.random(slots) < 0.3)
    tree.sum_range(slice(0, slots))
    edges = np.unique(tree.leaves.cumsum() / tree.leaves.sum())[-5000:]
    fractions = np.concatenate([[0], edges, np.nextafter(edges, 0), np.nextafter(edges, 1)])
    drawn, _ = tree.draw(fractions.clip(0, 1 - 2.0**-53))
    assert tree.leaves[drawn].all()


def test_rows_added_one_by_one_are_drawn_and_dropped_ones_are_not(store):
    table = store.table("t", {"key": "int64"}, 4200)
    for key in range(9000):
        table.add({"key": key}, priority=key % 3)
        if key % 997 == 1:
            found = table.sample(50, prioritized=True)
            total = (np.arange(max(key - 4199, 0), key + 1) % 3).sum()
            assert (found.probabilities == found["key"] % 3 / total).all()
            assert (found["key"] == found.ids).all()


@pytest.mark.parametrize("width", [4, 20_000])
def test_reads_that_race_overwrites_give_whole_rows(store, width):
    table = store.table("t", fields(width), 8)
    table.extend(rows(range(8), width))
    stop = threading.Event()

    def overwrite():
        key = 8
        while not stop.is_set():
            table.add(row(key, width))
            table.extend(rows(range(key + 1, key + 4), width))
            key += 4

    writer = threading.Thread(target=overwrite)
    writer.start()
    try:
        for _ in range(40):
            for found in (table.sample(32), table.sample(32, prioritized=True), table.latest(8)):
                assert keys_of(found) == found.ids.tolist()
    finally:
        stop.set()
        writer.join()
