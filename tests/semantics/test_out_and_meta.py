"""One rule for `out=`, and a meta device that differs only in having no data."""

import numpy as np
import pytest

import tensorwell as tw
from semantics.support import DTYPES, layout, refused

FACTORIES = {
    "empty": ((2, 3),),
    "empty_strided": ((2, 3), (1, 2)),
    "empty_permuted": ((2, 3), (1, 0)),
    "empty_like": (np.ones((3, 2)).T,),
    "zeros": ((2, 3),),
    "zeros_like": (np.ones((2, 3)),),
    "ones": ((2, 3),),
    "ones_like": (np.ones((2, 3)),),
    "full": ((2, 3), 2),
    "full_like": (np.ones((2, 3)), 2),
    "arange": (6,),
    "linspace": (0, 5, 6),
    "eye": (2, 3),
    "rand": ((2, 3),),
    "randn": ((2, 3),),
    "randint": (2, (2, 3)),
    "randperm": (6,),
}


def make(store, name, **options):
    seed = {"seed": 1} if name.startswith("rand") else {}
    return getattr(store, name)(*FACTORIES[name], **seed, **options)


def outcome(store, name, **options):
    """The layout, and the bytes if there are any; or else the refusal."""
    try:
        x = make(store, name, **options)
    except tw.InvalidArgument as error:
        return str(error), None
    assert options.get("out", x) is x
    return (layout(x), x.dtype, x.capacity), None if x.device == "meta" else x.tobytes()


def test_every_factory_resizes_an_empty_out_on_every_device(store, path):
    for dtype in DTYPES if path == "embedded" else ["bool", "bfloat16"]:
        for name in FACTORIES:
            expected = outcome(store, name, dtype=dtype)
            assert outcome(store, name, out=store.empty(0, dtype=dtype)) == expected
            on_meta = outcome(store, name, out=store.empty(4, 0, dtype=dtype, device="meta"))
            assert on_meta[0] == outcome(store, name, dtype=dtype, device="meta")[0] == expected[0]


def test_an_out_of_the_right_shape_keeps_its_strides_and_its_neighbours(store):
    for name in FACTORIES:
        expected = make(store, name, dtype="float32")
        base = store.full((*expected.shape, 2), -1.0)
        out = base[..., 1]
        before = layout(out)
        assert make(store, name, out=out) is out
        assert (layout(out), out.tobytes()) == (before, expected.tobytes()), name
        assert base[..., 0].stats().max == -1


def test_a_named_out_is_resized_for_everyone(store):
    out = store.empty(0, name="x")
    store.randperm(5, out=out, seed=3)
    assert (store["x"].shape, store["x"].seed, store["x"].version) == ((5,), 3, out.version)


def test_a_refused_out_stays_as_it_was(store):
    out = store.empty(0)
    for options, cause in [
        ({"dtype": "int8"}, "out has dtype float32"),
        ({"device": "meta"}, "out is on the shm device"),
        ({"name": "y"}, "takes no name"),
        ({"deferred": True}, "deferred"),
    ]:
        with refused(cause):
            store.empty(3, out=out, **options)
    with pytest.raises(tw.OutOfMemory):
        store.empty(2**40, out=out)
    with refused("tensor of this store"):
        store.empty(3, out=np.empty(0))
    assert (out.refresh().shape, out.capacity) == ((0,), 0)


def test_meta_counts_bytes_and_uses_none(store):
    for dtype in DTYPES:
        x = store.ones(2**20, 2**20, dtype=dtype, device="meta").resize_(2**41)
        assert x.nbytes == x.capacity == 2**41 * np.dtype(dtype).itemsize
        assert x.fill_(1).copy_(x[0])[::2].clone().device == "meta"
    assert store.randperm(2**40, device="meta").random_().append_(1).shape == (2**40 + 1,)
    assert store.usage().used == 0


def test_meta_cannot_be_read(store):
    x = store.ones(1, device="meta", name="x")
    for read in (
        *(x.numpy, x.tobytes, x.tolist, x.item, x.digest, x.stats),
        lambda: x.to("shm"),
        lambda: store.empty(1).copy_(x),
        lambda: store.read("x"),
    ):
        with refused("meta device has no data"):
            read()


def test_a_meta_tensor_is_a_plan_for_a_real_one(store):
    plan = store.ones(2, 3).t().to("meta")
    assert store.zeros_like(plan).device == plan.new_empty(1).device == "meta"
    real = store.zeros_like(plan, device="shm")
    assert (real.stride(), real.tolist()) == ((1, 3), [[0, 0]] * 3)
