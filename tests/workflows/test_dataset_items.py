"""Indexing a group's member for each item, as a dataset does."""

import os
import pickle

import numpy as np
import pytest

import tensorwell as tw

GRID = np.arange(60, dtype=np.int16).reshape(5, 3, 4)


def test_parts_of_a_member_are_what_numpy_gives(store):
    member = store.put_group("data", {"first": [1], "x": GRID})["x"]
    for index in (0, 4, -1, np.int64(2), np.uint8(3), slice(1, 3), (1, slice(None), 2), (2, 1, 3)):
        assert np.array_equal(member[index].numpy(copy=True), GRID[index])
    assert member[1].t().tolist() == GRID[1].T.tolist()
    assert member[4][2][3].item() == 59
    for index in (5, -6, np.int64(5), 1 << 70, True):
        with pytest.raises(IndexError):
            member[index]


def test_a_write_to_an_item_stays_in_it(store):
    torch = pytest.importorskip("torch")
    member = store.put_group("data", {"x": GRID})["x"]
    member[1].torch().zero_()
    member[1].numpy(copy=True)[...] = 0
    assert torch.equal(member[1].torch(), torch.from_numpy(GRID[1]))
    assert member[1].t().torch().stride() == (1, 4)


def test_a_dataset_of_handles_pickles_small(store):
    group = store.put_group("data", {"x": np.zeros((1000, 1000)), "y": np.arange(1000)})
    assert group["x"][0].numpy(copy=True).shape == (1000,)
    pickled = pickle.dumps({"group": group, "x": group["x"], "y": group["y"]})
    assert len(pickled) < 3_000
    assert pickle.loads(pickled)["y"][999].item() == 999


def test_reading_many_groups_keeps_few_descriptors(directory):
    with tw.open(directory) as store:
        members = [store.put_group(f"data/{n}", {"x": [n]})["x"] for n in range(100)]
        before = len(os.listdir("/proc/self/fd"))
        assert [member[0].item() for member in members * 2] == [*range(100)] * 2
        assert len(os.listdir("/proc/self/fd")) <= before + 8


def test_an_item_of_a_file_that_was_cut_short_raises(directory):
    with tw.open(directory) as store:
        member = store.put_group("data", {"x": np.arange(10_000)})["x"]
        assert member[9_999].item() == 9_999
        [file] = [path for path in directory.glob("store-*/storages/*") if path.stat().st_size]
        os.truncate(file, 4096)
        with pytest.raises(tw.NotFound, match="cut short"):
            member[9_999].item()
