"""The cells of a heat map, or the pixels of an image, for a slice of a tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.layout import Layout
from tensorwell_core.rules import indexing, literals
from tensorwell_service.dashboard.elements import as_numbers, is_unwritten

_MAP_ROWS, _MAP_COLUMNS = 64, 128
_IMAGE_SIDE = 256
_MAX_CHANNELS = 4
# A matrix of bytes that is smaller or more oblong than this is unlikely to be a grey image.
_GREY_SIDE, _GREY_ASPECT = 16, 4

Positions = Sequence[int]


class Axes(NamedTuple):
    """The dimensions that are drawn. Every other one stays at the slice's first position."""

    rows: int | None
    columns: int | None
    channels: int | None = None


def is_image(layout: Layout) -> bool:
    sizes = list(layout.shape)
    return _is_image(_axes(sizes, layout), sizes, layout)


def picture(array: Array, layout: Layout, index: str) -> dict[str, Any]:
    """`rows`, `columns` and `at` are positions in the tensor, not in the slice."""
    chosen = _positions(layout, _parse(index))
    sizes = [len(positions) for positions in chosen]
    if not all(sizes):
        raise InvalidArgument("this slice has no elements")
    axes = _axes(sizes, layout)
    rows, columns, channels = ([0] if dim is None else chosen[dim] for dim in axes)
    shape = len(rows), len(columns)
    as_image = _is_image(axes, sizes, layout)
    most_rows, most_columns = _fitted(*shape) if as_image else (_MAP_ROWS, _MAP_COLUMNS)
    rows, columns = _spread(rows, most_rows), _spread(columns, most_columns)

    grids = dict(zip(axes, np.ix_(rows, columns, channels), strict=True))
    picked = array[tuple(grids.get(dim, positions[0]) for dim, positions in enumerate(chosen))]
    elements = np.array(picked, array.dtype).reshape(len(rows), len(columns), len(channels))
    numbers = as_numbers(elements, layout.dtype)
    cells = np.array(literals.to_json(numbers), object).reshape(elements.shape)
    if not (as_image and layout.dtype.name == "uint8"):
        cells[is_unwritten(elements, layout.dtype)] = None
    return {
        "is_image": as_image,
        "shape": shape,
        "axes": axes._asdict(),
        "at": [positions[0] for positions in chosen],
        "rows": rows,
        "columns": columns,
        "cells": (cells[..., 0] if axes.channels is None else cells).tolist(),
    }


def _parse(text: str) -> indexing.Index:
    """As in a URL, or with the brackets that Python puts around it."""
    text = text.strip()
    try:
        return indexing.parse(text)
    except InvalidArgument:
        if not (text.startswith("[") and text.endswith("]")):
            raise
        return indexing.parse(text[1:-1])


def _positions(layout: Layout, index: indexing.Index) -> list[Positions]:
    """Those that the index picks along each dimension."""
    indexing.select(layout, index)  # refuses what a read would
    lists = [item for item in index if isinstance(item, np.ndarray)]
    if len(lists) > 1 or any(item.ndim > 1 for item in lists):
        raise InvalidArgument("a slice to draw has at most one list of positions, and a flat one")
    items = [item for item in index if item is not None]
    skipped = layout.ndim - sum(item is not ... for item in items)
    spelled: list[Any] = []
    for item in (*items, ...):
        spelled += [slice(None)] * skipped if item is ... else [item]
    chosen: list[Positions] = []
    for item, size in zip(spelled, layout.shape, strict=False):
        is_slice = isinstance(item, slice)
        chosen.append(range(size)[item] if is_slice else (np.ravel(item) % size).tolist())
    return chosen


def _axes(sizes: list[int], layout: Layout) -> Axes:
    """The last two dimensions, unless the last three look like an image's."""
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    if len(dims) >= 3:
        first, middle, last = dims[-3:]
        for rows, columns, channels in ((first, middle, last), (middle, last, first)):
            if min(sizes[rows], sizes[columns]) > _MAX_CHANNELS >= sizes[channels]:
                has_colour = _are_colours(sizes[channels], layout)
                return Axes(rows, columns, channels if has_colour else None)
    padded: list[int | None] = [None, None, *dims]
    return Axes(padded[-2], padded[-1])


def _are_colours(channels: int, layout: Layout) -> bool:
    if layout.dtype.name == "uint8":
        return channels in (3, 4)
    return channels == 3 and layout.dtype.kind == "float"


def _is_image(axes: Axes, sizes: list[int], layout: Layout) -> bool:
    if axes.rows is None or axes.columns is None:
        return False
    short, long = sorted((sizes[axes.rows], sizes[axes.columns]))
    is_grey = layout.dtype.name == "uint8" and short >= max(_GREY_SIDE, long / _GREY_ASPECT)
    return is_grey or axes.channels is not None


def _fitted(rows: int, columns: int) -> tuple[int, int]:
    longer = max(rows, columns)
    return max(rows * _IMAGE_SIDE // longer, 1), max(columns * _IMAGE_SIDE // longer, 1)


def _spread(positions: Positions, most: int) -> list[int]:
    """Evenly spaced ones, the first and the last among them."""
    count, last = min(len(positions), most), len(positions) - 1
    return [positions[step * last // max(count - 1, 1)] for step in range(count)]
