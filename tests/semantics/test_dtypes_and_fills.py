"""One factory for every dtype, and the fill that `empty` and growth leave in each."""

import math

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB
from semantics.support import DTYPES, fill_of, refused, storage_bytes


def test_every_empty_fills_its_whole_storage(store):
    template = store.zeros(3, 2).t()
    for dtype in DTYPES:
        for x, length in [
            (store.empty(2, 3, dtype=dtype), 6),
            (store.empty((), dtype=dtype), 1),
            (store.empty_like(template, dtype=dtype), 6),
            (store.empty_permuted((2, 3), (1, 0), dtype=dtype), 6),
            (store.empty_strided((2, 3), (10, 2), dtype=dtype), 15),
            (template.new_empty(5, dtype=dtype), 5),
            (template.new_empty_strided((2,), (3,), dtype=dtype), 4),
            (store.empty(4, out=store.zeros(4, dtype=dtype)), 4),
        ]:
            assert (x.dtype, storage_bytes(x)) == (np.dtype(dtype), fill_of(dtype) * length)


def test_every_growth_fills_what_is_new(store):
    for dtype in DTYPES:
        fill = fill_of(dtype)
        for grow in (
            lambda x: x.resize_(5),
            lambda x: x.resize_as_(np.empty(5)),
            lambda x: x.reserve_(5 * x.element_size()),
            lambda x: x.as_strided(0, 1, 4).resize_(1),
        ):
            assert (
                storage_bytes(grow(store.zeros(2, dtype=dtype))) == bytes(2 * len(fill)) + fill * 3
            )


@pytest.mark.parametrize("path", ["embedded"])
def test_large_fills_reach_every_element(store):
    for dtype in DTYPES:
        fill = fill_of(dtype)
        length = 9 * MiB // len(fill) + 1
        x = store.empty(length, dtype=dtype).resize_(length + 100_003)
        assert x.tobytes() == fill * len(x), dtype


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_fill_is_pytorchs(store):
    torch = pytest.importorskip("torch")
    torch.use_deterministic_algorithms(True)
    try:
        theirs = [torch.empty(3, dtype=getattr(torch, dtype)) for dtype in DTYPES]
    finally:
        torch.use_deterministic_algorithms(False)
    for tensor in theirs:
        ours = store.empty(3, dtype=tensor.dtype)
        assert list(ours.tobytes()) == tensor.view(torch.uint8).tolist(), tensor.dtype


def test_every_dtype_gets_the_shape_type_and_values_asked_for(store):
    for dtype in DTYPES:
        zero = 2.0**-127 if dtype == "float8_e8m0fnu" else 0
        two = True if dtype == "bool" else 2
        like = store.empty(1, 2, dtype=dtype)
        for x, values in [
            (store.zeros(1, 2, dtype=dtype), [[zero, zero]]),
            (store.ones(1, 2, dtype=dtype), [[1, 1]]),
            (store.full((1, 2), 2, dtype=dtype), [[two, two]]),
            (store.zeros_like(like), [[zero, zero]]),
            (store.ones_like(like), [[1, 1]]),
            (store.full_like(like, 2), [[two, two]]),
            (store.eye(1, 2, dtype=dtype), [[1, zero]]),
            (store.tensor([[1, 2]], dtype), [[1, two]]),
            (store.tensor([[1.0, 2.0]]).to(dtype), [[1, two]]),
        ]:
            assert (x.dtype, x.shape, x.tolist()) == (np.dtype(dtype), (1, 2), values)


@pytest.mark.parametrize("path", ["embedded"])
@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (" Float16 ", "float16"),
        ("torch.bfloat16", "bfloat16"),
        ("np.int8", "int8"),
        ("BF16", "bfloat16"),
        ("long", "int64"),
        ("float", "float32"),
        (float, "float64"),
        (np.complex64, "complex64"),
        (np.dtype(">i2"), "int16"),
    ],
)
def test_ways_to_name_a_dtype(store, spec, dtype):
    assert store.empty(1, dtype=spec).dtype == store.zeros(1).to(spec).dtype == np.dtype(dtype)


def test_what_is_no_dtype_is_named(store):
    stray = tw.DType("stray", np.dtype("V2"), b"ab")
    for spec, cause in [
        ("float33", "unknown dtype 'float33'"),
        ("i8", "ambiguous"),
        (np.dtype(object), "Python objects"),
        (np.floating, "must be a name"),
        (4, "must be a name"),
        (stray, "entry point"),
    ]:
        with refused(cause):
            store.empty(1, dtype=spec, name="x")
    assert "x" not in store


def test_default_dtypes(store):
    for x, dtype in [
        (store.empty(1), "float32"),
        (store.full(1, True), "bool"),
        (store.full(1, 1), "int64"),
        (store.full(1, np.float64(1)), "float32"),
        (store.full(1, 1j), "complex64"),
        (store.arange(2), "int64"),
        (store.arange(2.0), "float32"),
        (store.linspace(0, 1j, 2), "complex64"),
        (store.randint(2, (1,)), "int64"),
        (store.randperm(2), "int64"),
        (store.tensor([]), "float32"),
        (store.tensor([True, 2]), "int64"),
        (store.tensor([1, 2.5]), "float32"),
        (store.tensor([2**63]), "uint64"),
        (store.tensor(np.ones(1)), "float64"),
        (store.tensor([np.ones(1)]), "float64"),
    ]:
        assert x.dtype == np.dtype(dtype)


def test_lists_keep_their_values_or_are_refused(store):
    assert store.tensor([2**63 - 1, 1.5], "int64").tolist() == [2**63 - 1, 1]
    assert store.tensor([2**64 - 1, 0], "uint64").tolist() == [2**64 - 1, 0]
    for data, cause in [
        ([300], "overflows uint8"),
        ([np.int64(300)], "overflows uint8"),
        ([math.inf], "overflows uint8"),
        ([1j], "imaginary"),
        ([[1], []], "equal length"),
        (["1"], "number"),
        ([["x" * 2_000_000] + [0] * 500_000], "number"),
    ]:
        with refused(cause):
            store.tensor(data, "uint8")


def test_stats_count_what_was_never_written(store):
    for dtype in DTYPES[1:]:
        x = store.empty(2, 3, dtype=dtype)
        x[:, 0] = [1, 2]
        stats = x.stats()
        assert (stats.numel, stats.unwritten, stats.min) == (6, 4, 1), dtype
        if "int" in dtype:
            largest = np.iinfo(dtype).max
            assert (stats.max, stats.mean, stats.nans) == (largest, (3 + 4 * largest) / 6, 0)
        else:
            assert (stats.max, stats.mean, stats.nans) == (2, 1.5, 4), dtype
        assert x[:, 0].stats() == tw.Stats(2, 1, 2, 1.5, 0, 0)


def test_stats_of_nothing_and_of_infinities(store):
    assert store.empty(0, 3).stats() == tw.Stats(0, None, None, None, 0, 0)
    assert store.empty(2).stats() == tw.Stats(2, None, None, None, 2, 2)
    assert store.tensor([1, -math.inf]).stats() == tw.Stats(2, -math.inf, 1, -math.inf, 0, 0)
    assert store.tensor([True, False]).stats() == tw.Stats(2, 0, 1, 0.5, 1, 0)


def test_a_digest_covers_dtype_shape_and_values_but_not_strides(store):
    x = store.arange(6, dtype="int32").view(2, 3)
    assert x.digest() == x.t().contiguous().t().digest() == x.to("disk").digest()
    changed = x.clone().assign_((1, 2), 0)
    others = [x.view(3, 2), x.view(6), x.view("uint32"), x.t(), changed, x[:0], x[:, :0]]
    assert len({tensor.digest() for tensor in [x, *others]}) == 8
