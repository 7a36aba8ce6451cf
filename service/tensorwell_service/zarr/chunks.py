"""How a tensor is cut into chunks. None is stored: each is copied out when it is asked for."""

import math

import numpy as np

from tensorwell_core.dtypes import Array, DType
from tensorwell_core.layout import Layout, Shape
from tensorwell_core.limits import KiB, MiB

# Clients spend about a millisecond on each chunk, whatever its size.
_CHUNK_BYTES = MiB
# A row is cut into tiles, so that a reader of one position in every row gets little else.
_FEWEST_TILES = 16
_SMALLEST_TILE_BYTES = 256
_USUAL_TILE_BYTES = 16 * KiB


def chunk_shape(layout: Layout, *, may_grow: bool) -> Shape:
    """The shape of every chunk, also of those that reach past the tensor's end.

    A client keeps the metadata that it opened, and nothing in a chunk tells its shape. So where
    rows may be appended, their number decides only the first extent: that rarely changes, and
    when it does, the client finds a chunk of another length and fails, instead of misreading it.
    """
    if not layout.ndim:
        return ()
    itemsize = layout.dtype.itemsize
    rows, *tile = (max(size, 1) for size in layout.shape)
    largest = _USUAL_TILE_BYTES if may_grow else max(_USUAL_TILE_BYTES, _CHUNK_BYTES // rows)
    wanted = min(math.prod(tile) * itemsize // _FEWEST_TILES, largest)
    while math.prod(tile) * itemsize > max(wanted, _SMALLEST_TILE_BYTES, itemsize):
        longest = tile.index(max(tile))
        tile[longest] = _pieces(tile[longest], 2)
    tile_bytes = math.prod(tile) * itemsize
    most_rows = max(_CHUNK_BYTES // tile_bytes, 1)
    if not may_grow:
        return (_pieces(rows, _pieces(rows, most_rows)), *tile)
    room = max(1 << (rows - 1).bit_length(), _USUAL_TILE_BYTES // tile_bytes)
    return (min(room, most_rows), *tile)


def region(shape: Shape, chunk: Shape, position: Shape) -> tuple[slice, ...] | None:
    """The elements of the chunk at `position` in the grid, or None if there is no such chunk."""
    if len(position) != len(shape):
        return None
    starts = [at * extent for at, extent in zip(position, chunk, strict=True)]
    if any(start >= size for start, size in zip(starts, shape, strict=True)):
        return None
    return tuple(slice(start, start + extent) for start, extent in zip(starts, chunk, strict=True))


def blank(dtype: DType, chunk: Shape, covered: Shape) -> Array:
    """A chunk to copy into. What lies past the tensor's end reads as never written."""
    whole = np.empty(chunk, dtype.numpy)
    if covered != chunk:
        whole[...] = np.frombuffer(dtype.fill, dtype.numpy)
    return whole


def _pieces(amount: int, size: int) -> int:
    return -(-amount // size)
