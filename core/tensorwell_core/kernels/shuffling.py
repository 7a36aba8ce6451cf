"""Random permutations in bounded memory. See "Note: the same bits everywhere" in bits.py."""

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.kernels.bits import Bits
from tensorwell_core.kernels.blocks import pieces, scratch

SORTED_UP_TO = 1 << 16

_ROUND_PAIRS = 4
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def sorted_order(name: str, n: int) -> Array:
    """The order of n random keys. Each holds its index in its low bits, so that none are tied."""
    keys = Bits(name).words(n, _INT64)
    keys &= -SORTED_UP_TO
    keys |= np.arange(n)
    keys.sort()
    keys &= SORTED_UP_TO - 1
    return keys


class Feistel:
    """A permutation of range(n) that can be read anywhere, from tables of about sqrt(n) entries.

    An index is a row and a column in a grid of at least n cells. Eight rounds take turns to move
    it within its row and within its column, each by an amount from a random table. An index that
    lands past n goes round again.
    """

    def __init__(self, name: str, n: int) -> None:
        self._n = n
        self._column_bits = n.bit_length() // 2
        columns = 1 << self._column_bits
        # With an odd number of rows, every round would be an even permutation.
        self._rows = rows = 2 * pieces(n, 2 * columns)
        bits = Bits(name)
        self._rounds = [
            (_below(bits, columns, rows), _below(bits, rows, columns)) for _ in range(_ROUND_PAIRS)
        ]

    def write(self, out: Array, first: int) -> None:
        """The images of the indices from `first`, as int64."""
        out[...] = np.arange(first, first + out.size)
        self._shuffle(out)
        (outside,) = (out >= self._n).nonzero()
        while outside.size:
            again = out[outside]
            self._shuffle(again)
            out[outside] = again
            outside = outside[again >= self._n]

    def _shuffle(self, cells: Array) -> None:
        row = np.right_shift(cells, self._column_bits, out=scratch("row", _INT64, cells.size))
        column = np.bitwise_and(cells, (1 << self._column_bits) - 1, out=cells)
        move = scratch("move", _INT64, cells.size)
        for across, down in self._rounds:
            column ^= across.take(row, out=move, mode="wrap")
            row += down.take(column, out=move, mode="wrap")
            # Modulo without a division: as unsigned, a negative difference is huge.
            np.subtract(row, self._rows, out=move)
            np.minimum(row.view(_UINT64), move.view(_UINT64), out=row.view(_UINT64))
        row <<= self._column_bits
        cells |= row


def _below(bits: Bits, bound: int, count: int) -> Array:
    # A bias of bound / 2**64 in the moves favours no cell: each is the same shift for all of them.
    return (bits.words(count, _UINT64) % bound).view(_INT64)
