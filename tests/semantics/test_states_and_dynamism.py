"""The four states of a storage, and what each dynamism lets a resize do."""

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB
from semantics.support import DTYPES, fill_of, layout, refused


def test_all_four_states_are_valid_and_visible(store):
    for dtype in DTYPES:
        x = store.empty(0, dtype=dtype, deferred=True, name=dtype)
        assert x.state == store[dtype].state == "empty"
        assert x.resize_(3).state == store[dtype].state == "deferred"
        assert x[:1].zero_().state == store[dtype].state == "allocated"
        assert x.resize_(0).state == store[dtype].state == "retained"
        assert x.tolist() == []
        assert x.resize_(3).tobytes() == bytes(x.element_size()) + fill_of(dtype) * 2
    assert {info.state for info in store.list()} == {"allocated"}


@pytest.mark.parametrize("dynamism", ["unbounded", "bounded"])
def test_regrowing_within_the_capacity_allocates_nothing(store, dynamism):
    x = store.ones(MiB, dynamism=dynamism)
    used = store.usage().used
    for length in (0, 5, MiB):
        assert (x.resize_(length).capacity, store.usage().used) == (4 * MiB, used)
    assert x.stats().min == 1


def test_reserve_allocates_ahead(store):
    x = store.empty(0).reserve_(4 * MiB)
    used = store.usage().used
    assert (x.state, x.capacity) == ("retained", 4 * MiB)
    assert (x.resize_(MiB).stats().unwritten, store.usage().used) == (MiB, used)


def test_static_and_bounded_on_every_dtype(store):
    for dtype in DTYPES:
        static = store.empty(2, 3, dtype=dtype, dynamism="static")
        assert static.resize_(2, 3).dynamism == "static"
        with refused("keeps shape"):
            static.resize_(3, 2)
        bounded = store.empty(2, 3, dtype=dtype, dynamism="bounded")
        assert bounded.resize_(0, 9).resize_(6, 1).shape == (6, 1)
        with refused(f"up to {bounded.nbytes} bytes"):
            bounded.resize_(7, 1)


@pytest.mark.parametrize("dynamism", ["static", "bounded"])
@pytest.mark.parametrize("device", ["shm", "meta"])
def test_nothing_grows_a_fixed_storage(store, dynamism, device):
    x = store.zeros(2, 3, dynamism=dynamism, device=device, name="x")
    for call in (
        lambda: x.resize_(6),
        lambda: x.resize_(3, 3),
        lambda: x.resize_as_(np.ones((3, 3))),
        lambda: x.append_([1, 2, 3]),
        lambda: x.reserve_(25),
        lambda: x[1:].resize_(2, 3),
        lambda: store.ones(3, 3, out=x[:0]),
    ):
        with refused(dynamism):
            call()
    assert (layout(store["x"]), store["x"].version) == (((2, 3), (3, 1), 0), x.version)


def test_a_bounded_tensor_keeps_its_order_of_dimensions(store):
    x = store.empty(2, 3, 4, 5, memory_format="channels_last", dynamism="bounded")
    assert x.resize_(2, 0, 2, 2).stride() == (4, 1, 2, 1)
    assert x.resize_(1, 6, 5, 4).stride() == (120, 1, 24, 6)


def test_asking_for_another_dynamism_copies(store):
    x = store.ones(2)
    assert x.to(dynamism="unbounded") is x
    assert x.to(dynamism="static").dynamism == "static"
    assert x.to(dynamism="static").clone().dynamism == "unbounded"


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:2].fill_(1),
        lambda x: x[:2].copy_(np.ones(2)),
        lambda x: x[:2].normal_(),
        lambda x: x.view("int32")[:2].zero_(),
    ],
    ids=["fill_", "copy_", "normal_", "through another dtype"],
)
def test_the_first_write_allocates_a_deferred_tensor(open_store, write):
    store, other = open_store(), open_store()
    x = store.empty(MiB, deferred=True, name="x")
    seen = other["x"]
    assert store.usage().used == 0
    write(x)
    assert store.usage().used >= 4 * MiB
    assert seen.stats().unwritten == MiB - 2
    assert seen.refresh().state == x.state == "allocated"


def test_a_deferred_tensor_cannot_be_read(store):
    x = store.empty(1, deferred=True, name="x")
    for read in (
        *(x.numpy, x.tobytes, x.tolist, x.item, x.digest, x.stats, x.clone),
        lambda: x.copy_(x),
        lambda: store.empty(1).copy_(x),
        lambda: store.read("x"),
    ):
        with refused("first write"):
            read()
    assert x.refresh().state == "deferred"


def test_a_deferred_tensor_that_does_not_fit_fails_at_its_first_write(store):
    x = store.empty(2**40, deferred=True)
    with pytest.raises(tw.OutOfMemory):
        x[0] = 1
    with refused("overflows"):
        x[0] = 1e39
    assert (x.refresh().state, store.usage().used) == ("deferred", 0)
