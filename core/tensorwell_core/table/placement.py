"""Where each part of a table lies in its storage. docs/formats.md describes the format."""

import math
from typing import NamedTuple, Self

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import KiB
from tensorwell_core.table import priorities
from tensorwell_core.table.limits import MAX_RECEIPTS
from tensorwell_core.table.spec import Spec, parse_text

# The header's 64-bit words. Each changes by a single store, which a kill cannot tear.
SPEC_LENGTH = 0
LOCK_BELL = 1  # a futex word
HEAD = 2  # the next id
FLOOR = 3  # rows below it were dropped to make room for an `extend`
UNFINISHED = 4  # set during a change of several steps, so also after one was killed
RELEASED = 5  # every reader has done the rows below it; it may be too low
SUMMED = 6  # the tree of priorities knows the rows below it
HIGHEST_PRIORITY = 7  # a float
READERS = 8  # twice the length of the readers' record, plus which of its two places it is in
ADDED_BELL, FREED_BELL = 9, 10  # futex words

_HEADER_BYTES = 128
_CACHE_LINE = 64
_READERS_BYTES = 64 * KiB
_RECEIPT_SHAPE = (2, 3, MAX_RECEIPTS)


class Parts(NamedTuple):
    """Views of a table's memory."""

    spec: Spec
    header: Array
    readers: Array
    receipts: Array
    levels: list[Array]
    columns: list[Array]
    """Each has a spare slot, so that a row can be written before it displaces another."""

    @classmethod
    def of(cls, memory: Array) -> Self:
        header = memory[:_HEADER_BYTES].view("int64")
        text = memory[_HEADER_BYTES:][: header[SPEC_LENGTH]].tobytes()
        spec = parse_text(text.decode())
        pieces = (memory[place] for place in _places(spec, len(text)))
        readers = next(pieces).reshape(2, -1)
        receipts = next(pieces).view("int64").reshape(_RECEIPT_SHAPE)
        levels = [next(pieces).view("float64") for _ in priorities.level_lengths(spec.rows + 1)]
        layouts = spec.columns(spec.rows + 1).values()
        columns = [arrays.view(next(pieces), layout) for layout in layouts]
        return cls(spec, header, readers, receipts, levels, columns)


def size_of(spec: Spec) -> int:
    return _places(spec, len(spec.text.encode()))[-1].stop  # type: ignore[no-any-return]


def lay_out(memory: Array, spec: Spec) -> Parts:
    """Make an empty table of zeroed memory."""
    text = spec.text.encode()
    memory.data[_HEADER_BYTES : _HEADER_BYTES + len(text)] = text
    header = memory[:_HEADER_BYTES].view("int64")
    header[SPEC_LENGTH] = len(text)
    header.view("float64")[HIGHEST_PRIORITY] = 1
    return Parts.of(memory)


def _places(spec: Spec, spec_length: int) -> list[slice]:
    slots = spec.rows + 1
    lengths = [
        2 * _READERS_BYTES,
        8 * math.prod(_RECEIPT_SHAPE),
        *(8 * length for length in priorities.level_lengths(slots)),
        *(layout.nbytes for layout in spec.columns(slots).values()),
    ]
    places, end = [], _HEADER_BYTES + spec_length
    for length in lengths:
        start = end + -end % _CACHE_LINE
        end = start + length
        places.append(slice(start, end))
    return places
