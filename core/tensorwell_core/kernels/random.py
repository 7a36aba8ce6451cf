"""Random fills: each checks its arguments against the dtype, and returns a writer.

See "Note: the same bits everywhere" in bits.py. As in PyTorch, the parts of a complex element are
drawn one by one.
"""

import math
import os
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.kernels import shuffling
from tensorwell_core.kernels.bits import Bits, Spares, key
from tensorwell_core.kernels.copying import Writer, copy
from tensorwell_core.kernels.producing import FLOATS, REALS, SEGMENT, Segment, produce, require
from tensorwell_core.kernels.ziggurat import Normals
from tensorwell_core.limits import MAX_INT64

_CONTINUOUS = FLOATS | {"complex32", "complex64", "complex128"}
_BERNOULLI = REALS | {"bool"}
_INTEGERS = _BERNOULLI | {"uint16", "uint32", "uint64"}
_MIN_INT64 = -MAX_INT64 - 1
_UINT16, _UINT32, _UINT64 = np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)


def draw_seed() -> int:
    """A fresh seed, small enough for every JSON parser."""
    return int.from_bytes(os.urandom(8)) >> 11


def uniform(dtype: DType, seed: int, low: float = 0.0, high: float = 1.0) -> Writer:
    """Values in [low, high), also after rounding. Equal bounds give that value."""
    require("uniform", dtype, _CONTINUOUS)
    name = key("uniform", dtype, seed)
    largest = _range(dtype)[1]
    if not (-largest <= low <= high <= largest and high - low <= largest):
        raise InvalidArgument(
            f"uniform needs low <= high, with both and their distance within ±{largest} for "
            f"{dtype}, not {quote(low)} and {quote(high)}"
        )
    low, high = float(low), float(high)
    lowest, highest = (low, high) if low == high else _inner_floats(dtype, low, high)
    real = _working(dtype)
    digits = np.finfo(real).nmant + 1
    signed, unsigned = np.dtype(f"i{real.itemsize}"), np.dtype(f"u{real.itemsize}")
    unit = (low, high) == (0, 1)

    def write_block(out: Array, bits: Bits) -> None:
        words = bits.words(out.size, unsigned)
        words >>= 8 * real.itemsize - digits
        out[...] = words.view(signed)  # CPUs convert signed integers faster
        out *= 1 / (1 << digits)
        if not unit:
            out *= high - low
            out += low
        if not unit or real != _finfo(dtype).dtype:
            out.clip(lowest, highest, out=out)

    def write(segment: Segment) -> None:
        bits = Bits(_stream(name, segment))
        for out in _real_blocks(segment, dtype):
            write_block(out, bits)

    return lambda target: produce(target, write)


def normal(dtype: DType, seed: int, mean: float = 0.0, std: float = 1.0) -> Writer:
    """Normal values. Each part of a complex one has this mean and half the variance."""
    require("normal", dtype, _CONTINUOUS)
    name = key("normal", dtype, seed)
    if not std >= 0:
        raise InvalidArgument(f"normal needs std >= 0, not {quote(std)}")
    parts = 2 if dtype.kind == "complex" else 1
    shift, scale = float(mean), std / math.sqrt(parts)

    def write(segment: Segment) -> None:
        count = parts * (segment.stop - segment.start)
        normals = Normals(_stream(name, segment), _working(dtype), count)
        for out in _real_blocks(segment, dtype):
            normals.write(out)
            if scale != 1:
                np.multiply(out, scale, out=out)
            if shift:
                np.add(out, shift, out=out)

    return lambda target: produce(target, write)


def integers(dtype: DType, seed: int, low: int | None, high: int | None) -> Writer:
    """Whole values in [low, high); by default from 0 to the last that the dtype counts up to."""
    require("drawing integers", dtype, _INTEGERS)
    name = key("integers", dtype, seed)
    first, last = _integer_bounds(dtype, low, high)
    span = last - first + 1
    # Each value owns `share` words. The words left over, at most one in 64, are drawn again.
    word = _UINT16 if span <= 1 << 8 else _UINT32 if span <= 1 << 26 else _UINT64
    choices = 256**word.itemsize
    share = min(choices // span, choices - 1)
    working = dtypes.INT64.numpy if dtype.kind == "float" else dtype.numpy
    unsigned = np.dtype(f"u{working.itemsize}")
    rounds = dtype.kind == "float" and max(-first, last) > _last_whole(dtype)
    if rounds:
        lowest, highest = map(int, _inner_floats(dtype, first, last + 1))

    def attempt(bits: Bits, count: int) -> Array:
        values = bits.words(count * 8 // word.itemsize, word) // share
        accepted: Array = values[values < span]
        return accepted

    def write(segment: Segment) -> None:
        stream = _stream(name, segment)
        bits, spares = Bits(stream), Spares(stream, attempt)
        for _, out in segment.blocks(working):
            values = bits.words(out.size, word)
            values //= share
            if share * span < choices:
                (unused,) = (values >= span).nonzero()
                if unused.size:
                    values[unused] = spares.take(unused.size)
            wrapping = out.view(unsigned)
            wrapping[...] = values
            if first:
                wrapping += first % 256**unsigned.itemsize
            if rounds:
                out.clip(lowest, highest, out=out)

    return lambda target: produce(target, write)


def bernoulli(dtype: DType, seed: int, p: float) -> Writer:
    """Ones with probability `p`, which is kept to 80 binary places, and otherwise zeros."""
    require("bernoulli", dtype, _BERNOULLI)
    name = key("bernoulli", dtype, seed)
    if not 0 <= p <= 1:
        raise InvalidArgument(f"bernoulli needs p in [0, 1], not {quote(p)}")
    coarse, fine = divmod(int(p * (1 << 80)), 1 << 64)

    def break_ties(bits: Bits, count: int) -> Array:
        return bits.words(count, _UINT64) < fine

    def write(segment: Segment) -> None:
        stream = _stream(name, segment)
        bits, spares = Bits(stream), Spares(stream, break_ties)
        for _, out in segment.blocks(dtypes.BOOL.numpy):
            words = bits.words(out.size, _UINT16)
            np.less(words, coarse, out=out)
            (tied,) = (words == coarse).nonzero()
            if tied.size:
                out[tied] = spares.take(tied.size)

    return lambda target: produce(target, write)


def permutation(dtype: DType, seed: int, n: int) -> Writer:
    """Each of 0 to n - 1 once."""
    require("randperm", dtype, REALS)
    name = key("permutation", dtype, seed)
    most = _last_whole(dtype) + 1
    if not 0 <= n <= most:
        raise InvalidArgument(f"randperm in {dtype} needs n from 0 to {most}, not {quote(n)}")

    def write(target: Array) -> None:
        if n <= shuffling.SORTED_UP_TO:
            copy(target, shuffling.sorted_order(f"{name} {n}", n).reshape(target.shape))
            return
        feistel = shuffling.Feistel(f"{name} {n}", n)

        def write_segment(segment: Segment) -> None:
            for first, out in segment.blocks(dtypes.INT64.numpy):
                feistel.write(out, first)

        produce(target, write_segment)

    return write


def _stream(name: str, segment: Segment) -> str:
    return f"{name} {segment.start // SEGMENT}"


def _real_blocks(segment: Segment, dtype: DType) -> Iterator[Array]:
    real = _working(dtype)
    working = np.dtype(f"c{2 * real.itemsize}") if dtype.kind == "complex" else real
    for _, block in segment.blocks(working):
        yield block.view(real)


def _integer_bounds(dtype: DType, low: int | None, high: int | None) -> tuple[int, int]:
    """The first and last values that may be drawn."""
    least, most = _range(dtype)
    first = low or 0
    if high is not None:
        last = high - 1
    elif first == _MIN_INT64:  # PyTorch's way to ask for all 64 bits
        last = MAX_INT64
    else:
        last = _last_whole(dtype)
    if dtype.kind == "float":
        least, most = max(least, _MIN_INT64), min(most, MAX_INT64)
    if first > last:
        raise InvalidArgument(
            f"low must be less than high, not {quote(first)} >= {quote(last + 1)}"
        )
    if first < least or last > most:
        raise InvalidArgument(
            f"integers from {quote(first)} to {quote(last)} are out of bounds for {dtype}, "
            f"which can draw from {int(least)} to {int(most)}"
        )
    return first, last


@cache
def _finfo(dtype: DType) -> Any:
    """Of one part, if the dtype is complex."""
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def _working(dtype: DType) -> np.dtype[Any]:
    return (dtypes.FLOAT64 if _finfo(dtype).dtype.itemsize == 8 else dtypes.FLOAT32).numpy


@cache
def _range(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values."""
    if dtype.kind == "bool":
        return 0, 1
    if dtype.name in _INTEGERS - FLOATS:
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    largest = float(_finfo(dtype).max)
    return -largest, largest


@cache
def _last_whole(dtype: DType) -> int:
    """The dtype holds every integer from 0 to this one."""
    if dtype.kind == "float":
        return 2 << int(_finfo(dtype).nmant)
    return int(_range(dtype)[1])


@lru_cache(maxsize=64)
def _inner_floats(dtype: DType, low: float, high: float) -> tuple[float, float]:
    """The dtype's lowest and highest values in [low, high)."""
    nearest = np.array([low, high], np.float64).astype(_finfo(dtype).dtype)
    with np.errstate(all="ignore"):
        inwards = np.nextafter(nearest, np.array([np.inf, -np.inf], nearest.dtype))
    lowest = float(nearest[0] if float(nearest[0]) >= low else inwards[0])
    highest = float(nearest[1] if float(nearest[1]) < high else inwards[1])
    if lowest > highest:
        raise InvalidArgument(f"{dtype} has no value in [{low}, {high})")
    return lowest + 0.0, highest + 0.0  # the cache cannot tell -0.0 from 0.0
