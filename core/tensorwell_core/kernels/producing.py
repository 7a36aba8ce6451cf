"""The loop under every generator of contents: segments for threads, blocks for the cache."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import parallel
from tensorwell_core.kernels.blocks import pair_up, pieces, scratch
from tensorwell_core.kernels.casting import cast

SEGMENT = 1 << 19
"""Elements per task. Each segment has random streams of its own, so this is part of the bits."""

BLOCK = 1 << 17
"""Elements per NumPy call. It changes only the speed: with fewer, threads queue for the GIL."""


class Segment(NamedTuple):
    """A run of the target's row-major order."""

    target: Array
    start: int
    stop: int

    def blocks(self, working: np.dtype[Any]) -> Iterator[tuple[int, Array]]:
        """Each block's first index, and a flat array to fill before asking for the next."""
        target = self.target
        direct = target.dtype == working and target.flags.c_contiguous
        for first in range(self.start, self.stop, BLOCK):
            length = min(BLOCK, self.stop - first)
            if direct:
                yield first, target.reshape(-1)[first : first + length]
                continue
            block = scratch("block", working, length)
            yield first, block
            for part, values in pair_up(target, first, block):
                cast(part, values)


def produce(target: Array, write: Callable[[Segment], None]) -> None:
    """Have `write` fill every segment of the target."""

    def write_segment(index: int) -> None:
        start = index * SEGMENT
        with np.errstate(all="ignore"):
            write(Segment(target, start, min(start + SEGMENT, target.size)))

    parallel.run(write_segment, pieces(target.size, SEGMENT))


def require(call: str, dtype: DType, supported: frozenset[str]) -> None:
    if dtype.name not in supported:
        names = ", ".join(sorted(supported))
        raise InvalidArgument(f"{call} is not available for {dtype}, only for {names}")


FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
REALS = FLOATS | {"int8", "int16", "int32", "int64", "uint8"}
"""The dtypes that all of PyTorch's arithmetic supports."""
