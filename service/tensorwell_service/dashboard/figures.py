"""A tensor's statistics and histogram: of all its elements where that is quick, or of a sample."""

from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any

import numpy as np

from tensorwell_core.dtypes import Array, DType
from tensorwell_core.kernels import copying, summary
from tensorwell_core.kernels.summary import Stats
from tensorwell_core.rules import scalars
from tensorwell_service.dashboard.elements import as_numbers, is_unwritten

QUICK_ELEMENTS = 1 << 24
"""Writers wait while the statistics are taken, so more than this are visited only on request."""
SAMPLED_ABOVE = 1 << 18
"""For the histogram, which costs far more for each element."""

# Runs of neighbours touch few pages, which matters most on disk.
_RUNS, _RUN_LENGTH = 2048, 32
_BINS = 48
_BLOCK = 1 << 20


def of(array: Array, dtype: DType, *, exact: bool, has_white: bool) -> dict[str, Any]:
    """Never-written elements are only counted, unless their bits are an image's white."""
    sample = _sample(array)
    visited = array if exact else sample
    stats = summary.stats(visited, dtype)
    if stats.unwritten and dtype.kind in ("int", "uint") and not has_white:
        stats = _without_the_fill(stats, visited, dtype)
    written = sample if has_white else sample[~is_unwritten(sample, dtype)]
    return {
        "exact": visited.size == array.size,
        "has_white": has_white,
        "stats": {field: scalars.to_json(value) for field, value in asdict(stats).items()},
        "histogram": _histogram(as_numbers(written, dtype)),
        "histogram_of": sample.size,
    }


def _sample(array: Array) -> Array:
    if array.size <= SAMPLED_ABOVE:
        return array.flatten()
    array = array.squeeze()  # NumPy takes fewer index arrays than dimensions
    # One run from each equal part, at a random place: a fixed step could hit one column only.
    edges = np.array([part * array.size // _RUNS for part in range(_RUNS + 1)])
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - _RUN_LENGTH, endpoint=True)
    positions = (starts[:, None] + np.arange(_RUN_LENGTH)).reshape(-1)
    return array[np.unravel_index(positions, array.shape)]


def _without_the_fill(stats: Stats, integers: Array, dtype: DType) -> Stats:
    fill = np.frombuffer(dtype.fill, dtype.numpy)[0]
    lows, highs, total = [], [], Fraction()
    for start in range(0, integers.size, _BLOCK):
        block = copying.read(integers, start, start + _BLOCK)
        part = summary.stats(block[block != fill], dtype)
        if part.min is not None and part.max is not None and part.mean is not None:
            lows.append(part.min)
            highs.append(part.max)
            total += Fraction(part.mean) * part.numel
    if not lows:
        return replace(stats, min=None, max=None, mean=None)
    mean = float(total / (stats.numel - stats.unwritten))
    return replace(stats, min=min(lows), max=max(highs), mean=mean)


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
