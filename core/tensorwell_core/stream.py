"""Contents that arrive in pieces, from a file or a socket, and are never whole in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.kernels import copying, parallel
from tensorwell_core.layout import Layout
from tensorwell_core.limits import KiB, MiB

T = TypeVar("T")

Chunk: TypeAlias = bytes | memoryview
ReadAt: TypeAlias = Callable[[memoryview, int], None]
"""Fills the memory with the bytes from a position on."""

_PIECE_BYTES = 4 * MiB
_THREADED_BYTES = 256 * KiB  # on less, threads would mostly wait for the GIL


@dataclass(frozen=True, eq=False, slots=True)
class Stream:
    """`chunks()` yields exactly `layout.nbytes` row-major little-endian bytes, or raises.

    A chunk may end inside an element, and is valid only until the next one is asked for.
    Members of a group that are the same `Stream` object are tied.
    """

    layout: Layout
    chunks: Callable[[], Iterator[Chunk]]
    position: int = 0
    """Streams that come from one socket must be read in this order."""
    read_into: Callable[[memoryview], None] | None = None
    """Instead of `chunks()`, where the bytes can go to their place without a copy: all of them."""
    blocks_a_writer: Callable[[], bool] | None = None
    """Where that can be known: whether somebody waits to change what is being read."""
    read_at: ReadAt | None = None
    """Of a regular file, which waits for no sender: any part, on any thread, with no copy."""

    @staticmethod
    def of(array: Array) -> "Stream":
        """The elements of an array, whatever its strides."""
        return Stream(arrays.layout_of(array), partial(copying.chunks, array))

    def pour(self, memory: Array) -> None:
        """Fill exactly `layout.nbytes` contiguous bytes."""
        if self.read_at:
            pour_many([(memory, self)])
        elif self.read_into:
            self.read_into(memory.data)
        else:
            copying.pour(memory, self.chunks())


def pour_many(pairs: Iterable[tuple[Array, Stream]]) -> None:
    """`pour` for each (memory, stream): files on several threads, and the others in order."""
    reads = []
    for memory, stream in pairs:
        if stream.read_at is None:
            stream.pour(memory)
        elif memory.nbytes < _THREADED_BYTES:
            stream.read_at(memory.data, 0)
        else:
            for start in range(0, memory.nbytes, _PIECE_BYTES):
                piece = memory.data[start : start + _PIECE_BYTES]
                reads.append(partial(stream.read_at, piece, start))
    parallel.run(lambda index: reads[index](), len(reads))


def in_reading_order(sources: Mapping[str, T]) -> dict[str, T]:
    """Streams by their `position`. Any other source can be read at any time."""
    return dict(sorted(sources.items(), key=lambda item: getattr(item[1], "position", 0)))
