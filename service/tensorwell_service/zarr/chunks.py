"""How a tensor is cut into chunks. None is stored: each is copied out when it is asked for.

Note [Stale clients]
    A client keeps the metadata that it opened, asks for a chunk by its position alone, and checks
    nothing of the answer but its length. So at the live address, a chunk's length is made to depend
    on all that the client assumes. Once that has changed, it fails instead of misreading the bytes.
    That is also why `Range` is ignored: a part of a chunk would have the length that was asked for.
"""

import heapq
import math
import zlib
from functools import lru_cache

import numpy as np

from tensorwell_core.dtypes import BUILT_IN, Array, DType
from tensorwell_core.layout import Layout, Shape
from tensorwell_core.limits import KiB, MiB

# Clients spend about a millisecond on each chunk, whatever its size.
_CHUNK_BYTES = MiB
# A row is cut into tiles, so that a reader of one position in every row gets little else.
_FEWEST_TILES = 16
_SMALLEST_TILE_BYTES = 256
_USUAL_TILE_BYTES = 16 * KiB

_MARKS = 251
"""A prime, so that growing any one extent passes every remainder. More would pad chunks more."""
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


def live_shape(layout: Layout, capacity: int) -> Shape:
    """See Note [Stale clients]. The storage's room stands in for the rows, so appends keep it."""
    if not layout.ndim:
        return ()
    dtype, (rows, *row) = layout.dtype, layout.shape
    room = capacity // max(math.prod(row) * dtype.itemsize, 1)
    rows = max(rows, min(room, 1 << (rows - 1).bit_length()))
    chunk = fixed_shape((rows, *row), dtype.itemsize)
    if dtype.itemsize > _USUAL_TILE_BYTES:
        return chunk  # with such elements, padding could take gigabytes
    # Small marks for the numbers' dtypes keep any two of them apart.
    mark = _DTYPE_MARKS.get(dtype.name, zlib.crc32(dtype.name.encode()))
    mark += rows + zlib.crc32(repr(row).encode())
    return _marked(chunk, 1 + mark % (_MARKS - 1))  # zero would need an extent of `_MARKS`


@lru_cache(maxsize=1024)
def _marked(chunk: Shape, mark: int) -> Shape:
    """The smallest shape that holds `chunk`, and whose size leaves that remainder."""
    queue, seen = [(math.prod(chunk), chunk)], {chunk}
    longest = heapq.nlargest(6, range(len(chunk)), key=chunk.__getitem__)
    while queue[0][0] % _MARKS != mark:
        _, shape = heapq.heappop(queue)
        for dim in longest:
            grown = (*shape[:dim], shape[dim] + 1, *shape[dim + 1 :])
            if grown not in seen:
                seen.add(grown)
                heapq.heappush(queue, (math.prod(grown), grown))
    return queue[0][1]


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
