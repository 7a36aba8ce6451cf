"""`arange`, `linspace` and `eye`: each checks its arguments and returns a writer."""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.kernels.copying import Writer, fill
from tensorwell_core.kernels.producing import BLOCK, REALS, Segment, produce, require
from tensorwell_core.limits import MAX_ELEMENTS
from tensorwell_core.rules import scalars
from tensorwell_core.rules.scalars import Scalar

_LINSPACE = REALS | {"complex64", "complex128"}


def arange(
    start: Scalar, end: Scalar, step: Scalar, dtype: DType | None
) -> tuple[DType, int, Writer]:
    """The dtype, length and writer of `start + i * step`, up to but without `end`."""
    if dtype is None:
        whole = all(isinstance(value, int) for value in (start, end, step))
        dtype = dtypes.INT64 if whole else dtypes.FLOAT32
    require("arange", dtype, REALS)
    start, end, step = (_real("arange", value) for value in (start, end, step))
    if not (math.isfinite(start) and math.isfinite(end)):
        raise InvalidArgument(f"arange needs finite bounds, not {start} and {end}")
    if not step or math.isnan(step):
        raise InvalidArgument(f"arange needs a step that is neither zero nor NaN, not {step}")
    if end < start if step > 0 else end > start:
        raise InvalidArgument(f"a step of {step} leads from {start} away from {end}")
    if dtype.kind == "float":
        return dtype, *_float_range(start, end, step)
    return dtype, *_integer_range(start, end, step, dtype)


def linspace(start: Scalar, end: Scalar, steps: int, dtype: DType | None) -> tuple[DType, Writer]:
    """The dtype and writer of `steps` evenly spaced values, with both bounds among them."""
    has_complex = isinstance(start, complex) or isinstance(end, complex)
    dtype = dtype or (dtypes.COMPLEX64 if has_complex else dtypes.FLOAT32)
    require("linspace", dtype, _LINSPACE)
    if has_complex and dtype.kind != "complex":
        raise InvalidArgument(f"linspace with a complex bound needs a complex dtype, not {dtype}")
    if not 0 <= steps <= MAX_ELEMENTS:
        raise InvalidArgument(f"linspace takes from 0 to 2**56 steps, not {quote(steps)}")
    if not steps:
        return dtype, lambda target: None
    first = _element(start, dtype)
    if steps == 1:
        return dtype, lambda target: fill(target, first)
    last = _element(end, dtype)
    if dtype.kind in ("int", "uint"):
        return dtype, _integer_line(int(start.real), int(end.real), steps, first + last)

    def write(segment: Segment) -> None:
        working = np.dtype(np.complex128 if dtype.kind == "complex" else np.float64)
        for index, block in segment.blocks(working):
            _interpolate(block.real, index, start.real, end.real, steps)
            if dtype.kind == "complex":
                _interpolate(block.imag, index, start.imag, end.imag, steps)

    return dtype, lambda target: produce(target, write)


def eye(dtype: DType) -> Writer:
    """Ones on the diagonal of a matrix, and cleared bits elsewhere."""
    if dtype.kind == "opaque":
        raise InvalidArgument(f"eye is not available for {dtype}, which has no known 1")
    one = scalars.encode(1, dtype)

    def write(target: Array) -> None:
        fill(target, bytes(dtype.itemsize))
        diagonal = target.diagonal()
        diagonal.flags.writeable = True
        fill(diagonal, one)

    return write


def _real(call: str, value: Scalar) -> float:
    number = scalars.parse(value)
    if number.imag:
        raise InvalidArgument(f"{call} needs real numbers, not {value}")
    return number.real


def _element(value: Scalar, dtype: DType) -> bytes:
    if dtype.kind == "uint" and value.real < 0:  # a fill would wrap it
        raise InvalidArgument(f"{quote(value)} overflows {dtype}, which has no negative values")
    return scalars.encode(value, dtype)


def _length(steps: float | Fraction) -> int:
    if steps > MAX_ELEMENTS:
        raise InvalidArgument("the length of this arange overflows the limit of 2**56 elements")
    return math.ceil(steps)


def _headroom(start: float, end: float) -> int:
    """What to divide by, so that the distance between finite bounds is finite too."""
    return 2 if math.isinf(end - start) else 1


def _float_range(start: float, end: float, step: float) -> tuple[int, Writer]:
    scale = _headroom(start, end)
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        length = _length(Fraction(end - start, step))
    else:
        length = _length((end / scale - start / scale) / step * scale)

    def write(segment: Segment) -> None:
        for index, block in segment.blocks(dtypes.FLOAT64.numpy):
            _line(block, index, start, step / scale, scale)

    return length, lambda target: produce(target, write)


def _integer_range(start: float, end: float, step: float, dtype: DType) -> tuple[int, Writer]:
    if start % 1 or step % 1:  # an infinite step leaves NaN, which is true
        raise InvalidArgument(
            f"arange in {dtype} needs a whole start and step, not {start} and {step}"
        )
    origin, stride = int(start), int(step)
    # Whole values lie short of a fractional end exactly if they lie short of the next whole one.
    bound = math.ceil(end) if stride > 0 else math.floor(end)
    length = _length(-((origin - bound) // stride))
    if length:
        _element(origin, dtype)
        _element(origin + (length - 1) * stride, dtype)
    # Every value fits, so arithmetic that wraps on the way is exact.
    unsigned = np.dtype(f"u{dtype.itemsize}")
    modulus = 256**dtype.itemsize

    def write(target: Array) -> None:
        ramp = np.arange(min(length, BLOCK)).astype(unsigned) * (stride % modulus)

        def write_segment(segment: Segment) -> None:
            for index, block in segment.blocks(unsigned):
                np.add(ramp[: block.size], (origin + index * stride) % modulus, out=block)

        produce(target.view(unsigned), write_segment)

    return length, write


def _integer_line(start: int, end: int, steps: int, both_elements: bytes) -> Writer:
    # Above 2**53, float64 may round a bound outwards, even out of the dtype.
    low, high = sorted((start, end))
    lowest = float(low) if float(low) >= low else math.nextafter(low, math.inf)
    highest = float(high) if float(high) <= high else math.nextafter(high, -math.inf)

    def write(target: Array) -> None:
        ends = np.frombuffer(both_elements, target.dtype)

        def write_segment(segment: Segment) -> None:
            for index, block in segment.blocks(dtypes.FLOAT64.numpy):
                _interpolate(block, index, start, end, steps)
                block.clip(lowest, highest, out=block)

        if lowest <= highest:
            produce(target, write_segment)
        else:  # no float64 lies between the bounds
            fill(target, ends[:1].tobytes())
        target[(0,) * target.ndim], target[(-1,) * target.ndim] = ends

    return write


def _interpolate(block: Array, index: int, start: float, end: float, steps: int) -> None:
    """The first half counts up from `start` and the second down from `end`, to hit both."""
    scale = _headroom(start, end)
    step = (end / scale - start / scale) / (steps - 1)
    split = max(steps // 2 - index, 0)
    _line(block[:split], index, start, step, scale)
    _line(block[split:], index + split - (steps - 1), end, step, scale)


def _line(block: Array, index: int, origin: float, step: float, scale: int) -> None:
    """`origin + i * step * scale` for i from `index`, one rounding at a time."""
    np.add(_ramp()[: block.size], float(index), out=block)
    block *= step
    block += origin / scale
    if scale != 1:
        block *= scale


@cache
def _ramp() -> Array:
    return np.arange(BLOCK, dtype=np.float64)
