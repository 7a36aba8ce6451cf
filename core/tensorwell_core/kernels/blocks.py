"""Ways to cut an array into pieces that suit a cache or a thread."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.layout import Shape, packed_strides

Box: TypeAlias = tuple[slice, ...]

_thread = threading.local()


def pieces(total: int, size: int) -> int:
    """How many pieces of `size` cover `total`."""
    return -(-total // size)


class Tiles:
    """A grid of boxes of at most `limit` elements that covers a shape with elements.

    A tile is halved along the dimension that spans the most memory until it is small enough.
    With the default strides, tiles are consecutive runs of the row-major order.
    """

    def __init__(self, shape: Shape, limit: int, strides: Sequence[int] | None = None) -> None:
        steps = strides or packed_strides(shape, reversed(range(len(shape))))
        self.tile = tile = list(shape)
        while math.prod(tile) > limit:
            spans = [
                size * step if size > 1 else -1 for size, step in zip(tile, steps, strict=True)
            ]
            widest = spans.index(max(spans))
            tile[widest] = pieces(tile[widest], 2)
        self.grid = list(map(pieces, shape, tile))
        self.count = math.prod(self.grid)

    def box(self, index: int) -> Box:
        box = []
        for size, count in zip(reversed(self.tile), reversed(self.grid), strict=True):
            index, position = divmod(index, count)
            box.append(slice(position * size, (position + 1) * size))
        return tuple(reversed(box))


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold elements `start` to `stop` of the row-major order, in that order."""
    steps = packed_strides(shape, reversed(range(len(shape))))
    while start < stop:
        box = []
        for size, step in zip(shape, steps, strict=True):
            position = start // step % size
            whole = 0 if start % step else min(size - position, (stop - start) // step)
            box.append(slice(position, position + max(whole, 1)))
            if whole:
                start += whole * step
                break
        yield (*box, *[slice(None)] * (len(shape) - len(box)))


def pair_up(array: Array, start: int, flat: Array) -> Iterator[tuple[Array, Array]]:
    """Matching views of `array`, from element `start` in row-major order, and of all of `flat`."""
    if array.flags.c_contiguous:
        yield array.reshape(-1)[start : start + flat.size], flat
        return
    for box in boxes(array.shape, start, start + flat.size):
        part = array[box]
        yield part, flat[: part.size].reshape(part.shape)
        flat = flat[part.size :]


def memory_order(array: Array) -> list[int]:
    """The dimensions, from the longest stride to the shortest."""
    strides = array.strides
    return sorted(range(array.ndim), key=lambda dim: -abs(strides[dim]))


def scratch(purpose: str, dtype: np.dtype[Any], length: int) -> Array:
    """This thread's array for a purpose. malloc would fault fresh pages in for every block."""
    nbytes = length * dtype.itemsize
    if nbytes <= 4096:
        return np.empty(length, dtype)
    buffers = vars(_thread)
    if len(buffers.get(purpose, ())) < nbytes:
        raw = np.empty(nbytes + 64, np.uint8)
        buffers[purpose] = raw[-raw.ctypes.data % 64 :]  # whole cache lines are faster to store
    return np.ndarray((length,), dtype, buffers[purpose])
