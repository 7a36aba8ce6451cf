"""Single values: from Python or JSON, through PyTorch's range check, to one element's bytes."""

import math
import struct
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensorwell_core import dtypes
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, TensorwellError, quote

Scalar: TypeAlias = bool | int | float | complex

_NON_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_NAN_BYTES = {row.numpy: row.fill for row in dtypes.BUILT_IN if row.kind == "float"}
_PACKINGS = {np.dtype(code): struct.Struct(code) for code in ("<f", "<d")}
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def parse(value: object) -> Scalar:
    """A plain number from a scalar of any library, a tensor of rank 0, or `to_json`'s forms."""
    if type(value) is float:
        return value
    if isinstance(value, dict) and value.keys() == {"real", "imag"}:
        return complex(_part(value["real"]), _part(value["imag"]))
    number = _item(value) if getattr(value, "shape", None) == () else value
    if isinstance(number, bool):
        return number
    if isinstance(number, int):
        _check_width(number)
        return int(number)
    if isinstance(number, float | np.floating):
        return float(number)
    if isinstance(number, complex | np.complexfloating):
        return complex(number)
    if isinstance(number, str) and number in _NON_FINITE:
        return _NON_FINITE[number]
    raise InvalidArgument(f"expected a single number, not {quote(value)}")


def to_json(value: Scalar) -> object:
    """The value in a form that strict JSON can hold."""
    if isinstance(value, complex):
        return {"real": to_json(value.real), "imag": to_json(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def inferred(value: Scalar) -> DType:
    """The dtype that `full` picks for a value."""
    if isinstance(value, bool):
        return dtypes.BOOL
    if isinstance(value, int):
        return dtypes.INT64
    return dtypes.FLOAT32 if isinstance(value, float) else dtypes.COMPLEX64


def encode(value: Scalar, dtype: DType) -> bytes:
    """One element that holds `value`, which must be within the dtype's range before rounding."""
    if isinstance(value, int):
        _check_width(value)
    if dtype.kind == "bool":
        return bool(value).to_bytes(dtype.itemsize, "little")
    if dtype.kind == "opaque":
        if value:
            raise InvalidArgument(f"{dtype} is opaque: it can be filled with 0, not {value}")
        return bytes(dtype.itemsize)
    if dtype.kind == "complex":
        return _float_bytes(value.real, dtype) + _float_bytes(value.imag, dtype)
    if value.imag:
        raise InvalidArgument(f"{value} has an imaginary part, which {dtype} cannot hold")
    if dtype.kind == "float":
        return _float_bytes(value.real, dtype)
    return _integer_bytes(value.real, dtype)


def _item(value: Any) -> object:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "mM":
        return None  # dates and durations would pass for integers
    try:
        return value.item()
    except TensorwellError:
        raise
    except (AttributeError, RuntimeError) as error:
        raise InvalidArgument(f"cannot read a number from {quote(value)}: {error}") from error


def _part(value: object) -> float:
    number = None if isinstance(value, dict) else parse(value)
    if not isinstance(number, int | float):
        raise InvalidArgument(f"the parts of a complex number are real, not {quote(value)}")
    return number


def _check_width(value: int) -> None:
    if not -(1 << 63) <= value < 1 << 64:
        raise InvalidArgument(f"an integer lies in [-2**63, 2**64), and {quote(value)} does not")


def _overflow(value: float, dtype: DType) -> InvalidArgument:
    low, high = _range(dtype)
    return InvalidArgument(f"{value} overflows {dtype}, whose range is [{low}, {high}]")


@cache
def _range(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values, exactly; for a complex dtype, those of one part."""
    if dtype.kind in ("int", "uint"):
        integers = ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
        return int(integers.min), int(integers.max)
    floats = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    return float(floats.min), float(floats.max)


@cache
def _real_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.finfo(dtype.numpy).dtype)  # type: ignore[no-untyped-call]


def _integer_bytes(value: float, dtype: DType) -> bytes:
    low, high = _range(dtype)
    if dtype.kind == "uint" and isinstance(value, int) and -high <= value < 0:
        value += high + 1
    if not low <= value <= high:
        raise _overflow(value, dtype)
    return np.array(int(value), dtype.numpy).tobytes()


def _float_bytes(value: float, dtype: DType) -> bytes:
    real = _real_type(dtype)
    if not math.isfinite(value):
        return _non_finite_bytes(value, dtype)
    if real == _E8M0 and isinstance(value, int) and not value:
        return b"\0"  # it has no zero, yet `zeros` clears its bits
    low, high = _range(dtype)
    if not low <= value <= high:
        raise _overflow(value, dtype)
    if type(value) is float and (packing := _PACKINGS.get(real)):
        return packing.pack(value)
    # PyTorch rounds to float32 on the way to a narrower float, and an integer skips float64.
    rounded = np.array(value).astype(np.float32 if real.itemsize < 4 else real)
    if real == _E8M0:
        return _nearest_exponent(int(rounded.view(np.uint32))).to_bytes(1, "little")
    return rounded.astype(real).tobytes()


def _non_finite_bytes(value: float, dtype: DType) -> bytes:
    real = _real_type(dtype)
    # One NaN per dtype: a NaN's sign depends on the CPU that made it, and JSON drops it.
    if math.isnan(value) and real in _NAN_BYTES:
        return _NAN_BYTES[real]
    element = np.array(value).astype(real)
    if str(float(element)) != str(value):
        raise _overflow(value, dtype)
    return element.tobytes()


def _nearest_exponent(float32_bits: int) -> int:
    """The biased exponent of the nearest power of two. Ties go up; 2**-127 itself is exponent 0."""
    half = 1 << 22
    return (float32_bits + half) >> 23 if float32_bits > half else 0
