"""A caller's rows, ids and priorities, checked and converted before the table is touched.

A value fits a field if it has the field's shape, and converting it changes nothing but the
rounding of a float.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorwell_core import arrays, dtypes
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.layout import Layout
from tensorwell_core.operations.fields import integer, is_literal
from tensorwell_core.rules import literals
from tensorwell_core.table.limits import MAX_PRIORITY
from tensorwell_core.table.spec import Spec

ToArray: TypeAlias = Callable[[Any], Array]
"""Converts an array of another library."""
_Bounds: TypeAlias = tuple[float, float] | tuple[()]

_ALWAYS = ()
_NATIVE_FLOATS = "efdFD"


class Checker:
    """Gives the values of rows in the order of the fields, such that storing them cannot fail."""

    def __init__(self, spec: Spec, to_array: ToArray = np.asarray) -> None:
        self._spec = spec
        self._to_array = to_array
        self._fields = [
            (key, layout.dtype.numpy, layout.shape, _plain_numbers(layout))
            for key, layout in spec.fields.items()
        ]

    def row(self, row: Mapping[str, Any]) -> list[Any]:
        """Arrays and single numbers. This is most of what an `add` costs, hence the shortcuts."""
        if type(row) is not dict or len(row) != len(self._fields):
            row = self._by_field(row)
        values = []
        for key, dtype, shape, numbers in self._fields:
            try:
                value = row[key]
            except KeyError:
                raise self._wrong_keys(row) from None
            kind = type(value)
            if kind is np.ndarray:
                fits = value.dtype == dtype and value.shape == shape
            else:
                bounds = numbers.get(kind)
                fits = bounds is _ALWAYS or (bounds and bounds[0] <= value <= bounds[1])
            values.append(value if fits else self._fitted(key, value, ()))
        return values

    def as_columns(self, values: Sequence[Any]) -> list[Array]:
        """What `row` gave, as `columns` gives one row."""
        pairs = zip(values, self._fields, strict=True)
        return [np.asarray(value, dtype)[None] for value, (_, dtype, _, _) in pairs]

    def columns(self, columns: Mapping[str, Any]) -> list[Array]:
        columns = self._by_field(columns)
        values: list[Array] = []
        for key in self._spec.fields:
            values.append(self._fitted(key, columns[key], values[0].shape[:1] if values else None))
        if len(values[0]) > self._spec.rows:
            raise InvalidArgument(
                f"one call adds at most the table's {self._spec.rows} rows, not {len(values[0])}"
            )
        return values

    def destinations(
        self, out: Mapping[str, Any], count: int, to_array: Callable[[Any], Array | None]
    ) -> list[Array]:
        """The caller's own arrays for `count` rows."""
        out = self._by_field(out)
        found = []
        for key, dtype, shape, _ in self._fields:
            try:
                array = to_array(out[key])
                if array is None:
                    raise InvalidArgument("out has no array for it")
                if (array.dtype, array.shape, array.flags.writeable) != (dtype, (count, *shape), 1):
                    arrays.destination(self._spec.columns(count)[key], array)
            except InvalidArgument as error:
                raise InvalidArgument(f"{quote(key)}: {error}") from None
            found.append(array)
        return found

    def ids(self, ids: Any) -> Array:
        found = self._array(ids)
        if found.ndim > 1 or (found.size and found.dtype.kind not in "iu"):
            raise InvalidArgument(f"ids are a list of integers, not {quote(ids)}")
        self._spec.check_result(found.size)
        return _convert(found.reshape(-1), dtypes.INT64)

    def priorities(self, values: Any, count: int) -> Array:
        """One for each row, or one for all."""
        found = self._array(values)
        if found.shape not in ((), (count,)):
            raise InvalidArgument(
                f"expected one priority or {count}, not an array of shape {found.shape}"
            )
        found = _convert(found, dtypes.FLOAT64)
        for extreme in (found.min(), found.max()) if found.size else ():
            _check_priority(extreme)
        return found

    def priority(self, value: Any) -> float:
        return _check_priority(value if type(value) is float else self.priorities(value, 1).item())

    def _by_field(self, row: object) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise InvalidArgument(f"expected a mapping of field to value, not {quote(row)}")
        found = dict(row.items())
        if found.keys() != self._spec.fields.keys():
            raise self._wrong_keys(found)
        return found

    def _wrong_keys(self, row: Mapping[str, Any]) -> InvalidArgument:
        fields = self._spec.fields
        faults = [f"{quote(key)} is missing" for key in fields if key not in row][:3]
        faults += [f"{quote(key)} is not a field" for key in row if key not in fields][:3]
        return InvalidArgument(f"{', '.join(faults)}: the table has {quote(list(fields))}")

    def _fitted(self, key: str, value: Any, leading: tuple[int, ...] | None) -> Array:
        """`leading` is what comes before the field's shape: None for any number of rows."""
        layout = self._spec.fields[key]
        try:
            array = self._array(value, layout.dtype)
            if leading is None and not array.ndim:
                raise InvalidArgument("expected a value for each row, not a single one")
            shape = (*(array.shape[:1] if leading is None else leading), *layout.shape)
            if array.shape == (0,) == shape[:1]:  # an empty list cannot show its rows' shape
                array = np.empty(shape, layout.dtype.numpy)
            if array.shape != shape:
                raise InvalidArgument(f"expected the shape {shape}, not {array.shape}")
            return _convert(array, layout.dtype)
        except InvalidArgument as error:
            raise InvalidArgument(f"{quote(key)}: {error}") from None

    def _array(self, value: Any, dtype: DType = dtypes.FLOAT64) -> Array:
        if type(value) is np.ndarray:
            return value
        if dtype.kind == "opaque" and not hasattr(value, "__array__"):
            return literals.opaque_array(value, dtype)
        if isinstance(value, np.generic):
            return np.asarray(value)
        if is_literal(value) or isinstance(value, str):
            return literals.widest(value)
        return self._to_array(value)


def parse_count(value: object) -> int:
    if (count := integer(value)) < 1:
        raise InvalidArgument(f"the number of rows is at least 1, not {count}")
    return count


def parse_newer_than(value: object) -> int:
    """Ids count from 0, so any row is newer than none."""
    return -1 if value is None else integer(value)


def _check_priority(value: float) -> float:
    if not 0 <= value <= MAX_PRIORITY:
        raise InvalidArgument(f"a priority lies between 0 and {MAX_PRIORITY:g}, unlike {value}")
    return value


def _plain_numbers(layout: Layout) -> dict[type, _Bounds]:
    """The types of single number that NumPy stores in this field faithfully, and within what."""
    dtype = layout.dtype.numpy
    if layout.shape or layout.dtype.kind == "opaque":
        return {}
    found: dict[type, _Bounds] = {}
    if dtype.kind in "iu":
        found = dict.fromkeys((int, np.int64), (np.iinfo(dtype).min, np.iinfo(dtype).max))
    elif dtype.char in _NATIVE_FLOATS:
        largest = float(np.finfo(dtype).max)
        found = dict.fromkeys((float, np.float64, int), (-largest, largest))
    if found or dtype.kind == "b":
        found |= dict.fromkeys((bool, np.bool_), _ALWAYS)
    return found | {dtype.type: _ALWAYS}


def _convert(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype.numpy:
        return array
    if dtype.kind == "opaque":
        if array.dtype.kind != dtype.numpy.kind:
            raise InvalidArgument(f"{dtype} cannot hold values of {array.dtype}")
        if np.can_cast(array.dtype, dtype.numpy) and array.dtype.kind not in "mM":
            return array.astype(dtype.numpy)
        elements = literals.opaque_array(list(array.reshape(-1)), dtype)
        return elements.reshape(array.shape)
    source = dtypes.of_numpy(array.dtype)
    dtypes.check_cast(source, dtype)
    if source.kind == "complex" and dtype.kind != "complex":
        raise InvalidArgument(f"{dtype} cannot hold complex numbers")
    if dtype.numpy.char in _NATIVE_FLOATS and array.dtype.isbuiltin == 1:
        try:
            return _rounded(array, dtype.numpy)
        except FloatingPointError:
            pass  # what follows finds the value to blame
    with np.errstate(all="ignore"):
        array = array.astype(source.numpy, copy=False)
        converted = array.astype(dtype.numpy)
        if dtype.kind in ("float", "complex"):
            lost = (np.isinf(array) != np.isinf(converted)) | (
                np.isnan(converted) > np.isnan(array)
            )
        else:
            lost = array != converted
    if lost.any():
        raise InvalidArgument(f"{dtype} cannot hold {array[lost].flat[0]}")
    return converted


@np.errstate(all="ignore", over="raise")
def _rounded(array: Array, dtype: np.dtype[Any]) -> Array:
    return array.astype(dtype)
