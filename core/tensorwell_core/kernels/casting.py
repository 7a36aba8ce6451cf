"""Conversion between dtypes, as PyTorch's unchecked `copy_` does it, one block at a time."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from tensorwell_core.dtypes import BUILT_IN, Array
from tensorwell_core.kernels.blocks import scratch

_FLOAT8 = {row.numpy.type for row in BUILT_IN if row.kind == "float" and row.itemsize == 1}
_NARROW = {np.float16, ml_dtypes.bfloat16, *_FLOAT8}
_NUMPY_COMPLEX = {np.complex64, np.complex128}
_PARTS = {row.numpy.type: f"f{row.itemsize // 2}" for row in BUILT_IN if row.kind == "complex"}
_WORTH_SEVERAL_PASSES = 8192  # elements


def cast(target: Array, source: Array) -> None:
    """Copy with broadcasting. Scratch memory is a small multiple of the source's size."""
    if target.dtype.names is not None:
        _copy_structures(target, source)
    elif target.dtype == source.dtype:
        target[...] = source
    else:
        with np.errstate(all="ignore"):
            _convert(target, source)


def _copy_structures(target: Array, source: Array) -> None:
    """NumPy goes field by field, which is slow and leaves the padding between them as it was."""
    whole = np.dtype((np.void, target.itemsize))
    if target.dtype == source.dtype:
        target.view(whole)[...] = source.view(whole)
    else:  # another byte order
        target.view(whole)[...] = np.zeros((), whole)
        target[...] = source


def _convert(target: Array, source: Array) -> None:
    to, of = target.dtype.type, source.dtype.type
    if to in _NUMPY_COMPLEX and of in _NUMPY_COMPLEX:
        np.copyto(target, source, casting="unsafe")
    elif to in _PARTS:
        real, imaginary = _parts(target)
        new_real, new_imaginary = _parts(source) if of in _PARTS else (source, np.zeros((), "f4"))
        _convert(real, new_real)
        _convert(imaginary, new_imaginary)
    elif of in _PARTS:
        real, imaginary = _parts(source)
        if to is np.bool_:
            np.logical_or(real, imaginary, out=target)
        else:
            _convert(target, real)
    elif to is of and to in _NARROW:  # ml_dtypes' casts ignore the byte order
        np.copyto(_bits(target), _bits(source))
    elif of in _NARROW:
        if (
            target.dtype == np.float32
            and target.flags.c_contiguous
            and target.shape == source.shape
        ):
            _widen(target, source)
        else:
            _convert(target, _as(source, np.float32))
    elif to in _FLOAT8:
        _to_float8(target, _as(source, np.float32))
    elif to is np.float16 and source.size >= _WORTH_SEVERAL_PASSES:
        _to_float16(target, _as(source, np.float32))
    elif to in _NARROW:
        np.copyto(target, _as(source, np.float32), casting="unsafe")
    elif source.dtype.kind == "f" and target.dtype.kind == "u" and target.itemsize < 8:
        # C leaves a negative float's conversion to unsigned undefined; integers wrap.
        np.copyto(target, _as(source, np.int64), casting="unsafe")
    else:
        np.copyto(target, source, casting="unsafe")


def _parts(array: Array) -> tuple[Array, Array]:
    """Views of the real and imaginary parts; `.real` does not know complex32."""
    part = np.dtype(array.dtype.byteorder + _PARTS[array.dtype.type])
    return array.getfield(part), array.getfield(part, part.itemsize)


def _bits(array: Array) -> Array:
    return array.view(f"{array.dtype.byteorder}u{array.itemsize}")


def _widen(target: Array, source: Array) -> None:
    """Narrow floats to contiguous float32."""
    if source.dtype.type is ml_dtypes.bfloat16:
        bits = _bits(target)
        bits[...] = _bits(source)
        bits <<= 16
    else:
        _look_up(target, _every_value(source.dtype), _bits(source))


def _to_float8(target: Array, source: Array) -> None:
    """The upper half decides the rounding, once its last bit says if any lower one is set."""
    bits = _bits(source)
    upper = np.bitwise_and(bits, 0xFFFF, out=_like(source, "upper", np.uint32))
    upper += 0xFFFF
    upper |= bits
    upper >>= 16
    rounded = _like(source, "rounded", np.uint8)
    _look_up(rounded, _float8_roundings(target.dtype), upper)
    _bits(target)[...] = rounded


def _to_float16(target: Array, source: Array) -> None:
    """NumPy converts one value at a time. An addition rounds them all: see `_float16_addends`."""
    tops = np.right_shift(_bits(source), 23, out=_like(source, "indices", np.intp))
    sums = _float16_addends().take(tops, out=_like(source, "sums", np.float32), mode="wrap")
    sums += source
    if np.isnan(sums.max()):
        np.copyto(target, source, casting="unsafe")
    else:
        _bits(target)[...] = _bits(sums)


def _look_up(target: Array, table: Array, keys: Array) -> None:
    indices = _like(keys, "indices", np.intp)
    indices[...] = keys
    table.take(indices, out=target, mode="wrap")  # the default mode would buffer `out`


def _like(array: Array, purpose: str, dtype: type) -> Array:
    return scratch(purpose, np.dtype(dtype), array.size).reshape(array.shape)


def _as(source: Array, dtype: type) -> Array:
    if source.dtype == dtype:
        return source
    converted = _like(source, dtype.__name__, dtype)
    _convert(converted, source)
    return converted


@cache
def _every_value(narrow: np.dtype[Any]) -> Array:
    bits = np.arange(256**narrow.itemsize, dtype=f"u{narrow.itemsize}")
    values: Array = bits.view(narrow.type).astype(np.float32)
    return values


@cache
def _float16_addends() -> Array:
    """For each sign and exponent of a float32, what to add so that the low 16 bits are its float16.

    An addend is 2**13 times as large, so the sum keeps ten bits of the fraction, and its own low
    bits supply the sign and the exponent. It is NaN for what float16 has no exponent for.
    """
    least, greatest = 127 - 14, 127 + 15
    tops = np.arange(512, dtype=np.uint32)
    sign, exponent = tops >> 8, np.maximum(tops & 0xFF, least)
    bits = sign << 31 | (exponent + 13) << 23 | sign << 15 | (exponent - least) << 10
    return np.where(exponent > greatest, np.float32("nan"), bits.view(np.float32))


@cache
def _float8_roundings(float8: np.dtype[Any]) -> Array:
    """The float8 bits for each upper half of a float32, PyTorch's where ml_dtypes' differ."""
    upper = np.arange(1 << 16, dtype=np.uint32)
    values = (upper << 16).view(np.float32)
    if float8.type is ml_dtypes.float8_e8m0fnu:  # drops the sign, and rounds ties up above 2**-127
        magnitude = upper & 0x7FFF
        exponent = np.minimum((magnitude + 0x40) >> 7, 0xFF)
        return np.where(magnitude == 0x40, 0, exponent).astype(np.uint8)
    if float8.type is ml_dtypes.float8_e4m3fn:  # saturates
        values = values.clip(-448, 448)
    table: Array = values.astype(float8).view(np.uint8)
    if float8.type is ml_dtypes.float8_e5m2:
        table[np.isnan(values)] |= 0x7F
    return table
