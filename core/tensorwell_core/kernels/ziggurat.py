"""Standard normal values, by McFarland's modified ziggurat (2016).

Rectangles of area 1/4096 each are stacked wholly beneath the density. A word's low 12 bits choose
one, and the word as a signed fraction of its width is the value, with no test to pass. The few
choices for which no rectangle fits stand for what the rectangles leave uncovered: the slivers
beside them, the cap and the tail. Those are sampled exactly, by rejection from boxes around them.

See "Note: the same bits everywhere" in bits.py.
"""

import math
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.kernels.bits import Bits, Spares
from tensorwell_core.kernels.blocks import scratch

Real = TypeVar("Real", float, Array)

_CHOICES = 1 << 12
_AREA = math.sqrt(math.pi / 2) / _CHOICES
_FIRST_CORNER = 4.4  # near enough for Newton's method
_TAIL_BOXES, _TAIL_WIDTH = 48, 0.125  # out to 10 sigma, past the reach of 64-bit probabilities
_ELEMENTS_PER_ATTEMPT = 640  # a little generous, so that one batch of spares is mostly enough
_INTP, _UINT64 = np.dtype(np.intp), np.dtype(np.uint64)


class Normals:
    """One segment's values, as float32 or float64. `count` is how many will be asked for."""

    def __init__(self, name: str, dtype: np.dtype[Any], count: int) -> None:
        self._bits = Bits(name)
        self._spares = Spares(name, _attempt_uncovered, count // _ELEMENTS_PER_ATTEMPT)
        self._word = np.dtype(f"i{dtype.itemsize}")
        self._widths = _widths(dtype)

    def write(self, out: Array) -> None:
        words = self._bits.words(out.size, self._word)
        choices = np.bitwise_and(words, _CHOICES - 1, out=scratch("indices", _INTP, out.size))
        self._widths.take(choices, out=out, mode="wrap")  # the default mode would buffer `out`
        (uncovered,) = (out == 0).nonzero()
        np.multiply(out, words, out=out, dtype=out.dtype)
        if uncovered.size:
            out[uncovered] = self._spares.take(uncovered.size)


class _Boxes(NamedTuple):
    """Boxes that cover what the rectangles do not. Box i is chosen by words up to `limits[i]`."""

    limits: Array
    left: Array
    width: Array
    bottom: Array
    height: Array


def _attempt_uncovered(bits: Bits, count: int) -> Array:
    boxes = _boxes()
    words = bits.words(3 * count, _UINT64).reshape(count, 3)
    box = boxes.limits.searchsorted(words[:, 0])
    across, up = (words[:, 1:].T >> 11).view(np.int64) / (1 << 53)
    x = boxes.left[box] + across * boxes.width[box]
    beneath = boxes.bottom[box] + up * boxes.height[box] < _density(x)
    values: Array = np.where(words[:, 1] & 1, -x, x)[beneath]
    return values


def _density(x: Real) -> Real:
    """exp(-x*x/2), to 1e-11 or better: a Padé approximant of its 256th root, squared 8 times."""
    t = x * x / 512
    square = t * t
    even = (square + 180) * square + 1680
    odd = (20 * square + 840) * t
    root: Real = (even - odd) / (even + odd)
    for _ in range(8):
        root = root * root
    return root


@cache
def _corners() -> Array:
    """The rectangles' widths, from the bottom up. Each one's top corner touches the density."""
    corners: list[float] = []
    x, floor = _FIRST_CORNER, 0.0
    while True:
        # Solve x * (density(x) - floor) = area for its larger root.
        change = 1.0
        while abs(change) > 1e-9:  # the error that remains is about the square of this
            density = _density(x)
            slope = density * (1 - x * x) - floor
            if slope >= 0 or x <= 0:  # past the maximum: no further rectangle fits
                return np.array(corners)
            change = (x * (density - floor) - _AREA) / slope
            x -= change
        corners.append(x)
        floor += _AREA / x
        if len(corners) > 16:
            x = 3 * (x - corners[-2]) + corners[-3]


@cache
def _widths(dtype: np.dtype[Any]) -> Array:
    """What each choice multiplies its word by; zero where no rectangle fits."""
    corners = _corners()
    widths = np.zeros(_CHOICES, dtype)
    widths[: len(corners)] = corners / (1 << 8 * dtype.itemsize - 1)
    return widths


@cache
def _boxes() -> _Boxes:
    corners = _corners()
    tail = corners[0] + _TAIL_WIDTH * np.arange(_TAIL_BOXES, 0, -1)
    edges = np.concatenate([tail, corners, [0.0]])  # the smallest areas first, for the sums' sake
    heights = _density(edges)
    bottom = heights[:-1].copy()
    bottom[:_TAIL_BOXES] = 0
    width, height = edges[:-1] - edges[1:], heights[1:] - bottom
    covered = np.add.accumulate(width * height)
    limits = (covered[:-1] / covered[-1] * float(1 << 64)).astype(np.uint64)
    return _Boxes(limits, edges[1:], width, bottom, height)
