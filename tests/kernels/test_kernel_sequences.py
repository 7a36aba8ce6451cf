import math

import numpy as np
import pytest

from tensorwell_core.dtypes import BUILT_IN, resolve
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.rules import sequences


def arange(start, end, step=1, dtype=None):
    dtype, length, write = sequences.arange(start, end, step, dtype and resolve(dtype))
    array = np.empty(length, dtype.numpy)
    write(array)
    return array


def linspace(start, end, steps, dtype=None):
    dtype, write = sequences.linspace(start, end, steps, dtype and resolve(dtype))
    array = np.empty(steps, dtype.numpy)
    write(array)
    return array


@pytest.mark.parametrize(
    ("arguments", "dtype", "expected"),
    [
        ((False, 3), "int64", [0, 1, 2]),
        ((0, 0, -1), "int64", []),
        ((0, 1.0, 0.25), "float32", [0, 0.25, 0.5, 0.75]),
        ((1, 1.3, 0.1, "float64"), "float64", [1, 1.1, 1.2, 1.3]),
        ((0, 2.5, 1, "int64"), "int64", [0, 1, 2]),
        ((0, -2.5, -1.0, "int32"), "int32", [0, -1, -2]),
        ((255, -1, -85, "uint8"), "uint8", [255, 170, 85, 0]),
        ((-128, 128, 255, "int8"), "int8", [-128, 127]),
        ((5, 6, 1000, "int8"), "int8", [5]),
        ((-(2**63), 2**63 - 1, 2**62), "int64", [-(2**63), -(2**62), 0, 2**62]),
        ((2**60, 2**60 + 2), "int64", [2**60, 2**60 + 1]),
        ((-1.5e308, 1.5e308, 1e308, "float64"), "float64", [-1.5e308, -0.5e308, 0.5e308]),
        ((0, 1e5, 4e4, "float16"), "float16", [0, 40000, math.inf]),
    ],
)
def test_arange(arguments, dtype, expected):
    array = arange(*arguments)
    assert (array.dtype.name, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0, 1, 0), "step"),
        ((0, 1, math.nan), "step"),
        ((0, math.inf), "finite"),
        ((0, -1), "away"),
        ((0, 1j), "real"),
        ((0, 10**400), "integer lies"),
        ((0, 2**57), "overflows"),
        ((0, 1e300, 1e-300), "overflows"),
        ((0, 3, 0.5, "int32"), "whole"),
        ((0.5, 3, 1, "int64"), "whole"),
        ((0, 3, math.inf, "int64"), "whole"),
        ((0, 129, 1, "int8"), "overflows int8"),
        ((-1, 3, 1, "uint8"), "overflows uint8"),
        *[((0, 1, 1, name), name) for name in ("bool", "uint16", "float8_e5m2", "complex64")],
    ],
)
def test_arange_refuses(arguments, cause):
    start, end, step, dtype = (*arguments, *(1, None)[len(arguments) - 2 :])
    with pytest.raises(InvalidArgument, match=cause):
        sequences.arange(start, end, step, dtype and resolve(dtype))


@pytest.mark.parametrize(
    ("arguments", "dtype", "expected"),
    [
        ((0, 1, 0), "float32", []),
        ((7, 9, 1), "float32", [7]),
        ((0, 1, 5), "float32", [0, 0.25, 0.5, 0.75, 1]),
        ((1, 2j, 3), "complex64", [1, 0.5 + 1j, 2j]),
        ((-5.9, 5.9, 4, "int32"), "int32", [-5, -1, 1, 5]),
        ((-(2.0**127), 2.0**127, 3), "float32", [-(2.0**127), 0, 2.0**127]),
        ((-1.5e308, 1.5e308, 3, "float64"), "float64", [-1.5e308, 0, 1.5e308]),
        ((-1.5e308, 1.5e308, 2, "float64"), "float64", [-1.5e308, 1.5e308]),
        ((0, 2**63 - 1, 3, "int64"), "int64", [0, 2**62, 2**63 - 1]),
        ((2**63 - 1, 2**63 - 1, 3, "int64"), "int64", [2**63 - 1] * 3),
    ],
)
def test_linspace(arguments, dtype, expected):
    array = linspace(*arguments)
    assert (array.dtype.name, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("start", "end", "steps", "dtype", "cause"),
    [
        (0, 1, -1, "float32", "steps"),
        (0, 1j, 3, "float32", "complex"),
        (0, 1e39, 3, "float32", "overflows"),
        (0, 127.5, 3, "int8", "overflows"),
        (-1, 3, 3, "uint8", "overflows"),
        (0, math.nan, 3, "int32", "overflows"),
        *[(0, 1, 3, name, name) for name in ("bool", "uint64", "float8_e4m3fn", "complex32")],
    ],
)
def test_linspace_refuses(start, end, steps, dtype, cause):
    with pytest.raises(InvalidArgument, match=cause):
        sequences.linspace(start, end, steps, resolve(dtype))


def test_long_sequences_follow_one_formula_whatever_the_strides():
    n = 1001 * 1100
    i = np.arange(n)
    h = (7.3 - 0.1) / (n - 1)
    cases = [
        (sequences.arange(9, 9 - 3 * n, -3, resolve("int32")), 9 - 3 * i),
        (sequences.arange(0.1, 0.3 * n, 0.3, None), 0.1 + i * 0.3),
        (
            sequences.linspace(0.1, 7.3, n, resolve("float64")),
            np.where(i < n // 2, 0.1 + h * i, 7.3 - h * (n - 1 - i)),
        ),
    ]
    for (dtype, *_, write), expected in cases:
        for order in "CF":
            array = np.empty((1001, 1100), dtype.numpy, order)
            write(array)
            assert array.tobytes() == expected.astype(dtype.numpy).tobytes()


@pytest.mark.parametrize("name", ["int8", "uint8", "int64", "float32", "float64"])
def test_sequences_match_torch(name):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, name)
    for start, end, step in [(0, 100, 7), (120, 3, -11), (5, 6, 1)]:
        assert arange(start, end, step, name).tolist() == torch.arange(start, end, step).tolist()
        expected = torch.linspace(start, end, abs(step), dtype=dtype).numpy()
        np.testing.assert_allclose(linspace(start, end, abs(step), name), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", BUILT_IN, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (2, 5), (300, 200)], ids=str)
def test_eye(dtype, shape):
    array = np.ones(shape, dtype.numpy, "F")
    sequences.eye(dtype)(array)
    expected = np.zeros((*shape, dtype.itemsize), np.uint8)
    expected[np.eye(*shape, dtype=bool)] = np.ones(1, "f4").astype(dtype.numpy).view(np.uint8)
    assert array.tobytes() == expected.tobytes()
