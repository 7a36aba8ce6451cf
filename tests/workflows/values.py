"""Values of every type that state and records hold, and a strict comparison."""

import math
from collections import OrderedDict

import numpy as np

PLAIN = {
    "leaves": [None, True, 0, -1.5, math.inf, math.nan, -0.0, "", "é\0😀", "\ud800", b"\xff"],
    "integers": [2**63, -(2**63), 2**64, -(2**63) - 1, -(10**500)],
    "nested": (1, [2, (3,), ()], {}, OrderedDict(b=1, a=np.arange(4).reshape(2, 2).T)),
    "keys": {0: "int", "0": "str", 2**80: "large", "\udfff": np.ones(1), "": None},
    "scalars": [np.float64(1), np.float16(2), np.int8(-3), np.bool_(True), np.complex64(1j)],
    "arrays": [np.array(1), np.zeros((0, 3)), np.zeros(0, "u2"), np.arange(9)[::2]],
    "opaque": [np.array(["é", ""]), np.datetime64("2020-01"), np.zeros(2, "i2,S3"), np.str_("a")],
    "generator": np.random.default_rng(0).bit_generator.state,
}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
        assert getattr(got, "_metadata", None) == getattr(expected, "_metadata", None)
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()
    elif type(expected).__name__ == "Tensor":
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist()
    elif isinstance(expected, float):
        assert repr(got) == repr(expected)
    else:
        assert got == expected
