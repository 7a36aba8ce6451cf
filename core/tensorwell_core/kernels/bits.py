"""The source of all randomness.

Note: the same bits everywhere
    A stream is SFC64's raw output, started from a BLAKE2b hash of the seed, the call, the dtype,
    the segment's number and the stream's purpose. NumPy promises that output across versions, and
    nothing that is built on it. So samplers use only integer operations, look-ups and
    + - * / sqrt, which IEEE 754 fixes, and never libm.

    A segment's elements take one word each from its main stream. The k-th element that its word
    cannot settle takes the k-th value from `Spares`. So no value depends on the block size, or on
    how many elements follow it.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.kernels.blocks import pieces


def key(call: str, dtype: DType, seed: int) -> str:
    """What all the streams of one call share."""
    if not 0 <= seed < 1 << 64:
        raise InvalidArgument(f"a seed lies in [0, 2**64), and {quote(seed)} does not")
    return f"{call} {dtype.name} {seed:d}"


class Bits:
    """The stream with this name."""

    def __init__(self, name: str) -> None:
        self._raw = _generator_type()(_HashedName(name)).random_raw

    def words(self, count: int, dtype: np.dtype[Any]) -> Array:
        """The next integers, in an array that the caller may change. Draws whole 64-bit words."""
        raw: Array = self._raw(pieces(count * dtype.itemsize, 8))
        return raw.view(dtype)[:count]


class Spares:
    """The values that a rejection sampler accepts, in order, however they are batched.

    `attempt(bits, count)` makes `count` attempts, each from its own whole words, and returns the
    values of those that succeed. `batch` is a guess at how many attempts will be needed in all.
    """

    def __init__(self, name: str, attempt: Callable[[Bits, int], Array], batch: int = 0) -> None:
        self._name = name
        self._attempt = attempt
        self._batch = batch
        self._bits: Bits | None = None

    def take(self, count: int) -> Array:
        if self._bits is None:
            self._bits = Bits(f"{self._name} spares")
            self._ready = self._attempt(self._bits, max(self._batch, count + 8))
        while len(self._ready) < count:
            more = self._attempt(self._bits, max(self._batch // 4, 2 * count + 8))
            self._ready = np.concatenate([self._ready, more])
        taken, self._ready = self._ready[:count], self._ready[count:]
        return taken


class _HashedName:
    """A seed sequence that is several times quicker to make than NumPy's own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        return np.frombuffer(hashlib.blake2b(self._name.encode()).digest(), dtype, n_words)


@cache
def _generator_type() -> Any:
    from numpy.random import SFC64, bit_generator  # slow, and only random fills need it

    bit_generator.ISeedSequence.register(_HashedName)
    return SFC64
