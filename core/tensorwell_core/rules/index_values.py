"""The integers and integer arrays inside an index, from whatever a caller holds them in."""

import math
import operator
from itertools import chain
from typing import Any

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, InvalidIndex, TensorwellError, quote
from tensorwell_core.limits import MAX_INDEX_ELEMENTS, MAX_INT64, MAX_RANK

_NO_MASKS = "booleans and masks cannot be an index; pass positions, as numpy.nonzero gives them"


def is_array(item: object) -> bool:
    return isinstance(item, list | tuple | range) or bool(getattr(item, "ndim", 0))


def integer(item: Any) -> int:
    if type(item) is int:
        return item
    if isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith("bool"):
        raise InvalidIndex(_NO_MASKS)
    try:
        return operator.index(item)
    except TensorwellError:
        raise
    except (TypeError, RuntimeError) as error:
        raise InvalidIndex(
            f"an index is made of integers, slices, None, ... and integer arrays, not {quote(item)}"
        ) from error


def position(item: object) -> int:
    """An integer that some tensor could be long enough for."""
    value = integer(item)
    if abs(value) > MAX_INT64:
        raise InvalidIndex(f"index {quote(value)} is out of range for any tensor")
    return value


def array(item: Any, room: int) -> Array:
    """A private int64 array. More than `room` entries are refused before any is copied."""
    if isinstance(item, list | tuple | range):
        return _from_rows(item, room)
    _check_room(math.prod(item.shape), room)
    try:
        values = np.asarray(item)
    except TensorwellError:
        raise
    except (TypeError, RuntimeError) as error:
        raise InvalidIndex(f"cannot read an index array as integers: {error}") from error
    if values.dtype.kind == "b":
        raise InvalidIndex(_NO_MASKS)
    if values.dtype.kind not in "iu":
        raise InvalidIndex(f"an index array holds integers, not {values.dtype}")
    if values.dtype.kind == "u":
        position(values.max(initial=0))
    return shaped(values, values.shape)


def shaped(values: Array, shape: tuple[int, ...]) -> Array:
    try:
        return values.astype(np.int64).reshape(shape)
    except ValueError as error:
        raise InvalidArgument(f"an index array cannot have shape {quote(shape)}") from error


def _from_rows(rows: object, room: int) -> Array:
    """Flatten a level at a time, since lists that repeat a row can be far larger than they look."""
    shape: list[int] = []
    level: list[Any] = [rows]
    while level and is_array(level[0]):
        if len(shape) == MAX_RANK:
            raise InvalidArgument(f"an index array has at most {MAX_RANK} dimensions")
        length = _common_length(level)
        _check_room(length * len(level), room)
        shape.append(length)
        level = list(chain.from_iterable(level))
    if set(map(type, level)) != {int}:
        level = [integer(item) for item in level]
    try:
        return np.array(level, np.int64).reshape(shape)
    except OverflowError as error:
        raise InvalidIndex("an entry of an index array is out of range for any tensor") from error


def _common_length(rows: list[Any]) -> int:
    try:
        lengths = {len(row) if is_array(row) else -1 for row in rows}
    except OverflowError:  # a range too long for len()
        return MAX_INT64
    if len(lengths) > 1:
        raise InvalidIndex("the rows of an index array must have equal lengths")
    return lengths.pop()


def _check_room(entries: int, room: int) -> None:
    if entries > room:
        raise InvalidArgument(f"the arrays of an index hold at most {MAX_INDEX_ELEMENTS} entries")
