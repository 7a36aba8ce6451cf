"""Seeds are fixed, so the statistical checks, at about five sigma, cannot fail by chance."""

import hashlib
import itertools
import json
import math
import os
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tensorwell_core.dtypes import BUILT_IN, resolve
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import producing, random, ziggurat
from tensorwell_core.kernels.bits import Bits

SHAPE = (601, 1001)  # more than a segment
LENGTH = math.prod(SHAPE)
CALLS = [
    ("uniform", "float32"),
    ("uniform", "float64", -1.5, 0.1),
    ("uniform", "bfloat16"),
    ("uniform", "complex32", 2, 3),
    ("normal", "float32"),
    ("normal", "float64", 0.1, 3),
    ("normal", "float16"),
    ("normal", "complex64"),
    ("integers", "int8", -100, 101),
    ("integers", "int32", 0, 50_000_000),
    ("integers", "int64", -(2**62), 2**63 - 1),
    ("integers", "float32", None, None),
    ("bernoulli", "uint8", 0.3),
    ("permutation", "int64", LENGTH),
    ("permutation", "float16", 2049),
]
RECORDED = Path(__file__).with_name("recorded_streams.json")


def draw(shape, call, dtype, *arguments, seed=7, order="C"):
    array = np.empty(shape, resolve(dtype).numpy, order)
    getattr(random, call)(resolve(dtype), seed, *arguments)(array)
    return array


def digests(order="C"):
    found = {}
    for call in CALLS:
        shape = (3, 683) if call[-1] == 2049 else SHAPE
        data = draw(shape, *call, order=order).tobytes()
        found[" ".join(map(str, call))] = hashlib.sha256(data).hexdigest()[:16]
    return found


def assert_fits(counts, weights=1):
    """Pearson's test, on both sides."""
    counts = np.array(counts)
    weights = np.broadcast_to(weights, counts.shape)
    expected = weights * (counts.sum() / weights.sum())
    freedom = counts.size - 1
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    variance = 2 / (9 * freedom)
    assert abs(ratio ** (1 / 3) - 1 + variance) < 5 * math.sqrt(variance)


def normal_masses(edges):
    return -np.diff([math.erfc(edge / math.sqrt(2)) / 2 for edge in edges])


@pytest.mark.parametrize(
    ("threads", "order", "block"), [(1, "C", 1 << 16), (2, "F", 1 << 16), (5, "C", 5000)]
)
def test_streams_are_as_recorded(monkeypatch, threads, order, block):
    monkeypatch.setenv("TENSORWELL_THREADS", str(threads))
    monkeypatch.setattr(producing, "BLOCK", block)
    assert digests(order) == json.loads(RECORDED.read_text())


def test_streams_are_as_recorded_without_cpu_features():
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(features)}
    output = subprocess.check_output([sys.executable, __file__], env=environment)
    assert json.loads(output) == json.loads(RECORDED.read_text())


@pytest.mark.parametrize("call", [call for call in CALLS if call[0] != "permutation"], ids=str)
def test_a_prefix_stays_a_prefix(call):
    whole = draw(LENGTH, *call).tobytes()
    for shape in [(), 0, (1,) * 64, 7, 4097, 70_001, producing.SEGMENT + 1]:
        assert whole.startswith(draw(shape, *call).tobytes())


@pytest.mark.parametrize("call", ["uniform", "normal", "permutation"])
def test_scratch_memory_is_bounded(monkeypatch, call):
    monkeypatch.setenv("TENSORWELL_THREADS", "1")
    array = np.empty((2048, 2048), "f8", "F")
    arguments = [array.size] if call == "permutation" else []
    write = getattr(random, call)(resolve("float64"), 0, *arguments)
    tracemalloc.start()
    try:
        write(array)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 4


def test_seeds():
    assert len({random.draw_seed() for _ in range(50)}) == 50
    assert all(0 <= random.draw_seed() < 2**53 for _ in range(50))
    seeds = [0, 1, 2**32, 2**63, 2**64 - 1]
    assert len({draw(4, "uniform", "float32", seed=seed).tobytes() for seed in seeds}) == 5
    for seed in (-1, 2**64):
        with pytest.raises(InvalidArgument, match="seed"):
            random.normal(resolve("float32"), seed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_is_even_and_independent(dtype):
    cells = (draw((2, 2 * producing.SEGMENT), "uniform", dtype, -8, 24) + 8).astype(int)
    assert_fits(np.bincount(cells[0] * 32 + cells[1]))
    assert_fits(np.bincount(cells[0, ::2] * 32 + cells[0, 1::2]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("bounds", [(0, 1), (-0.1, 0.1), (-1, 0), (0.9999, 1.0001), (0, 1e-44)])
def test_uniform_stays_in_bounds_after_rounding(dtype, bounds):
    values = draw(100_000, "uniform", dtype, *bounds).astype("f8")
    assert bounds[0] <= values.min() <= values.max() < bounds[1]


def test_degenerate_distributions():
    assert (draw(9, "uniform", "float16", 2, 2) == 2).all()
    assert (draw(9, "normal", "float32", 2, 0) == 2).all()
    assert (draw(9, "integers", "int8", -3, -2) == -3).all()
    assert draw(LENGTH, "bernoulli", "bool", 1).all()
    assert not draw(LENGTH, "bernoulli", "bool", 0).any()
    assert draw(0, "permutation", "int64", 0).size == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_has_the_right_body_and_tails(dtype):
    values = draw(1 << 24, "normal", dtype)
    inner = np.arange(-450, 451) / 100
    counts = np.bincount((values.clip(-4.505, 4.505) * 100 + 451).astype(np.int16))
    masses = normal_masses([-np.inf, *inner, np.inf])
    assert_fits(counts, masses)
    expected = masses[0] * values.size
    assert np.abs(counts[[0, -1]] - expected).max() < 5 * math.sqrt(expected)
    assert abs(values[::2] @ values[1::2]) < 5 * math.sqrt(values.size / 2)


def test_the_slow_path_is_exactly_what_the_rectangles_leave():
    widths = ziggurat._corners()
    np.testing.assert_allclose(np.cumsum(ziggurat._AREA / widths), np.exp(-(widths**2) / 2), 1e-11)
    edges = np.array([*np.arange(0, 5.8, 0.05), 50])
    covered = np.diff(np.minimum(edges[:, None] / widths, 1).sum(1)) / ziggurat._CHOICES
    values = ziggurat._attempt_uncovered(Bits("test"), 2_000_000)
    assert_fits(np.histogram(np.abs(values), edges)[0], 2 * normal_masses(edges) - covered)
    assert abs(np.sign(values).sum()) < 5 * math.sqrt(values.size)


def test_complex_normal_splits_the_variance():
    values = draw(LENGTH, "normal", "complex128", 10, 2)
    assert values.mean() == pytest.approx(10 + 10j, abs=0.02)
    assert [values.real.var(), values.imag.var()] == pytest.approx([2, 2], abs=0.02)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bins"),
    [
        ("uint8", 0, 255, 255),
        ("int16", -7, 993, 1000),
        ("int64", -(2**62), 2**63, 48),
        ("uint64", 0, 2**64, 64),
        ("float64", 0, 3 * 2**24, 48),
    ],
)
def test_integers_are_even(dtype, low, high, bins):
    values = draw(1 << 21, "integers", dtype, low, high)
    offsets = values.astype("i8" if dtype == "float64" else dtype).astype("u8") - low % 2**64
    counts = np.bincount((offsets // ((high - low) // bins)).astype(int))
    assert len(counts) == bins
    assert_fits(counts)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "lowest", "highest"),
    [
        ("bool", None, None, 0, 1),
        ("int8", None, None, 0, 127),
        ("int8", -128, 128, -128, 127),
        ("uint8", 250, None, 250, 255),
        ("int16", None, 5, 0, 4),
        ("float16", None, None, 0, 2048),
        ("bfloat16", None, None, 0, 256),
        ("bfloat16", -1001, 1000, -1000, 996),
        ("int64", 2**63 - 2, None, 2**63 - 2, 2**63 - 1),
    ],
)
def test_integer_bounds(dtype, low, high, lowest, highest):
    values = draw(50_000, "integers", dtype, low, high)
    assert (int(values.min()), int(values.max())) == (lowest, highest)


@pytest.mark.parametrize("dtype", ["int64", "float32", "bfloat16"])
def test_the_lowest_bound_asks_for_all_64_bits(dtype):
    values = draw(1000, "integers", dtype, -(2**63), None).astype("f8")
    assert values.min() < -(2**62) < 2**62 < values.max()


@pytest.mark.parametrize("p", [0.5, 0.123, 1e-5, 1 - 1e-5])
def test_bernoulli_has_the_right_rate(p):
    count = 1 << 25
    ones = np.count_nonzero(draw(count, "bernoulli", "bool", p))
    assert abs(ones - count * p) < 5 * math.sqrt(count * p * (1 - p))


@pytest.mark.parametrize(
    ("dtype", "n"),
    [("int8", 128), ("uint8", 256), ("bfloat16", 257), ("int16", 32768), ("float32", 65537)]
    + [("int64", n) for n in (1, 65536, 1 << 17, LENGTH)],
)
def test_a_permutation_holds_each_value_once(dtype, n):
    assert (np.sort(draw(n, "permutation", dtype, n).astype("f8")) == np.arange(n)).all()


def test_small_permutations_are_equally_likely():
    counts = Counter(tuple(draw(4, "permutation", "int8", 4, seed=seed)) for seed in range(5000))
    assert_fits([counts[order] for order in itertools.permutations(range(4))])


@pytest.mark.parametrize("n", [1 << 20, 1_000_003])
def test_large_permutations_show_no_pattern(n):
    values, index = draw(n, "permutation", "int64", n), np.arange(n)
    for cells in (values * 32 // n, values % 32):
        for other in (index * 32 // n, index % 32, np.roll(cells, 1), np.roll(cells, 1024)):
            assert_fits(np.bincount(cells * 32 + other))
    assert_fits(np.bincount(np.diff(values) % 1024))


@pytest.mark.parametrize(
    ("call", "dtype", "arguments", "cause"),
    [
        ("uniform", "float32", (2, 1), "low <= high"),
        ("uniform", "float32", (math.nan, 1), "nan"),
        ("uniform", "float16", (0, 7e4), "65504"),
        ("uniform", "float16", (-6e4, 6e4), "distance"),
        ("uniform", "float16", (1.0001, 1.0002), "no value"),
        ("normal", "float32", (0, -1), "std"),
        ("normal", "float32", (0, math.nan), "std"),
        ("integers", "int64", (3, 3), "less than"),
        ("integers", "int8", (0, 129), "out of bounds"),
        ("integers", "int8", (-(2**63), None), "out of bounds"),
        ("integers", "uint8", (-1, 3), "out of bounds"),
        ("integers", "bool", (0, 3), "out of bounds"),
        ("integers", "float16", (0, 65506), "out of bounds"),
        ("integers", "bfloat16", (1001, 1003), "no value"),
        ("bernoulli", "float32", (1.5,), "p in"),
        ("bernoulli", "float32", (math.nan,), "p in"),
        ("permutation", "int64", (-1,), "n from 0"),
        ("permutation", "int8", (129,), "128"),
        ("permutation", "float16", (2050,), "2049"),
        ("permutation", "bfloat16", (258,), "257"),
    ],
)
def test_refusals_need_no_array(call, dtype, arguments, cause):
    with pytest.raises(InvalidArgument, match=cause):
        getattr(random, call)(resolve(dtype), 0, *arguments)


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize("dtype", BUILT_IN, ids=str)
def test_dtypes_are_those_of_torch(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.empty(2, dtype=getattr(torch, dtype.name))
    for call, arguments, theirs in [
        ("uniform", (), tensor.uniform_),
        ("normal", (), tensor.normal_),
        ("integers", (0, 2), tensor.random_),
        ("bernoulli", (0.5,), tensor.bernoulli_),
        ("permutation", (2,), lambda n: torch.randperm(n, out=tensor)),
    ]:
        try:
            theirs(*arguments)
        except RuntimeError:
            with pytest.raises(InvalidArgument, match=f"not available for {dtype},"):
                draw(2, call, dtype, *arguments)
        else:
            assert np.isfinite(draw(2, call, dtype, *arguments).astype("c16")).all()


if __name__ == "__main__":
    sys.stdout.write(json.dumps(digests(), indent=2) + "\n")
