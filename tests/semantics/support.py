"""The dtypes as PyTorch defines them, and ways to look at a whole storage."""

import numpy as np
import pytest

import tensorwell as tw

FILL_BITS = {
    "bool": 0x01,
    "int8": 0x7F,
    "int16": 0x7FFF,
    "int32": 0x7FFFFFFF,
    "int64": 0x7FFFFFFFFFFFFFFF,
    "uint8": 0xFF,
    "uint16": 0xFFFF,
    "uint32": 0xFFFFFFFF,
    "uint64": 0xFFFFFFFFFFFFFFFF,
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float32": 0x7FC00000,
    "float64": 0x7FF8000000000000,
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7F,
    "float8_e4m3fnuz": 0x80,
    "float8_e5m2fnuz": 0x80,
    "float8_e8m0fnu": 0xFF,
    "complex32": 0x7E00,
    "complex64": 0x7FC00000,
    "complex128": 0x7FF8000000000000,
}
DTYPES = list(FILL_BITS)


def fill_of(dtype):
    return FILL_BITS[dtype].to_bytes(np.dtype(dtype).itemsize, "little")


def layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def raw(tensor):
    """The whole storage, as a tensor of bytes."""
    return tensor.as_strided(0, 1, 0).view("uint8").as_strided(tensor.capacity, 1, 0)


def storage_bytes(tensor):
    return raw(tensor).tobytes()


def refused(cause):
    return pytest.raises(tw.InvalidArgument, match=cause)
