"""Allocating, viewing, resizing and filling."""

import math

import numpy as np
import pytest

import tensorwell as tw
from harness import GiB, KiB, MiB


def test_factories(store, device):
    on = {"device": device}
    assert np.isnan(store.empty(2, 3, **on).numpy()).all()
    assert store.empty((2,), dtype="int16", **on).tolist() == [32767] * 2
    assert store.zeros(2, **on).tolist() == [0, 0]
    assert store.ones((1, 2), dtype=np.uint8, **on).tolist() == [[1, 1]]
    assert store.arange(1, 7, 2, **on).tolist() == [1, 3, 5]
    full, tensor = store.full((2,), 7, **on), store.tensor([[1.5], [2]], **on)
    assert (full.dtype, full.tolist()) == (np.int64, [7, 7])
    assert (tensor.dtype, tensor.tolist(), tensor.device) == (np.float32, [[1.5], [2]], device)
    assert store.randn(5, seed=3, **on).digest() == store.randn(5, seed=3).digest()


@pytest.mark.parametrize("nbytes", [KiB, 200 * KiB, 5 * MiB])
def test_new_memory_never_shows_old_contents(store, open_store, nbytes):
    relaxed = open_store(deterministic=False)
    for make, expected in [
        (lambda: store.empty(nbytes, dtype="uint8"), 255),
        (lambda: store.empty(nbytes, dtype="uint8", deterministic=False), 0),
        (lambda: relaxed.empty(nbytes, dtype="uint8"), 0),
        (lambda: relaxed.empty(nbytes - 9, dtype="uint8").resize_(nbytes + 9), 0),
        (lambda: store.empty(nbytes - 9, dtype="uint8").resize_(nbytes + 9), 255),
    ]:
        store.put("old", np.full(nbytes + 9, 7, "uint8"))
        store.delete("old")
        stats = make().stats()
        assert stats.min == stats.max == expected


def test_resize_keeps_the_bytes_and_fills_the_rest(store, open_store):
    x = store.empty(2, 3, name="x").fill_(1.5)
    earlier = x.numpy()
    assert x.resize_(3, 3) is x
    np.testing.assert_array_equal(open_store().read("x"), [[1.5] * 3] * 2 + [[math.nan] * 3])
    assert x.resize_(3 * MiB)[:7].stats().unwritten == 1
    assert x.resize_(2).tolist() == [1.5] * 2
    assert x.capacity == 12 * MiB
    assert earlier.tolist() == [[1.5] * 3] * 2


def test_resize_refuses_a_shape_that_someone_else_changed(store, open_store):
    mine = store.zeros(2, name="x")
    open_store()["x"].resize_(3)
    assert mine.shape == (2,)
    with pytest.raises(tw.Conflict, match="refresh"):
        mine.resize_(4)
    assert mine.refresh().resize_(4).shape == (4,)


def test_views_share_and_copies_do_not(store, device):
    x = store.arange(6, name="x", device=device)
    grid = x.view(2, 3)
    assert (grid.name, grid[1].storage_offset(), grid[:, ::2].stride()) == (None, 3, (3, 2))
    grid[:, 1].fill_(-1)
    x.reshape(3, 2)[2].copy_([40, 50])
    grid.t().reshape(-1).zero_()
    x[0] = 9
    assert store.read("x").tolist() == [9, -1, 2, 3, 40, 50]
    with pytest.raises(tw.InvalidArgument, match="reshape"):
        grid.t().view(-1)


def test_copy_broadcasts_casts_and_survives_overlap(store, device):
    x = store.zeros(2, 3, dtype="uint8", device=device).copy_(np.array([1, 2, 300]))
    assert x.tolist() == [[1, 2, 44]] * 2
    flat = x.view(-1)
    flat[1:].copy_(flat[:-1])
    assert flat.tolist() == [1, 1, 2, 44, 1, 2]


def test_numpy_is_read_only_and_live_where_it_is_mapped(store, open_store, device):
    x = store.zeros(3, name="x", device=device)
    array, private = x.numpy(), x.numpy(copy=True)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    private[0] = 5
    open_store()["x"].fill_(2)
    assert array.tolist() == [2 if store.shared_memory else 0] * 3
    if store.shared_memory:
        x.numpy(writable=True)[1] = 3
        assert store.read("x").tolist() == [2, 3, 2]
    else:
        with pytest.raises(tw.InvalidArgument, match="shared memory"):
            x.numpy(writable=True)


REFUSALS = {
    "negative size": (lambda store, x: store.empty(-1, name="y"), "negative"),
    "fractional size": (lambda store, x: store.empty(2.5), "not an integer"),
    "unknown dtype": (lambda store, x: store.empty(1, dtype="float33"), "float33"),
    "ragged data": (lambda store, x: store.put("x", [[1], [1, 2]]), "equal length"),
    "objects": (lambda store, x: store.put("x", np.array(["a"], object)), "Python objects"),
    "bad view": (lambda store, x: x.view(4), "4"),
    "bad resize": (lambda store, x: x.resize_(2, -1), "negative"),
    "value out of range": (lambda store, x: x.fill_(128), "int8"),
    "shape mismatch": (lambda store, x: x.copy_([1, 2]), "broadcast"),
    "index out of range": (lambda store, x: x[3], "out of"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(store, case):
    x = store.tensor([1, 2, 3], dtype="int8", name="x")
    version, (call, cause) = x.version, REFUSALS[case]
    with pytest.raises(tw.InvalidArgument, match=cause):
        call(store, x)
    [entry] = store.list()
    assert (entry.version, x.shape, store.read("x").tolist()) == (version, (3,), [1, 2, 3])


def test_running_out_of_memory_says_how_much_and_changes_nothing(store):
    x = store.ones(4, name="x")
    usage = store.usage()
    assert (usage.capacity, usage.tensors, usage.used) == (GiB, 1, usage.capacity - usage.free)
    for call in (lambda: store.empty(GiB, name="y"), lambda: x.resize_(GiB)):
        with pytest.raises(MemoryError, match="--capacity") as caught:
            call()
        assert 4 * GiB - usage.used <= caught.value.requested <= 4 * GiB
        assert caught.value.free == usage.free
    assert (x.shape, store.read("x").tolist(), store.usage().used) == ((4,), [1] * 4, usage.used)


def test_an_array_has_the_strides_of_a_view_without_gaps(store):
    x = store.arange(120, dtype="int8").view(2, 3, 4, 5)
    expected = np.arange(120, dtype="int8").reshape(2, 3, 4, 5)[1].transpose(2, 0, 1)
    array = x[1].permute(2, 0, 1).numpy()
    assert (array.strides, array.tolist()) == (expected.strides, expected.tolist())


def test_pytorchs_rarer_spellings(store):
    x = store.zeros(50)
    assert x.uniform_(**{"from": 2, "to": 3}).numpy().min() >= 2
    assert set(x.random_(**{"from": 5, "to": 7}).tolist()) == {5, 6}
    assert x.to("float32", True) is x
    assert x.to("float32", False, True) is not x
    with pytest.raises(tw.InvalidArgument, match="takes no 'generator'"):
        x.uniform_(generator=object())
