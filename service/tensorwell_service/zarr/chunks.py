"""How a tensor is cut into chunks. None is stored: each is copied out when it is asked for."""

import math

import numpy as np

from tensorwell_core.dtypes import Array, DType
from tensorwell_core.kernels.blocks import pieces
from tensorwell_core.layout import Shape
from tensorwell_core.limits import KiB, MiB

# Clients spend about a millisecond on each chunk, whatever its size.
_CHUNK_BYTES = MiB
# A chunk is whole however few rows there are so far, so that of a growing tensor is shorter.
_GROWING_CHUNK_BYTES = 256 * KiB
# A row is cut into tiles, so that a reader of one position in every row gets little else.
_FEWEST_TILES = 16
_SMALLEST_TILE_BYTES = 256
_USUAL_TILE_BYTES = 16 * KiB


def fixed_shape(shape: Shape, itemsize: int) -> Shape:
    """The shape of every chunk of one version, also of those that reach past the tensor's end."""
    if not shape:
        return ()
    rows, *tile = (max(size, 1) for size in shape)
    largest = max(_USUAL_TILE_BYTES, _CHUNK_BYTES // rows)
    wanted = min(math.prod(tile) * itemsize // _FEWEST_TILES, largest)
    while math.prod(tile) * itemsize > max(wanted, _SMALLEST_TILE_BYTES, itemsize):
        longest = tile.index(max(tile))
        tile[longest] = pieces(tile[longest], 2)
    most_rows = max(_CHUNK_BYTES // (math.prod(tile) * itemsize), 1)
    return (pieces(rows, pieces(rows, most_rows)), *tile)


def growing_shape(shape: Shape, itemsize: int) -> Shape:
    """For a tensor that may get more rows: it is the same however many there are."""
    if not shape:
        return ()
    row_bytes = max(math.prod(shape[1:]), 1) * itemsize
    tile_bytes = max(row_bytes // _FEWEST_TILES, min(row_bytes, _SMALLEST_TILE_BYTES))
    return fixed_shape((pieces(_GROWING_CHUNK_BYTES, tile_bytes), *shape[1:]), itemsize)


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
