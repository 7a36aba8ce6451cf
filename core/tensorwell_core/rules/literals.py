"""Python's and JSON's values, in nested lists, as arrays and back."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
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

_LONG = (np.longdouble, np.clongdouble)
_DOUBLE = (np.dtype(np.float64), np.dtype(np.complex128))
_INFERRED = {"f": dtypes.FLOAT32, "c": dtypes.COMPLEX64}


def widest(data: Any) -> Array:
    """The values with nothing rounded away. A mix that no one dtype can hold is refused."""
    array = _promoted(data)
    if isinstance(data, list | tuple) and may_be_rounded(array):
        check_exact_as_floats(np.array(data, object).flat)
    return array


def may_be_rounded(array: Array) -> bool:
    """One float among integers makes floats of them all, and those skip integers past 2**53."""
    if array.dtype not in _DOUBLE:
        return False
    sizes = np.abs(array.real)
    return bool(((sizes >= 2.0**53) & (sizes <= 2.0**64)).any())


def check_exact_as_floats(values: Iterable[Any]) -> None:
    for value in values:
        number = value.item() if isinstance(value, np.generic | np.ndarray) else value
        if isinstance(number, int) and float(number) != number:
            raise InvalidArgument(
                f"the integer {number} would become {int(float(number))}, since the values beside "
                "it make floats of all; store the integers apart, as a group's members can be, or "
                "convert them to floats first"
            )


def _promoted(data: Any) -> Array:
    """In the one dtype that NumPy finds for them, or for integers in one that holds them all."""
    kinds = _types_in(data)
    has_text = any(issubclass(kind, str | bytes) for kind in kinds)
    try:
        if any(issubclass(kind, np.ndarray) for kind in kinds - {np.ndarray}):
            _map_leaves(check_unmasked, data, list | tuple)
        # NumPy would make every element as wide as the longest string.
        array = np.asarray(data, object if has_text else None)
        if array.dtype.kind == "O" or _lost_integers(kinds, array):
            array = _parsed(np.array(data, dtype=object))
        elif array.dtype.kind in "mM":
            _map_leaves(partial(_check_unit, array.dtype), data, list | tuple)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        if isinstance(error, InvalidArgument) and has_text:
            hint = "text is stored from a NumPy array, or with a dtype such as '<U8'"
            raise InvalidArgument(f"{error}; {hint}") from None
        if isinstance(error, InvalidArgument):
            raise
        raise InvalidArgument(f"data must be numbers in lists of equal length: {error}") from error
    dtypes.of_numpy(array.dtype)
    return array


def _check_unit(finest: np.dtype[Any], time: Any) -> None:
    """NumPy gives a list its finest unit, in which a far date wraps around."""
    if getattr(time, "dtype", finest) != finest:
        opaque_array(time, dtypes.of_numpy(finest))


def check_unmasked(value: Any) -> None:
    """NumPy drops a mask without a word, which makes data of whatever it hid."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidArgument("a tensor has no mask; pass the masked array's filled() values")


def to_array(data: Any, dtype: DType | None) -> Array:
    """As `torch.tensor(data, dtype)`."""
    if dtype is not None and dtype.kind == "opaque":
        return opaque_array(data, dtype)
    array = _promoted(data)
    inferred = None if hasattr(_first_leaf(data), "dtype") else _INFERRED.get(array.dtype.kind)
    dtype = dtype or inferred or dtypes.of_numpy(array.dtype)
    if dtype.kind in ("int", "uint") and may_be_rounded(array) and _is_finite_and_real(array):
        array = widest(np.vectorize(int, [object])(np.array(data, object)).tolist())
    check_fit(array, dtype)
    result = arrays.private(contiguous(dtype, array.shape))
    copying.copy(result, array)
    return result


def opaque_array(data: Any, dtype: DType) -> Array:
    """Dates, strings or structures, as `tolist` or `to_json` gives them. Nothing is cut off."""
    try:
        return _as_numpy(data, dtype.numpy)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidArgument(
            f"{quote(data)} cannot be converted to {dtype}: {str(error)[:300]}"
        ) from None


def _as_numpy(data: Any, numpy: np.dtype[Any]) -> Array:
    if numpy.names is not None:
        return _structures(data, numpy)
    if numpy.kind in "mM":
        return _times(data, numpy)
    if numpy.type in (np.str_, np.bytes_, np.void):
        return _strings(data, numpy)
    if numpy.type in _LONG:
        return np.array(data, numpy)
    return to_array(data, dtypes.of_numpy(numpy))


def _strings(data: Any, numpy: np.dtype[Any]) -> Array:
    is_text = numpy.kind == "U"
    length = numpy.itemsize // 4 if is_text else numpy.itemsize

    def checked(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, str) and not is_text:
            value = value.encode("latin-1")
        if not isinstance(value, str if is_text else bytes) or len(value) > length:
            raise ValueError(f"an element is a string of up to {length} characters")
        return value

    return np.array(_map_leaves(checked, data, list | tuple), numpy)


def _times(data: Any, numpy: np.dtype[Any]) -> Array:
    def checked(value: Any) -> Any:
        if isinstance(value, datetime | timedelta):
            value = _exact_time(value)
        element = np.array(value, numpy)
        if _has_a_unit(value, numpy):
            given = np.array(value, numpy.type)
            is_kept = (element == given) & (element.astype(given.dtype) == given)
            if not np.all(is_kept | np.isnat(given)):
                raise ValueError(f"it would become {element}")
        return element

    return np.array(_map_leaves(checked, data, list | tuple), numpy)


def _has_a_unit(value: Any, numpy: np.dtype[Any]) -> bool:
    """A count is in the dtype's own, and NaT has none, which NumPy is ceasing to allow."""
    if isinstance(value, str):
        return numpy.kind == "M" and value.lower() not in ("", "nat")
    return value is not None and not isinstance(value, int)


def _exact_time(time: datetime | timedelta) -> Any:
    """NumPy takes pandas' times for Python's, which have no nanoseconds, and warns of a zone."""
    if hasattr(time, "to_numpy"):
        exact = time.to_numpy()
        return "NaT" if np.isnat(exact) else exact
    if isinstance(time, datetime) and time.utcoffset() is not None:
        return time.astimezone(UTC).replace(tzinfo=None)
    return time


def _structures(data: Any, numpy: np.dtype[Any]) -> Array:
    """A structure is a tuple or a mapping of its fields, and only lists nest."""
    names = numpy.names or ()

    def field(name: str, record: Any) -> Any:
        if isinstance(record, np.void) and record.dtype == numpy:
            return record[name]
        if isinstance(record, tuple) and len(record) == len(names):
            return record[names.index(name)]
        if isinstance(record, dict) and record.keys() == set(names):
            return record[name]
        raise ValueError(f"an element is a tuple or a mapping of the fields {names}")

    array = np.zeros(np.shape(_map_leaves(lambda record: 0, data)), numpy)
    for name in names if array.size else ():
        values = _as_numpy(_map_leaves(partial(field, name), data), numpy[name].base)
        if values.shape != array[name].shape:
            raise ValueError(f"the field {name!r} has the shape {numpy[name].shape}")
        array[name] = values
    return array


def _map_leaves(function: Callable[[Any], Any], data: Any, nesting: Any = list) -> Any:
    if isinstance(data, nesting):
        return [_map_leaves(function, item, nesting) for item in data]
    return function(data)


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
    """Dates are ISO 8601, durations count their unit, and bytes are Latin-1 text."""
    if (names := array.dtype.names) is not None:
        fields = [to_json(array[name]) for name in names]
        return _zipped(names, fields, array.ndim)
    if array.dtype.kind == "M":
        return np.asarray(np.datetime_as_string(array)).tolist()
    if array.dtype.kind == "m":
        return np.where(np.isnat(array), "NaT", array.view(np.int64).astype(object)).tolist()
    if array.dtype.type in _LONG:
        return array.astype(str).tolist()
    if array.dtype.kind == "U":
        if np.ascontiguousarray(array).view(np.uint32).max(initial=0) > sys.maxunicode:
            raise InvalidArgument(f"the bytes of this {array.dtype} tensor are not text")
        return array.tolist()
    if array.dtype.type in (np.bytes_, np.void):
        return _map_leaves(lambda value: value.decode("latin-1"), array.tolist())
    if array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all()):
        return array.tolist()
    return _json_values(array.tolist())


def _zipped(names: tuple[str, ...], fields: Sequence[Any], depth: int) -> Any:
    """From nested lists for each field, to nested lists of objects."""
    if not depth:
        return dict(zip(names, fields, strict=True))
    return [_zipped(names, row, depth - 1) for row in zip(*fields, strict=True)]


def _json_values(values: Any) -> Any:
    if isinstance(values, list):
        return [_json_values(value) for value in values]
    return scalars.to_json(scalars.parse(values))


def _types_in(data: Any) -> set[type]:
    found: set[type] = set()
    level = [data]
    for _ in range(MAX_RANK + 1):
        kinds = set(map(type, level))
        found |= kinds
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = list(chain.from_iterable(row for row in level if isinstance(row, list | tuple)))
    return found


def _first_leaf(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _is_finite_and_real(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isfinite(array).all())


def _lost_integers(kinds: set[type], array: Array) -> bool:
    """NumPy makes floats of signed integers beside unsigned ones, or beside those past int64."""
    are_integers = all(issubclass(kind, int | np.integer | list | tuple) for kind in kinds)
    return are_integers and may_be_rounded(array)


def _parsed(objects: Array) -> Array:
    """From JSON's spellings of numbers, and from integers of any size."""
    values = [scalars.parse(value) for value in objects.reshape(-1)]
    if not all(isinstance(value, int) for value in values):
        return np.array(values, np.result_type(float, *set(map(type, values)))).reshape(
            objects.shape
        )
    for dtype in (np.int64, np.uint64):
        with suppress(OverflowError):
            return np.array(values, dtype).reshape(objects.shape)
    raise InvalidArgument(f"no 64-bit integer type holds all of {quote(values)}")
