"""Random numbers in [0, 1), from which rows are drawn."""

import os
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.random import SFC64, Generator  # now: another thread may fork during a first `sample`

from tensorwell_core.dtypes import Array
from tensorwell_core.kernels.bits import Bits

_UINT64 = np.dtype(np.uint64)
_STOCKED = 4096  # a call of the generator costs as much as several hundred of its numbers


def seeded(seed: int) -> Callable[[int], Array]:
    """Unlike a `Generator`'s, its numbers are the same in every version of NumPy."""
    words = Bits(f"sample {seed}").words
    return lambda count: (words(count, _UINT64) >> 11).view(np.int64) * 2.0**-53


def unseeded(count: int) -> Array:
    stock = _stock(count)
    try:
        return stock.pop()
    except IndexError:
        batches = _generator().random((max(_STOCKED // count, 1), count))
        stock.extend(batches[1:])
        first: Array = batches[0]
        return first


@lru_cache(maxsize=8)
def _stock(count: int) -> list[Array]:
    """Unused arrays of this length."""
    return []


@cache
def _generator() -> Generator:
    return Generator(SFC64())


os.register_at_fork(after_in_child=_generator.cache_clear)
os.register_at_fork(after_in_child=_stock.cache_clear)
