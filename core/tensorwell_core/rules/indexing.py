"""Indices: their one form in Python, their text in a URL, and what they pick from a layout."""

import json
import re
from itertools import zip_longest
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, InvalidIndex, quote
from tensorwell_core.layout import Layout, Shape, count, strided
from tensorwell_core.limits import MAX_INDEX_ELEMENTS, MAX_INT64, MAX_JSON_BYTES, MAX_RANK
from tensorwell_core.rules import index_values, views

Item: TypeAlias = int | slice | EllipsisType | Array | None
Index: TypeAlias = tuple[Item, ...]

_MAX_ITEMS = 2 * MAX_RANK  # enough to drop every dimension and add as many; NumPy's limit too
_MAX_COMMAS = MAX_INDEX_ELEMENTS + _MAX_ITEMS * MAX_RANK
_WHOLE = slice(None)

_SPACES = re.compile(r" *+")
_ALPHABET = re.compile(r"[-0-9 ,:.\[\]()None]*+")
_INTEGER = re.compile(r"-?[0-9]{1,40}")
_SHAPE = re.compile(r" *+\(([0-9 ,]*+)\)")
_JSON = json.JSONDecoder()


class Selection(NamedTuple):
    """A read of `shape`: the elements of `layout`, indexed in NumPy by `gather` if there is one."""

    layout: Layout
    gather: Index | None
    shape: Shape


def normalize(index: object) -> Index:
    """What a caller put between brackets, as plain integers, slices and int64 arrays."""
    if type(index) is int and abs(index) <= MAX_INT64:
        return (index,)
    given = index if isinstance(index, tuple) else (index,)
    if len(given) > _MAX_ITEMS:
        raise InvalidIndex(f"too many indices: an index has at most {_MAX_ITEMS} items")
    items: list[Item] = []
    room = MAX_INDEX_ELEMENTS
    for item in given:
        if item is None or item is ...:
            items.append(item)
        elif isinstance(item, slice):
            items.append(slice(_bound(item.start), _bound(item.stop), _bound(item.step)))
        elif type(item) is not int and index_values.is_array(item):
            array = index_values.array(item, room)
            room -= array.size
            items.append(array)
        else:
            items.append(index_values.position(item))
    return tuple(items)


def parse(text: str) -> Index:
    """The index that text such as `0:10,::2`, `...,None` or `[1,5,7],:` spells.

    An array of several dimensions is nested lists, or a flat list and a shape: `[0,1,2,3](2,2)`.
    """
    if len(text) > MAX_JSON_BYTES or max(text.count(","), text.count("[")) > _MAX_COMMAS:
        raise InvalidArgument(f"the index is too long; it may hold {MAX_INDEX_ELEMENTS} entries")
    if not _ALPHABET.fullmatch(text):
        raise _malformed(text)
    items: list[object] = []
    at = _after_spaces(text, 0)
    while at < len(text) and len(items) <= _MAX_ITEMS:
        item, at = _scan_array(text, at) if text[at] == "[" else _scan_word(text, at)
        items.append(item)
        at = _after_spaces(text, at)
        if text[at : at + 1] not in (",", ""):
            raise _malformed(text)
        at = _after_spaces(text, at + 1)
    return normalize(tuple(items))


def render(index: Index) -> str:
    """The text that `parse` turns back into `index`."""
    return ",".join(map(_render_item, index))


def basic(layout: Layout, index: Index) -> Layout:
    """The view `x[index]`."""
    if len(index) == 1 and type(index[0]) is int:
        return views.select(layout, 0, index[0])
    dtype, old_shape, old_strides, offset, _, _ = layout
    ndim = len(old_shape)
    skipped = _unindexed(ndim, index)
    shape: list[int] = []
    strides: list[int] = []
    dim = 0
    for item in index:
        if item is ...:
            shape += old_shape[dim : dim + skipped]
            strides += old_strides[dim : dim + skipped]
            dim += skipped
        elif dim > ndim or (dim == ndim and item is not None):
            raise InvalidIndex("too many indices after a second ellipsis")
        elif item is None:
            shape.append(1)
            strides.append(old_shape[dim] * old_strides[dim] if dim < ndim else 1)
        elif isinstance(item, slice):
            start, length, step = _sliced(item, old_shape[dim])
            offset += start * old_strides[dim]
            shape.append(length)
            strides.append(step * old_strides[dim])
            dim += 1
        elif isinstance(item, int):
            offset += views.wrap_index(item, dim, old_shape[dim]) * old_strides[dim]
            dim += 1
        else:
            raise InvalidArgument(
                "an array index picks a copy, not a view; use store.read(name, index) to read it"
            )
    return strided(dtype, (*shape, *old_shape[dim:]), (*strides, *old_strides[dim:]), offset)


def select(layout: Layout, index: Index) -> Selection:
    """What a read of `index` returns. An index with arrays follows NumPy's rules."""
    arrays = [item for item in index if isinstance(item, np.ndarray)]
    if not arrays:
        view = basic(layout, index)
        return Selection(view, None, view.shape)
    if sum(item is ... for item in index) > 1:
        raise InvalidIndex("an index with arrays can have only one ellipsis")
    if len(arrays) >= MAX_RANK:
        raise InvalidIndex(f"an index has at most {MAX_RANK - 1} arrays")
    skipped = _unindexed(layout.ndim, index)
    view = basic(layout, tuple(_window(item) for item in index if item is not None))
    shape: list[int] = []
    picks: list[tuple[int, int]] = []  # each array's or integer's place in `index` and in `shape`
    dim = 0
    for place, item in enumerate(index):
        if item is None:
            shape.append(1)
        elif item is ... or isinstance(item, slice):
            width = skipped if item is ... else 1
            shape += view.shape[dim : dim + width]
            dim += width
        else:
            _check_bounds(item, dim, layout.shape[dim])
            picks.append((place, len(shape)))
            dim += 1
    # The picked dimensions stay where they were if they are neighbours, and go first otherwise.
    together = picks[-1][0] - picks[0][0] == len(picks) - 1
    at = picks[0][1] if together else 0
    result = (*shape[:at], *_broadcast(arrays), *shape[at:], *view.shape[dim:])
    count(result)
    gather = tuple(_WHOLE if isinstance(item, slice) else item for item in index)
    return Selection(view, gather, result)


def _bound(value: object) -> int | None:
    if value is None:
        return None
    bound = index_values.integer(value)
    return bound if abs(bound) <= MAX_INT64 else max(-MAX_INT64, min(bound, MAX_INT64))


def _malformed(text: str) -> InvalidArgument:
    return InvalidArgument(
        f"cannot read {quote(text)} as an index; write integers, slices, None, ... and lists of "
        "integers with commas between, as in 0:10,::2 or [1,5,7],-1"
    )


def _after_spaces(text: str, at: int) -> int:
    spaces = _SPACES.match(text, at)
    return spaces.end() if spaces else at


def _scan_integer(word: str, text: str) -> int:
    if not _INTEGER.fullmatch(word.strip()):
        raise _malformed(text)
    return int(word)


def _scan_word(text: str, at: int) -> tuple[Item, int]:
    end = text.find(",", at)
    if end < 0:
        end = len(text)
    word = text[at:end].strip()
    if word in ("...", "None"):
        return (... if word == "..." else None), end
    if ":" not in word:
        return _scan_integer(word, text), end
    parts = word.split(":", 2)
    return slice(*(_scan_integer(part, text) if part.strip() else None for part in parts)), end


def _scan_array(text: str, at: int) -> tuple[Array, int]:
    try:
        rows, end = _JSON.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        raise _malformed(text) from error
    array = index_values.array(rows, MAX_INDEX_ELEMENTS)
    if sizes := _SHAPE.match(text, end):
        shape = tuple(_scan_integer(size, text) for size in sizes[1].split(",", MAX_RANK))
        return index_values.shaped(array, shape), sizes.end()
    return array, end


def _render_item(item: Item) -> str:
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return ":".join("" if bound is None else str(bound) for bound in bounds).removesuffix(":")
    if isinstance(item, np.ndarray):
        entries = msgspec.json.encode(item.ravel().tolist()).decode()
        return entries if item.ndim == 1 else f"{entries}({','.join(map(str, item.shape))})"
    return "..." if item is ... else str(item)


def _unindexed(ndim: int, index: Index) -> int:
    """How many dimensions the index leaves to an ellipsis."""
    indexed = len([item for item in index if item is not None and item is not ...])
    if indexed > ndim:
        raise InvalidIndex(f"too many indices: {indexed} for a tensor of {ndim} dimensions")
    return ndim - indexed


def _sliced(item: slice, size: int) -> tuple[int, int, int]:
    """The start, length and step of a slice."""
    if item.step is not None and item.step <= 0:
        raise InvalidArgument(f"a slice's step must be positive, not {quote(item.step)}")
    start, stop, step = item.indices(size)
    return start, len(range(start, stop, step)), step


def _window(item: Item) -> Item:
    """The part of an item that a view can apply, leaving arrays and integers to the gather."""
    return item if item is ... or isinstance(item, slice) else _WHOLE


def _check_bounds(item: int | Array, dim: int, size: int) -> None:
    positions = np.asarray(item)
    if positions.size:
        views.wrap_index(int(positions.min()), dim, size)
        views.wrap_index(int(positions.max()), dim, size)


def _broadcast(arrays: list[Array]) -> list[int]:
    """The arrays' common shape. numpy.broadcast_shapes stops at 32 dimensions."""
    shape = []
    for sizes in zip_longest(*(reversed(array.shape) for array in arrays), fillvalue=1):
        larger = set(sizes) - {1}
        if len(larger) > 1:
            shapes = quote([array.shape for array in arrays])
            raise InvalidIndex(f"index arrays of shapes {shapes} do not broadcast together")
        shape.append(larger.pop() if larger else 1)
    return shape[::-1]
