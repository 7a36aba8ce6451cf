"""How a tensor is cut into chunks. None is stored: each is copied out when it is asked for.

Note [Stale clients]
    A client keeps the metadata that it opened, asks for a chunk by its position alone, and checks
    nothing of the answer but its length. So at the live address, a chunk's length is made to depend
    on the dtype and the shape of a row. Once they change, it fails instead of misreading the bytes.
    That is also why `Range` is ignored: a part of a chunk would have the length that was asked for.
"""

import math
import zlib

import numpy as np

from tensorwell_core.dtypes import BUILT_IN, Array, DType
from tensorwell_core.layout import Layout, Shape
from tensorwell_core.limits import KiB, MiB

# Clients spend about a millisecond on each chunk, whatever its size.
_CHUNK_BYTES = MiB
# A live chunk is whole however few rows there are so far, so it is shorter.
_LIVE_CHUNK_BYTES = 256 * KiB
# A row is cut into tiles, so that a reader of one position in every row gets little else.
_FEWEST_TILES = 16
_SMALLEST_TILE_BYTES = 256
_USUAL_TILE_BYTES = 16 * KiB

_MARKS = 256
# Neighbouring marks keep the dtypes of one size apart more surely than a hash would.
_DTYPE_MARKS = {dtype.name: mark for mark, dtype in enumerate(BUILT_IN)}


def fixed_shape(shape: Shape, itemsize: int) -> Shape:
    """The shape of every chunk of one version, also of those that reach past the tensor's end."""
    if not shape:
        return ()
    rows, *tile = (max(size, 1) for size in shape)
    largest = max(_USUAL_TILE_BYTES, _CHUNK_BYTES // rows)
    wanted = min(math.prod(tile) * itemsize // _FEWEST_TILES, largest)
    while math.prod(tile) * itemsize > max(wanted, _SMALLEST_TILE_BYTES, itemsize):
        longest = tile.index(max(tile))
        tile[longest] = _pieces(tile[longest], 2)
    most_rows = max(_CHUNK_BYTES // (math.prod(tile) * itemsize), 1)
    return (_pieces(rows, _pieces(rows, most_rows)), *tile)


def live_shape(layout: Layout, *, frozen: bool) -> Shape:
    """See Note [Stale clients]. Only a frozen tensor's rows count: any other may get more."""
    if not layout.ndim:
        return ()
    dtype, (rows, *row) = layout.dtype, layout.shape
    row_bytes = max(math.prod(row), 1) * dtype.itemsize
    tile_bytes = max(row_bytes // _FEWEST_TILES, min(row_bytes, _SMALLEST_TILE_BYTES))
    run, *tile = fixed_shape((_pieces(_LIVE_CHUNK_BYTES, tile_bytes), *row), dtype.itemsize)

    assumed = zlib.crc32(repr(layout.shape if frozen else row).encode())
    mark = (assumed + _DTYPE_MARKS.get(dtype.name, zlib.crc32(dtype.name.encode()))) % _MARKS
    # A longer run pads only the last rows. Wider tiles pad every row, so they take what is left.
    mark, more_rows = divmod(mark, run)
    for dim, extent in enumerate(tile):
        mark, more = divmod(mark, 1 + extent // 8)
        tile[dim] += more
    return (more_rows + (min(run, max(rows, 1)) if frozen else run), *tile)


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
