"""Contents that arrive in pieces, from a file or a socket, and are never whole in memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout

T = TypeVar("T")

Chunk: TypeAlias = bytes | memoryview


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

    @staticmethod
    def of(array: Array) -> "Stream":
        """The elements of an array, whatever its strides."""
        return Stream(arrays.layout_of(array), partial(copying.chunks, array))

    def pour(self, memory: Array) -> None:
        """Fill exactly `layout.nbytes` contiguous bytes."""
        if self.read_into:
            self.read_into(memory.data)
        else:
            copying.pour(memory, self.chunks())


def in_reading_order(sources: Mapping[str, T]) -> dict[str, T]:
    """Streams by their `position`. Any other source can be read at any time."""
    return dict(sorted(sources.items(), key=lambda item: getattr(item[1], "position", 0)))
