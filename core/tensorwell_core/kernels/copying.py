"""Copies, fills and byte streams, on several threads when they are large."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tensorwell_core.dtypes import Array, is_little_endian
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import parallel
from tensorwell_core.kernels.blocks import Tiles, memory_order, pair_up, pieces, scratch
from tensorwell_core.kernels.casting import cast
from tensorwell_core.kernels.selection import Selection
from tensorwell_core.layout import Shape
from tensorwell_core.limits import GiB, KiB, MiB

Writer: TypeAlias = Callable[[Array], None]
"""Fills an array in logical row-major order, whatever its strides."""

_SMALL = 1 << 15  # elements that are not worth a plan
_TILE_BYTES = MiB  # of a strided or converting task
_THREADED_BYTES = 8 * MiB  # of plain copying; below this, waking a helper costs more than it saves
_SC_LEVEL3_CACHE_SIZE = 194
_CHUNK_BYTES = 4 * MiB
_SHORT_ROW = 4
_CACHE_LINE = 64
_ALIASING_STRIDE = 512  # lines a multiple of this apart compete for a few of the cache's sets


def copy(target: Array, source: Array) -> None:
    """Broadcast and cast as PyTorch's unchecked `copy_` does. The arrays must not overlap."""
    if target.size <= _SMALL:
        cast(target, source)
    else:
        parallel.run(*_plan(target, source))


def copy_many(pairs: Sequence[tuple[Array, Array]]) -> None:
    """`copy` for each (target, source), with the threads shared among the small ones."""
    batches: list[list[tuple[Array, Array]]] = [[]]
    filled = 0
    for pair in pairs:
        nbytes = pair[0].nbytes
        if nbytes < 32 * KiB or nbytes >= _THREADED_BYTES:  # all GIL, or enough for all threads
            copy(*pair)
            continue
        if filled >= 2 * MiB:
            batches.append([])
            filled = 0
        batches[-1].append(pair)
        filled += nbytes

    def copy_batch(index: int) -> None:
        for pair in batches[index]:
            _copy_alone(*pair)

    parallel.run(copy_batch, len(batches))


def fill(target: Array, element: bytes) -> None:
    """Give every element exactly these bits. The target may overlap itself."""
    if len(element) in (1, 2, 4, 8):
        value = np.frombuffer(element, f"u{len(element)}")
    else:
        value = np.frombuffer(element, "c16" if len(element) == 16 else f"V{len(element)}")
    target = target.view(value.dtype)
    if target.size <= _SMALL:
        target[...] = value.reshape(())
        return
    unexpanded = tuple(slice(None if stride else 1) for stride in target.strides)
    target = target[unexpanded].transpose(memory_order(target))
    if not target.flags.c_contiguous:
        copy(target, value)
        return
    flat = target.reshape(-1)
    if len(set(element)) == 1:  # NumPy fills bytes with memset
        flat, value = flat.view(np.uint8), value.view(np.uint8)[:1]
    # memcpy from a row in the cache uses wider stores than NumPy's loop does.
    row_length = pieces(min(pieces(flat.nbytes, 16), 256 * KiB), flat.itemsize)
    row = value if flat.itemsize == 1 else np.full(row_length, value)
    rows = flat[: flat.size - flat.size % row.size].reshape(-1, row.size)
    flat[rows.size :] = value
    step, count = _shares(len(rows), rows.nbytes)
    parallel.run(lambda index: cast(rows[index * step : (index + 1) * step], row), count)


def chunks(array: Array, size: int = _CHUNK_BYTES) -> Iterator[memoryview]:
    """Row-major little-endian bytes: views of a contiguous array, otherwise fresh buffers."""
    step = max(size // array.itemsize, 1)
    for start in range(0, array.size, step):
        yield _bytes_of(read(array, start, start + step)).data


def read(array: Array, start: int, stop: int) -> Array:
    """A slice of the flattened array, contiguous and little-endian; a view where that can be."""
    if array.flags.c_contiguous and is_little_endian(array.dtype):
        return array.reshape(-1)[start:stop]
    flat = np.empty(min(stop, array.size) - start, array.dtype.newbyteorder("="))
    for source, target in pair_up(array, start, flat):
        copy(target, source)
    return flat


def gather(target: Array, array: Array, gather: tuple[Any, ...]) -> None:
    """`copy(target, array[gather])` for an index within bounds, with no whole temporary."""
    if target.size <= _SMALL:
        if target.size:
            cast(target, np.asarray(array[gather]))
        return
    selection = Selection(array, gather)
    tiles = Tiles(target.shape, _tile_size(target, array))

    def gather_tile(index: int) -> None:
        box = tiles.box(index)
        selection.copy_to(target[box], box)

    parallel.run(gather_tile, tiles.count)


def scatter(array: Array, gather: tuple[Any, ...], source: Array) -> None:
    """`array[gather] = source`, cast as `copy` does. Of a repeated position, the last counts."""
    # NumPy visits its operands in the order of their memory, so all of them must be row-major.
    if source.dtype != array.dtype or not source.flags.c_contiguous:
        source, given = np.empty(source.shape, array.dtype), source
        copy(source, given)
    index = tuple(
        np.ascontiguousarray(item) if isinstance(item, np.ndarray) else item for item in gather
    )
    array[index] = source


def gather_chunks(array: Array, gather: tuple[Any, ...], shape: Shape) -> Iterator[memoryview]:
    """`chunks(array[gather])`, given the result's shape, with no whole temporary."""
    if math.prod(shape) <= _SMALL:
        if math.prod(shape):
            yield from chunks(np.asarray(array[gather]))
        return
    selection = Selection(array, gather)
    tiles = Tiles(shape, 2 * _tile_size(array, array))
    for index in range(tiles.count):
        yield from chunks(selection.read(tiles.box(index)))


def pour(target: Array, chunks: Iterable[bytes | memoryview]) -> None:
    """Fill a C-contiguous array from chunks of bytes, which may end inside an element."""
    flat = _bytes_of(target)
    filled = 0
    for chunk in chunks:
        source = np.frombuffer(chunk, np.uint8)
        start, filled = filled, filled + source.size
        if filled > flat.size:
            raise InvalidArgument(f"expected {flat.size} bytes of data, but got {filled} or more")
        copy(flat[start:filled], source)
    if filled < flat.size:
        raise InvalidArgument(f"expected {flat.size} bytes of data, but got only {filled}")


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1, copy=False).view(np.uint8)


def _copy_alone(target: Array, source: Array) -> None:
    if target.size <= _SMALL or _is_memcpy(target, source):
        cast(target, source)
        return
    task, count = _plan(target, source)
    for index in range(count):
        task(index)


def _is_memcpy(target: Array, source: Array) -> bool:
    alike = target.dtype == source.dtype and target.shape == source.shape
    return alike and target.flags.c_contiguous and source.flags.c_contiguous


def _tile_size(target: Array, source: Array) -> int:
    """In elements. Narrow ones count for more, since indices and conversions need scratch."""
    least = 4 if target.dtype == source.dtype else 8
    return max(_TILE_BYTES // max(target.itemsize, source.itemsize, least), 1)


def _shares(length: int, nbytes: int) -> tuple[int, int]:
    """The length and number of tasks for plain memory traffic."""
    if nbytes < _THREADED_BYTES:
        return max(length, 1), 1
    # Enough shares to make up for a late helper, but long ones, on which memset is faster.
    count = max(min(nbytes // (4 * MiB), 4 * parallel.thread_count()), nbytes // (32 * MiB))
    step = pieces(length, count)
    return step, pieces(length, step)


def _memcpy_shares(nbytes: int) -> tuple[int, int]:
    """A copy that bypasses the cache is twice as fast, and so worth an uneven share."""
    if nbytes >= _THREADED_BYTES and 0 < (streamed := _streamed_bytes()) <= nbytes:
        even = min(pieces(nbytes, parallel.thread_count()), GiB)
        if streamed <= 2 * even:
            step = max(streamed, even)
            return step, pieces(nbytes, step)
    return _shares(nbytes, nbytes)


@cache
def _streamed_bytes() -> int:
    """glibc's memcpy bypasses the cache past three quarters of its last level, at the latest."""
    if "CS_GNU_LIBC_VERSION" not in getattr(os, "confstr_names", ()):
        return 0
    level_3 = os.sysconf(_SC_LEVEL3_CACHE_SIZE)
    return level_3 * 3 // 4 + MiB if level_3 > 0 else 0


def _plan(target: Array, source: Array) -> tuple[Callable[[int], None], int]:
    """A copy as independent tasks, and their number."""
    if not _is_memcpy(target, source):
        order = memory_order(target)
        source = np.broadcast_to(source, target.shape).transpose(order).squeeze()
        target = target.transpose(order).squeeze()
    if _is_memcpy(target, source):
        into, out_of = _bytes_of(target), _bytes_of(source)
        step, count = _memcpy_shares(into.size)

        def copy_share(index: int) -> None:
            share = slice(index * step, (index + 1) * step)
            into[share] = out_of[share]

        return copy_share, count

    # The shorter of each pair of strides makes the tiles of a transpose square.
    written = [abs(stride) // target.itemsize for stride in target.strides]
    fetched = [abs(stride) // source.itemsize for stride in source.strides]
    nearest = [min(one, other or one) for one, other in zip(written, fetched, strict=True)]
    tiles = Tiles(target.shape, _tile_size(target, source), nearest)

    def copy_tile(index: int) -> None:
        box = tiles.box(index)
        move(target[box], source[box])

    move = _mover(target, source)
    return copy_tile, tiles.count


def _mover(target: Array, source: Array) -> Callable[[Array, Array], None]:
    """How to copy a tile. NumPy's inner loop runs along the target's last dimension."""
    if target.shape[-1] <= _SHORT_ROW and not (
        target.flags.c_contiguous and source.flags.c_contiguous
    ):
        return _by_columns
    along = abs(source.strides[-1])
    transposes = any(0 < abs(stride) < along for stride in source.strides)
    if transposes and not along % _ALIASING_STRIDE:
        return _through_padding
    return cast


def _by_columns(target: Array, source: Array) -> None:
    """A few long loops instead of many short ones."""
    for column in range(target.shape[-1]):
        cast(target[..., column], source[..., column])


def _through_padding(target: Array, source: Array) -> None:
    """Read the source in its own order, into rows that do not evict each other from the cache."""
    strides = [0] * source.ndim
    nbytes = source.itemsize
    for dim in reversed(memory_order(source)):
        strides[dim] = nbytes if nbytes % _ALIASING_STRIDE else nbytes + _CACHE_LINE
        nbytes = strides[dim] * source.shape[dim]
    buffer = scratch("padded", np.dtype(np.uint8), nbytes)
    padded: Array = np.ndarray(source.shape, source.dtype, buffer, strides=strides)
    padded[...] = source
    cast(target, padded)
