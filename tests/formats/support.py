"""Arrays to streams and back, and damage for the parsers."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tensorwell_core.dtypes import of_numpy
from tensorwell_core.layout import contiguous
from tensorwell_core.stream import Stream

seeded = settings(derandomize=True, deadline=None, max_examples=150)


def pieces(data, size):
    """Chunks in one reused buffer, as a consumer must expect them."""
    buffer = memoryview(bytearray(size))
    for start in range(0, len(data), size):
        piece = data[start : start + size]
        buffer[: len(piece)] = piece
        yield buffer[: len(piece)]


def stream_of(array):
    layout = contiguous(of_numpy(array.dtype), array.shape)
    return Stream(layout, lambda: pieces(array.tobytes(), 4099))


def joined(chunks):
    return b"".join(bytes(chunk) for chunk in chunks)


def assert_holds(stream, array):
    expected = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
    assert (stream.layout.dtype.numpy, stream.layout.shape) == (expected.dtype, expected.shape)
    assert joined(stream.chunks()) == expected.tobytes()


def noise(dtype, shape):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(nbytes), dtype).reshape(shape)


@st.composite
def damaged(draw, data):
    """`data` with a few bytes overwritten, and perhaps cut short."""
    result = bytearray(data)
    byte = st.sampled_from(list(b"0123456789-,[]{}()'\" \0\xff")) | st.integers(0, 255)
    for _ in range(draw(st.integers(1, 3))):
        result[draw(st.integers(0, len(data) - 1))] = draw(byte)
    return bytes(result[: draw(st.none() | st.integers(0, len(data)))])
