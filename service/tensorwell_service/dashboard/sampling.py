"""What a tensor looks like, from a number of elements that does not grow with its size."""

from dataclasses import asdict
from typing import Any

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import summary
from tensorwell_core.layout import Layout, Shape, strided
from tensorwell_core.rules import indexing, literals, scalars, views
from tensorwell_core.store.engine import Engine

EXACT_UP_TO = 1 << 18

# Runs of neighbours touch few pages, which matters most on disk.
_RUNS, _RUN_LENGTH = 2048, 32
_BINS = 48
_MAP_ROWS, _MAP_COLUMNS = 64, 128
_MAX_CHANNELS = 4
_WAIT_SECONDS = 2


def preview(engine: Engine, name: str, index: str) -> dict[str, Any]:
    """Statistics and a histogram of the whole tensor, and a heat map of the slice `index`."""
    handle = engine.resolve(name)
    layout, dtype = handle.layout, handle.layout.dtype
    index = index.strip().removeprefix("[").removesuffix("]") or _default_index(layout.shape)
    plane = _as_plane(indexing.basic(layout, indexing.parse(index)))
    rows, columns = _spread(plane.shape[0], _MAP_ROWS), _spread(plane.shape[1], _MAP_COLUMNS)
    cells = _pick(engine, handle.view(plane), (rows[:, None], columns))
    sample = _sample(engine, handle)
    stats = asdict(summary.stats(sample, dtype))
    return {
        "sampled": sample.size < layout.numel,
        "stats": {field: scalars.to_json(value) for field, value in stats.items()},
        "histogram": _histogram(_numbers(sample[~_is_unwritten(sample, dtype)], dtype)),
        "map": {
            "index": index,
            "shape": plane.shape,
            "rows": rows.tolist(),
            "columns": columns.tolist(),
            "cells": _cells(cells, dtype),
        },
    }


def _default_index(shape: Shape) -> str:
    """The last two dimensions that are too long to be an image's channels, or else the longest."""
    shown = sorted(range(len(shape)), key=lambda dim: min(shape[dim], _MAX_CHANNELS + 1))[-2:]
    return ", ".join(":" if dim in shown or not size else "0" for dim, size in enumerate(shape))


def _as_plane(layout: Layout) -> Layout:
    if not layout.numel:
        return strided(layout.dtype, (0, 0), (1, 1))
    layout = indexing.basic(layout, indexing.parse(_default_index(layout.shape)))
    while layout.ndim < 2:
        layout = views.unsqueeze(layout, 0)
    return layout


def _spread(size: int, most: int) -> Array:
    """Evenly spaced positions, the first and the last among them."""
    count = min(size, most)
    return np.array([step * (size - 1) // max(count - 1, 1) for step in range(count)], np.int64)


def _sample(engine: Engine, handle: Handle) -> Array:
    layout = views.squeeze(handle.layout, None)
    if layout.numel <= EXACT_UP_TO:
        return _pick(engine, handle, None).reshape(-1)
    # One run from each equal part, at a random place: a fixed step could hit one column only.
    edges = np.array([part * layout.numel // _RUNS for part in range(_RUNS + 1)])
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - _RUN_LENGTH, endpoint=True)
    positions = (starts[:, None] + np.arange(_RUN_LENGTH)).reshape(-1)
    return _pick(engine, handle.view(layout), np.unravel_index(positions, layout.shape))


def _pick(engine: Engine, handle: Handle, index: indexing.Index | None) -> Array:
    with engine.snapshot(handle, index, _WAIT_SECONDS) as snapshot:
        return snapshot.copy_to(arrays.private(snapshot.layout))


def _is_unwritten(elements: Array, dtype: DType) -> Array:
    """The fill of bool is True, which says nothing."""
    mask: Array = elements.view((np.void, dtype.itemsize)) == np.void(dtype.fill)
    return mask & (dtype.kind != "bool")


def _numbers(elements: Array, dtype: DType) -> Array:
    """As NumPy's own integers or floats. Complex ones give magnitudes, and opaque ones NaN."""
    if dtype.kind == "opaque":
        return np.full(elements.shape, np.nan)
    if elements.dtype.kind in "iu":
        return elements
    with np.errstate(all="ignore"):
        if dtype.kind == "complex":
            return np.abs(elements.astype(np.complex128))
        return elements.astype(np.float64 if dtype.kind == "float" else np.int64)


def _cells(elements: Array, dtype: DType) -> list[list[Any]]:
    """None stands for an element that was never written."""
    cells = np.array(literals.to_json(_numbers(elements, dtype)), object).reshape(elements.shape)
    cells[_is_unwritten(elements, dtype)] = None
    rows: list[list[Any]] = cells.tolist()
    return rows


def _histogram(numbers: Array) -> dict[str, Any] | None:
    """Of the finite ones, in equal bins from `low` to `high`. Few integers get a bin each."""
    numbers = numbers[np.isfinite(numbers)]
    if not numbers.size:
        return None
    low, high = numbers.min().item(), numbers.max().item()
    if numbers.dtype.kind in "iu":
        width = (high - low) // _BINS + 1  # whole, or some bins would hold more values than others
        bins = (numbers.astype(np.uint64) - np.uint64(low % (1 << 64))) // np.uint64(width)
        counts = np.bincount(bins.astype(np.intp))
        return {"low": low, "high": high, "step": width, "counts": counts.tolist()}
    if low == high:
        return {"low": low, "high": high, "step": 0, "counts": [numbers.size]}
    scale = max(-low, high)  # their difference may overflow
    span = high / scale - low / scale
    bins = np.minimum((numbers / scale - low / scale) / span * _BINS, _BINS - 1).astype(np.intp)
    counts = np.bincount(bins, minlength=_BINS)
    return {"low": low, "high": high, "step": span / _BINS * scale, "counts": counts.tolist()}
