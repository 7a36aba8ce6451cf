import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from tensorwell_core.dtypes import BUILT_IN, resolve
from tensorwell_core.errors import InvalidArgument, OutOfMemory
from tensorwell_core.formats import npy
from tensorwell_core.memory import host

from .support import assert_holds, damaged, joined, noise, pieces, seeded

NUMPY_OWN = [row for row in BUILT_IN if row.numpy.type.__module__ == "numpy"]
OTHERS = [
    resolve(name) for name in ("M8[us]", "m8[D]", "<U2", "|S3", "|V5", "[('1L', '<i2', (2,))]")
]


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def parsed(data, piece=5):
    file = io.BytesIO(data)
    header = npy.read_header(file.read)
    body = file.read()
    return npy.stream(header, lambda: pieces(body, piece))


def framed(text):
    return npy.MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()


def literal(**changes):
    return framed(repr({"descr": "<f4", "fortran_order": False, "shape": (2,)} | changes))


@seeded
@given(
    dtype=st.sampled_from(NUMPY_OWN + OTHERS),
    shape=numpy_st.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    byte_order=st.sampled_from("<>"),
    order=st.sampled_from("CF"),
    version=st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    piece=st.integers(1, 40),
)
def test_reads_what_numpy_writes(dtype, shape, byte_order, order, version, piece):
    array = noise(dtype.numpy.newbyteorder(byte_order), shape).copy(order)
    assert_holds(parsed(saved(array, version), piece), array)


def test_a_big_endian_fortran_array_of_many_chunks():
    array = np.arange(3 * 700 * 900, dtype=">i4").reshape(3, 700, 900).copy("F")
    assert_holds(parsed(saved(array), 100_003), array)


@pytest.mark.parametrize("dtype", NUMPY_OWN + OTHERS, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1,) * 64], ids=len)
def test_writes_what_numpy_writes(dtype, shape):
    array = noise(dtype.numpy, shape)
    header = npy.header(dtype, shape)
    assert header[10:].rstrip() == saved(array)[10:].partition(b"\n")[0].rstrip()
    assert len(header) % 64 == 0
    assert np.load(io.BytesIO(header + array.tobytes())).tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if row not in NUMPY_OWN], ids=str)
def test_a_dtype_that_numpy_cannot_read_back_is_refused_by_name(dtype):
    with pytest.raises(InvalidArgument, match=dtype.name):
        npy.header(dtype, (2,))


def test_a_header_from_python_2():
    data = framed("{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }\n") + b"\1\0\2\0"
    assert_holds(parsed(data), np.array([[1, 2]], np.int16))


BAD = {
    "empty": (b"", "not in .npy format"),
    "unknown version": (npy.MAGIC + b"\4\0", "version 4.0"),
    "huge header": (npy.MAGIC + b"\2\0\xff\xff\xff\xff", "past the limit"),
    "cut header": (literal()[:-5], "cut short"),
    "code": (framed("print('hello')"), "not a Python literal"),
    "deep nesting": (framed("[" * 4000 + "]" * 4000), "not a Python literal"),
    "long expression": (framed("-" * 9000 + "1"), "not a Python literal"),
    "unhashable key": (framed("{[]: 1}"), "not a Python literal"),
    "not a dict": (framed("[1]"), "is a dict of"),
    "unknown field": (literal(extra=1), "is a dict of"),
    "objects": (saved(np.array([{}], object)), "pickled"),
    "structured": (saved(np.zeros(1, [("a", "f4"), ("b", "O")])), "pickled"),
    "nameless bytes": (saved(np.zeros(1, resolve("bfloat16").numpy)), "bfloat16"),
    "zero time unit": (literal(descr="<M8[s/0]"), "cannot be stored"),
    "order": (literal(fortran_order=1), "fortran_order"),
    "boolean size": (literal(shape=(True,)), "tuple of integers"),
    "fractional size": (literal(shape=(2.0,)), "tuple of integers"),
    "negative size": (literal(shape=(-1,)), "negative"),
    "too many elements": (literal(shape=(1 << 40, 1 << 40)), "overflows"),
    "too many dimensions": (literal(shape=(1,) * 65), "dimensions"),
    "short body": (literal() + bytes(7), "too short"),
    "long body": (literal() + bytes(9), "too long"),
    "short Fortran body": (literal(shape=(2, 2), fortran_order=True) + bytes(15), "too short"),
    "body for an empty array": (literal(shape=(0,)) + bytes(1), "too long"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_refused(data, cause):
    with pytest.raises(InvalidArgument, match=cause) as refusal:
        joined(parsed(data).chunks())
    assert len(str(refusal.value)) < 400


def test_no_room_to_reorder(monkeypatch):
    monkeypatch.setattr(host, "memory_room", lambda: host.Room(0, 0, ""))
    stream = parsed(saved(np.arange(6, dtype="u1").reshape(2, 3).copy("F")))
    with pytest.raises(OutOfMemory, match="Fortran"):
        joined(stream.chunks())
    stream.pour(memory := np.empty(6, "u1"))
    assert memory.tolist() == list(range(6))


@seeded
@given(damaged(saved(np.arange(60, dtype="<i2").reshape(3, 20))))
def test_damage_is_refused_or_read_as_numpy_reads_it(data):
    try:
        stream = parsed(data)
        joined(stream.chunks())
    except InvalidArgument:
        return
    assert_holds(stream, np.load(io.BytesIO(data)))
