"""Python numbers and nested lists as arrays and back, with the dtypes that PyTorch infers."""

import math
from itertools import chain
from typing import Any

import numpy as np

from tensorwell_core import arrays, dtypes
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.limits import MAX_RANK
from tensorwell_core.rules import scalars

LITERAL = (list, tuple, range, bool, int, float, complex)

_INFERRED = {"f": dtypes.FLOAT32, "c": dtypes.COMPLEX64}


def widest(data: Any) -> Array:
    """The values with nothing rounded away."""
    try:
        # NumPy would make every element as wide as the longest string.
        array = np.asarray(data, object if _has_text(data) else None)
        if array.dtype.kind == "O" or _lost_integers(data, array):
            array = _parsed(np.array(data, dtype=object))
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, InvalidArgument):
            raise
        raise InvalidArgument(f"data must be numbers in lists of equal length: {error}") from error
    dtypes.of_numpy(array.dtype)
    return array


def to_array(data: Any, dtype: DType | None) -> Array:
    """As `torch.tensor(data, dtype)`."""
    array = widest(data)
    inferred = None if hasattr(_first_leaf(data), "dtype") else _INFERRED.get(array.dtype.kind)
    dtype = dtype or inferred or dtypes.of_numpy(array.dtype)
    if dtype.kind in ("int", "uint") and _may_be_rounded(array):
        array = widest(np.vectorize(int, [object])(np.array(data, object)).tolist())
    check_fit(array, dtype)
    result = arrays.private(contiguous(dtype, array.shape))
    copying.copy(result, array)
    return result


def check_fit(array: Array, dtype: DType) -> None:
    """Numbers that a caller wrote out must not wrap, or lose an imaginary part."""
    dtypes.check_cast(dtypes.of_numpy(array.dtype), dtype)
    if array.size and dtype.kind in ("int", "uint", "float") and array.dtype.kind == "c":
        imaginary = array.flat[np.abs(array.imag).argmax()].item()
        if imaginary.imag:
            scalars.encode(imaginary, dtype)
    if array.size and dtype.kind in ("int", "uint"):
        for extreme in (array.real.min(), array.real.max()):
            scalars.encode(scalars.parse(extreme), dtype)


def check_list_size(layout: Layout, limit: int) -> None:
    """Count lists as well as numbers: the shape (2**40, 0) has no elements, yet is not small."""
    items = layout.numel or math.prod(layout.shape[: layout.shape.index(0)])
    if items > limit:
        raise InvalidArgument(
            f"nested lists hold at most {limit} items, not {items}; read an array"
        )


def to_json(array: Array) -> Any:
    if array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all()):
        return array.tolist()
    return _json_values(array.tolist())


def _json_values(values: Any) -> Any:
    if isinstance(values, list):
        return [_json_values(value) for value in values]
    return scalars.to_json(scalars.parse(values))


def _has_text(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_RANK + 1):
        kinds = set(map(type, level))
        if any(issubclass(kind, str | bytes) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = list(chain.from_iterable(row for row in level if isinstance(row, list | tuple)))
    return False


def _first_leaf(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _may_be_rounded(array: Array) -> bool:
    """One float among integers makes floats of them all."""
    return array.dtype == np.float64 and 2**53 <= np.abs(array).max(initial=0) < math.inf


def _lost_integers(data: Any, array: Array) -> bool:
    """NumPy turns a mix of small integers and those past int64 into floats."""
    could_be = array.dtype.kind == "f" and array.size and type(_first_leaf(data)) is int
    return bool(could_be and (array >= 2.0**63).any())


def _parsed(objects: Array) -> Array:
    """From JSON's spellings of numbers, and from integers of any size."""
    values = [scalars.parse(value) for value in objects.reshape(-1)]
    if not all(isinstance(value, int) for value in values):
        return np.array(values, np.result_type(float, *set(map(type, values)))).reshape(
            objects.shape
        )
    try:
        return np.array(values, np.uint64).reshape(objects.shape)
    except OverflowError:
        raise InvalidArgument(f"no 64-bit integer type holds all of {quote(values)}") from None
