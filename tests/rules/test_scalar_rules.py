import json
import math

import ml_dtypes
import numpy as np
import pytest

from tensorwell_core.dtypes import BUILT_IN, DType, resolve
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.rules import scalars


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.True_, True),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float64(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (ml_dtypes.bfloat16(1.5), 1.5),
        (np.array(1 + 2j, np.complex64), 1 + 2j),
        ("-inf", -math.inf),
        ({"real": 1, "imag": "inf"}, complex(1, math.inf)),
    ],
)
def test_parse_gives_plain_numbers(given, expected):
    parsed = scalars.parse(given)
    assert (parsed, type(parsed)) == (expected, type(expected))


@pytest.mark.parametrize(
    "given",
    [None, "1", [1], np.ones(1), np.timedelta64(1, "ns"), 2**64, {"real": 1j, "imag": 0}, {}],
)
def test_parse_refuses_anything_else(given):
    with pytest.raises(InvalidArgument):
        scalars.parse(given)


@pytest.mark.parametrize("value", [True, -7, -0.0, math.nan, -math.inf, complex(math.nan, 2)])
def test_values_survive_strict_json(value):
    text = json.dumps(scalars.to_json(value), allow_nan=False)
    assert repr(scalars.parse(json.loads(text))) == repr(value)


def test_inferred_dtypes():
    names = [scalars.inferred(value).name for value in (True, 1, 1.0, 1j)]
    assert names == ["bool", "int64", "float32", "complex64"]


@pytest.mark.parametrize(
    ("value", "dtype", "bits"),
    [
        (math.nan, "bool", 1),
        (1j, "bool", 1),
        (-1.9, "int8", 0xFF),
        (-255, "uint8", 1),
        (2 + 0j, "uint8", 2),
        (1 + 2**-11 + 2**-30, "float16", 0x3C00),
        (2**60 + 2**36 + 1, "float32", 0x5D80_0001),
        (-math.inf, "float8_e5m2", 0xFC),
        (3.0, "float8_e8m0fnu", 0x81),
        (2.0**-127, "float8_e8m0fnu", 0),
        (0, "float8_e8m0fnu", 0),
        (1 - 2j, "complex32", 0xC000_3C00),
    ],
)
def test_encoded_bits(value, dtype, bits):
    row = resolve(dtype)
    assert scalars.encode(value, row) == bits.to_bytes(row.itemsize, "little")


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if row.kind in ("float", "complex")])
def test_a_nan_of_either_sign_is_the_fill(dtype):
    assert scalars.encode(math.nan, dtype) == scalars.encode(-math.nan, dtype) == dtype.fill


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**64, "bool"),
        (127.5, "int8"),
        (math.nan, "int32"),
        (2.0**63, "int64"),
        (-256, "uint8"),
        (-0.5, "uint8"),
        (1j, "float32"),
        (65519, "float16"),
        (3.4e38, "bfloat16"),
        (449, "float8_e4m3fn"),
        (math.inf, "float8_e4m3fn"),
        (-4, "float8_e8m0fnu"),
        (0.0, "float8_e8m0fnu"),
        (70000j, "complex32"),
    ],
)
def test_values_out_of_range(value, dtype):
    with pytest.raises(InvalidArgument):
        scalars.encode(value, resolve(dtype))


@pytest.mark.parametrize(
    ("numpy", "kind", "accepted", "encoded", "refused"),
    [
        (ml_dtypes.int4, "int", 7, b"\x07", 8),
        (ml_dtypes.float4_e2m1fn, "float", 6.0, b"\x07", math.nan),
        ("V1", "opaque", 0, b"\0", 1),
    ],
)
def test_plugin_dtypes_go_by_their_kind(numpy, kind, accepted, encoded, refused):
    dtype = DType("plugin", numpy, b"\x07", kind)
    assert scalars.encode(accepted, dtype) == encoded
    with pytest.raises(InvalidArgument):
        scalars.encode(refused, dtype)
