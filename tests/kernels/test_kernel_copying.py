import itertools
import tracemalloc
import warnings

import numpy as np
import pytest

from tensorwell_core.dtypes import BUILT_IN, resolve
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import copying, parallel
from tensorwell_core.limits import MiB

every_dtype = pytest.mark.parametrize("dtype", BUILT_IN, ids=str)


def noise(shape, dtype="float32", seed=0):
    dtype = resolve(dtype)
    high = 2 if dtype.kind == "bool" else 256
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(high, size=size, dtype=np.uint8)
    return raw.view(dtype.numpy).reshape(shape)


def scattered(rng, shape, dtype):
    """Noise of this shape, with its dimensions reordered, some reversed and one with gaps."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, -1], len(shape))
    steps[rng.integers(len(shape))] *= rng.choice([1, 2])
    base = noise(np.array(shape)[order] * abs(steps), dtype, rng.integers(1000))
    return base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))


SHAPES = [(5, 3), (700_001,), (513, 1024), (3, 300, 301), (40_000, 3), (2, 1, 7, 33, 5, 129)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "complex128"])
def test_any_strides(shape, dtype):
    rng = np.random.default_rng(1)
    for _ in range(4):
        source, target = scattered(rng, shape, dtype), scattered(rng, shape, dtype)
        expected = source.tobytes()
        copying.copy(target, source)
        assert target.tobytes() == expected
        assert b"".join(copying.chunks(source, 100_003)) == expected


@pytest.mark.parametrize("shape", [(), (1,), (600,), (500, 1), (1, 500, 600), (3, 1, 1)], ids=str)
def test_copy_broadcasts_and_casts(shape):
    source, target = noise(shape, "int16"), np.zeros((3, 500, 600), "f8")
    copying.copy(target, source)
    assert (target == source).all()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 64, (2,) * 17 + (1,) * 47], ids=len)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "int32", "complex32"])
def test_extreme_ranks(shape, dtype):
    source = (noise(shape, "uint8") % 9).astype("f4").reshape(shape)
    target = np.empty(shape[::-1], resolve(dtype).numpy).T
    back = np.empty(shape, "f8")
    copying.copy(target, np.asarray(source))
    copying.copy(back, target)
    assert back.tobytes() == source.astype("f8").tobytes()
    assert b"".join(copying.chunks(target)) == target.tobytes()
    copying.fill(target, resolve(dtype).fill)
    assert target.tobytes() == resolve(dtype).fill * target.size


@every_dtype
def test_casts_match_torch(dtype):
    torch = pytest.importorskip("torch")

    def to_torch(array, row):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, row.name))

    source = noise(4096, dtype)
    if dtype.kind in ("float", "complex"):
        edges = np.array([0, -0.0, 1 + 2**-11 + 2**-30, -1.5, 300.7, 464, 465, np.inf, np.nan])
        copying.copy(source[: edges.size], edges)
    with warnings.catch_warnings(action="ignore"):
        theirs = to_torch(source, dtype)
        magnitude = theirs.to(torch.float64).abs().numpy()
        for row in BUILT_IN:
            ours = np.empty(source.shape, row.numpy)
            copying.copy(ours, source)
            expected, actual = theirs.to(getattr(torch, row.name)), to_torch(ours, row)
            if row.kind in ("float", "complex") and row.itemsize > 1:  # NaN payloads are free
                expected, actual = (
                    torch.view_as_real(side.to(torch.complex128)) for side in (expected, actual)
                )
            elif row.kind == "float":
                expected, actual = expected.float(), actual.float()
            keep = np.ones(source.shape, bool)
            if dtype.kind in ("float", "complex") and row.kind in ("int", "uint"):
                keep = magnitude < 2**31 - 200  # beyond, C leaves the result undefined
            np.testing.assert_array_equal(actual.numpy()[keep], expected.numpy()[keep], str(row))


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if "float8" in row.name], ids=str)
def test_every_float8_rounding_matches_torch(dtype):
    torch = pytest.importorskip("torch")
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    source = np.concatenate([upper, upper + 1, upper + 0xFFFF]).view("f4")
    target = np.empty(source.shape, dtype.numpy)
    copying.copy(target, source)
    expected = torch.from_numpy(source).to(getattr(torch, dtype.name)).view(torch.uint8)
    np.testing.assert_array_equal(target.view("u1"), expected.numpy())


@pytest.mark.parametrize("below", [65536, np.inf], ids=["in range", "with overflows"])
def test_every_float16_rounding_matches_numpy(below):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12  # the ties are among these
    source = np.concatenate([upper, upper + 1, upper + 0xFFF]).view("f4")
    source = source[np.abs(source) <= np.nextafter(np.float32(below), 0)]
    target = np.empty(source.shape, np.float16)
    copying.copy(target[::-1], source[::-1])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(target.view("u2"), source.astype(np.float16).view("u2"))


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (300, "uint8", 44),
        (-1.5, "uint16", 65535),
        (1 + 2**-11 + 2**-30, "float16", 1),
        (1e9, "float8_e4m3fn", 448),
        (2 + 3j, "int8", 2),
        (1j, "bool", True),
        (float("nan"), "bool", True),
    ],
)
def test_cast_rules(value, dtype, expected):
    target = np.empty((), resolve(dtype).numpy)
    copying.copy(target, np.array(value))
    assert target.item() == expected


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if row.itemsize > 1], ids=str)
def test_big_endian_sources(dtype):
    native = noise(300, dtype)
    part = dtype.itemsize // (2 if dtype.kind == "complex" else 1)
    swapped = native.view(f"u{part}").byteswap().view(dtype.numpy.newbyteorder(">"))
    assert b"".join(copying.chunks(swapped)) == native.tobytes()
    for row in BUILT_IN:
        actual, expected = np.empty((2, 300), row.numpy)
        copying.copy(actual, swapped)
        copying.copy(expected, native)
        assert actual.tobytes() == expected.tobytes(), row


def test_copy_many():
    sizes = [0, 1, 100, 9_000, 70_000, 300_000, 2_200_000] * 2
    sources = [noise((size, 2), "int16", seed) for seed, size in enumerate(sizes)]
    kinds = itertools.cycle([("i2", "C"), ("i4", "F")])
    pairs = [(np.zeros(source.shape, *next(kinds)), source) for source in sources]
    copying.copy_many(pairs)
    copying.copy_many([])
    assert all((target == source).all() for target, source in pairs)


@every_dtype
@pytest.mark.parametrize("index", [np.s_[1:-1], np.s_[::-2, 1:], np.s_[:2, :3]], ids=str)
def test_fill_writes_exact_bits_and_nothing_else(dtype, index):
    for element in (dtype.fill, bytes(dtype.itemsize), bytes(range(1, dtype.itemsize + 1))):
        base = np.full((301, 1001, dtype.itemsize), 0xAA, np.uint8)
        expected = base.copy()
        expected[index] = list(element)
        copying.fill(base.view(dtype.numpy)[..., 0][index].T, element)
        assert base.tobytes() == expected.tobytes()


@pytest.mark.parametrize("element", [b"\1\2\3\4", b"\7\7\7\7"])
def test_threads_share_a_large_fill_and_copy_exactly(monkeypatch, element):
    monkeypatch.setenv("TENSORWELL_THREADS", "3")
    source, target = np.zeros((2, 4_000_003), "f4")
    copying.fill(source[1:-1], element)
    copying.copy(target[1:], source[:-1])
    assert target.tobytes() == bytes(8) + element * 4_000_001


def test_fill_keeps_a_signalling_nan_and_visits_an_expanded_element_once():
    base = np.zeros(3, "c16")
    element = bytes.fromhex("010000000000f07f") * 2
    copying.fill(np.lib.stride_tricks.as_strided(base, (1 << 50, 3), (0, 16)), element)
    assert base.tobytes() == element * 3


def test_fill_of_one_expanded_element():
    base = np.zeros(1, "f4")
    copying.fill(np.lib.stride_tricks.as_strided(base, (1 << 20,), (0,)), b"\1\2\3\4")
    assert base.tobytes() == b"\1\2\3\4"


def test_chunks_of_a_contiguous_array_are_views():
    array = noise((10, 10), "bfloat16")
    parts = list(copying.chunks(array, 64))
    assert [(part.format, part.shape) for part in parts] == [("B", (64,))] * 3 + [("B", (8,))]
    assert all(np.shares_memory(part, array) for part in parts)


ROWS = np.random.default_rng(2).integers(-40, 40, 900)
INDICES = [
    (ROWS,),
    (ROWS[:3],),
    (ROWS[:0],),
    (ROWS.reshape(30, 30), slice(None, None, -3)),
    (slice(None), ROWS),
    (slice(5), slice(None), ROWS),
    (3, slice(None), ROWS),
    (slice(None), 3, ROWS),
    (slice(None), ROWS, np.array(-2)),
    (ROWS, slice(None), ROWS),
    (ROWS[:, None], ROWS[:70], ROWS[70:140]),
    (slice(None), ROWS[:200, None], ROWS[:300]),
    (..., ROWS),
    (None, ROWS, None, ..., 4),
    (slice(None), ROWS, ..., ROWS),
    (slice(None), ROWS, None, ROWS),
    (slice(None), None, ROWS, ...),
    (slice(1, None),),
    (1, 2, 3),
]


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("order", "CF")
def test_gather(index, order):
    array = noise((40, 50, 60), "int16").copy(order)
    expected = np.asarray(array[index])
    assert b"".join(copying.gather_chunks(array, index, expected.shape)) == expected.tobytes()
    for dtype, target_order in [("i2", "C"), ("i2", "F"), ("f4", "C")]:
        target = np.zeros(expected.shape, dtype, target_order)
        copying.gather(target, array, index)
        assert (target == expected).all()


def test_gather_of_rows_longer_than_a_tile():
    array, index = noise((3, 1_500_001), "uint8"), (np.array([2, -3, 2]),)
    target = np.zeros_like(array)
    copying.gather(target, array, index)
    assert target.tobytes() == array[index].tobytes()
    assert b"".join(copying.gather_chunks(array, index, array.shape)) == target.tobytes()


def test_pour_joins_split_elements():
    data = noise(1000).tobytes()
    target = np.empty((10, 100), "f4")
    copying.pour(target, [data[:3], b"", memoryview(data)[3:1001], data[1001:]])
    assert target.tobytes() == data
    copying.pour(np.empty((0, 3)), [])


@pytest.mark.parametrize("length", [0, 7, 9])
def test_pour_refuses_the_wrong_length(length):
    with pytest.raises(InvalidArgument, match=rf"8 bytes.* {length}\b"):
        copying.pour(np.empty(2, "f4"), [bytes(length)])


def test_scratch_memory_is_bounded(monkeypatch):
    monkeypatch.setenv("TENSORWELL_THREADS", "2")
    # Each thread has its own scratch, and any that earlier tests left in the pool may join in.
    monkeypatch.setattr(parallel, "_pool", parallel._Pool())
    source = np.ones((4096, 2048), "f4").T
    narrow = np.empty(source.shape, resolve("float8_e5m2").numpy)
    rows = (np.arange(len(source)),)
    tracemalloc.start()
    try:
        copying.copy(narrow, source)
        copying.gather(narrow, source, rows)
        assert sum(map(len, copying.chunks(source))) == source.nbytes
        assert sum(map(len, copying.gather_chunks(source, rows, source.shape))) == source.nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * MiB


@pytest.mark.parametrize("streamed", [0, 7 << 20, 3 << 20, 1 << 30])
def test_a_long_copy_is_whole_however_it_is_shared(streamed, monkeypatch):
    monkeypatch.setattr(copying, "_streamed_bytes", lambda: streamed)
    source = np.arange((9 << 20) // 4 + 1, dtype=np.int32)
    target = np.zeros_like(source)
    copying.copy(target, source)
    assert np.array_equal(target, source)
