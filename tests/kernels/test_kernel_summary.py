import hashlib
import math

import numpy as np
import pytest

from tensorwell_core.dtypes import BUILT_IN, DType, of_numpy, resolve
from tensorwell_core.kernels import copying
from tensorwell_core.kernels.summary import Stats, digest, stats
from tensorwell_core.limits import MiB

NAN_KINDS = ("float", "complex")
RGB = DType("rgb", np.dtype("V3"), b"\1\2\3")


def stats_of(values, dtype):
    return stats(np.array(values, resolve(dtype).numpy), resolve(dtype))


@pytest.mark.parametrize("dtype", [resolve("bfloat16"), resolve("complex128"), RGB], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (701, 1000)], ids=str)
def test_digest_is_as_documented_whatever_the_strides(dtype, shape):
    data = np.random.default_rng(0).bytes(math.prod(shape) * dtype.itemsize)
    array = np.frombuffer(data, dtype.numpy).reshape(shape)
    header = f"{dtype.name}{list(shape)}\n".replace(" ", "").encode()
    leaves = [hashlib.sha256(data[at : at + MiB]).digest() for at in range(0, len(data), MiB)]
    expected = hashlib.sha256(header + b"".join(leaves)).hexdigest()
    assert digest(array, dtype) == digest(array.copy("F"), dtype) == expected


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if row.kind in NAN_KINDS], ids=str)
def test_stats_leave_out_nans(dtype):
    array = np.empty((700, 500), dtype.numpy).T
    copying.fill(array, dtype.fill)
    assert stats(array, dtype) == Stats(350_000, None, None, None, 350_000, 350_000)
    copying.copy(array[::499, :2], np.array([[1, 2], [4, 16]]))
    assert stats(array, dtype) == Stats(350_000, 1, 16, 5.75, 349_996, 349_996)


def test_the_largest_integer_counts_as_unwritten_and_as_a_value():
    assert stats_of([255, 0, 255, 2], "uint8") == Stats(4, 0, 255, 128, 2, 0)


def test_stats_of_special_values():
    inf, nan = math.inf, math.nan
    assert stats_of([], "float32") == Stats(0, None, None, None, 0, 0)
    assert stats_of(2.5, "float16") == Stats(1, 2.5, 2.5, 2.5, 0, 0)
    assert stats_of([nan, -nan, 1, inf], "float32") == Stats(4, 1, inf, inf, 1, 2)
    assert math.isnan(stats_of([-inf, inf], "float64").mean)
    assert stats_of([1.5e308] * 4, "float64").mean == 1.5e308
    assert stats_of([True, False, True, True], "bool") == Stats(4, 0, 1, 0.75, 3, 0)
    assert stats_of([3 + 4j, -1j, complex(inf, nan)], "complex64") == Stats(3, 1, 5, 3, 0, 1)


def test_an_opaque_dtype_gets_only_counts():
    array = np.frombuffer(b"\1\2\3\1\2\4\1\2\3", RGB.numpy)
    assert stats(array, RGB) == Stats(3, None, None, None, 2, 0)


@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integer_stats_are_exact(name):
    limits = np.iinfo(name)
    array = np.random.default_rng(0).integers(limits.min, limits.max, 300_000, name)
    values = array.tolist()
    expected = Stats(len(values), min(values), max(values), sum(values) / len(values), 0, 0)
    assert stats(array, of_numpy(array.dtype)) == expected


def test_the_mean_depends_on_neither_strides_nor_threads(monkeypatch):
    array = np.random.default_rng(0).normal(1, 1, (900, 1000))
    results = set()
    for threads, order in ["1C", "3C", "2F"]:
        monkeypatch.setenv("TENSORWELL_THREADS", threads)
        results.add(stats(array.copy(order), resolve("float64")))
    (result,) = results
    assert result.mean == pytest.approx(array.mean(), rel=1e-13)
