"""The rows of a table and their priorities. Every method but the copies runs under the lock.

Note [Killed writers]
    Rows exist from the single store that moves the head past them. One row is written to the spare
    slot, so a kill before that store has changed nothing. Several rows first drop those whose
    slots they need. A change that also touches sums or receipts sets UNFINISHED meanwhile, and
    whoever finds it set derives both anew from the rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, NotFound
from tensorwell_core.kernels import copying, parallel
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.memory.pages import round_up
from tensorwell_core.table.placement import (
    FLOOR,
    HEAD,
    HIGHEST_PRIORITY,
    SUMMED,
    UNFINISHED,
    Parts,
)
from tensorwell_core.table.priorities import SumTree
from tensorwell_core.table.receipts import Receipts
from tensorwell_core.table.results import Ticket

_THREADED_BYTES = 4 * MiB
_TASK_BYTES = 1024 * KiB
_INT64 = np.dtype(np.int64)


class Ring:
    def __init__(self, parts: Parts) -> None:
        self.words = parts.header.data.cast("B").cast("q")
        self.floats = parts.header.data.cast("B").cast("d")
        self.columns = parts.columns
        self.receipts = Receipts(parts.receipts)
        self.rows = parts.spec.rows
        self.row_bytes = parts.spec.row_bytes
        self._slots = self.rows + 1
        self._modulus = np.array(self._slots)  # NumPy would convert an int for each use
        self._tree = SumTree(parts.levels)
        self._leaves = self._tree.leaves.data.cast("B").cast("d")

    def held(self) -> range:
        """The ids of the rows."""
        head, floor = self.words[HEAD], self.words[FLOOR]
        return range(max(floor, head - self.rows), head)

    def add(self, values: Sequence[Any], priority: float | None) -> int:
        head = self.words[HEAD]
        slot = head % self._slots
        if self.row_bytes < _THREADED_BYTES:
            for index, column in enumerate(self.columns):
                column[slot] = values[index]
        else:
            for column, value in zip(self.columns, values, strict=True):
                _write_on_threads(column[slot, ...], value)
        highest = self.floats[HIGHEST_PRIORITY]
        self._leaves[slot] = highest if priority is None else priority
        self.words[HEAD] = head + 1
        if priority is not None and priority > highest:
            self.floats[HIGHEST_PRIORITY] = priority
        return head

    def extend(self, columns: list[Array], priorities: Array | None, ticket: Ticket | None) -> int:
        words, count = self.words, len(columns[0])
        head, highest = words[HEAD], self.floats[HIGHEST_PRIORITY]
        words[UNFINISHED] = 1
        words[FLOOR] = max(words[FLOOR], head + count - self._slots)
        if ticket:
            self.receipts.write(ticket, head)
        for slots, rows in self.pieces(range(head, head + count)):
            pairs = zip(self.columns, columns, strict=True)
            copying.copy_many([(column[slots], values[rows]) for column, values in pairs])
            if priorities is None:
                self._tree.leaves[slots] = highest
            else:
                self._tree.leaves[slots] = priorities[rows] if priorities.ndim else priorities
        if priorities is not None:
            highest = max(highest, float(priorities.max()))
        words[HEAD] = head + count
        self.floats[HIGHEST_PRIORITY] = highest
        words[UNFINISHED] = 0
        return head

    def repair(self) -> None:
        """See Note [Killed writers]."""
        held = self.held()
        for slots, _ in self.pieces(range(held.stop, held.start + self._slots)):
            self._tree.leaves[slots] = 0
        self._tree.sum_range(slice(0, self._slots))
        self.receipts.void_unfulfilled(held.stop)
        self.words[SUMMED] = held.stop
        self.words[UNFINISHED] = 0

    def set_priorities(self, ids: Array, values: Array) -> None:
        held, lowest = self.held(), ids.min()
        if lowest < 0 or ids.max() >= held.stop:
            wrong = lowest if lowest < 0 else ids.max()
            raise InvalidArgument(f"no row ever had the id {wrong}: the next is {held.stop}")
        if lowest < held.start:
            kept = ids >= held.start
            ids, values = ids[kept], values[kept] if values.ndim else values
        self._sum_new_rows()
        slots, leaves = ids % self._modulus, self._tree.leaves
        self.words[UNFINISHED] = 1
        leaves[slots] = values
        highest = leaves.take(slots).max(initial=self.floats[HIGHEST_PRIORITY])
        self.floats[HIGHEST_PRIORITY] = highest
        self._tree.sum_each(slots)
        self.words[UNFINISHED] = 0

    def priorities(self, ids: range) -> Array:
        leaves = self._tree.leaves
        return np.concatenate([leaves[slots] for slots, _ in self.pieces(ids)])

    def draw(self, fractions: Array, prioritized: bool) -> tuple[Array, Array]:
        """An id and its probability for each random number in [0, 1)."""
        held = self.held()
        if not (length := float(len(held))):
            raise NotFound("the table has no row to sample")
        if not prioritized:
            ids = (fractions * length).astype(_INT64)
            ids += held.start
            probabilities = np.empty(len(ids))
            probabilities.fill(1 / length)
            return ids, probabilities
        self._sum_new_rows()
        drawn = self._tree.draw(fractions)
        if drawn is None:
            raise NotFound("the table has no row to sample: every priority is zero")
        slots, probabilities = drawn
        return held.start + (slots - held.start) % self._modulus, probabilities

    def check_held(self, ids: Array) -> None:
        held = self.held()
        for extreme in (int(ids.min()), int(ids.max())) if len(ids) else ():
            if extreme not in held:
                has = f"has the ids {held.start} to {held.stop - 1}" if held else "is empty"
                raise NotFound(f"there is no row {extreme}: the table {has}")

    def pieces(self, ids: range) -> list[tuple[slice, slice]]:
        """Where consecutive rows lie, in one piece or two, and which of them are in each."""
        start, count = ids.start % self._slots, len(ids)
        room = self._slots - start
        if count <= room:
            return [(slice(start, start + count), slice(0, count))]
        before, after = slice(start, self._slots), slice(0, count - room)
        return [(before, slice(0, room)), (after, slice(room, count))]

    def copy(self, ids: Array, out: list[Array] | None = None) -> list[Array]:
        """Whatever is in these rows' slots: see Note [Order of memory in a table]."""
        slots, columns = ids % self._modulus, self.columns
        is_small = len(slots) * self.row_bytes < _THREADED_BYTES
        if out is None and is_small:
            return [column.take(slots, 0) for column in columns]
        targets = out or _allocate(columns, len(slots))
        tasks = []
        for column, target in zip(columns, targets, strict=True):
            step = max(len(slots) if is_small else _TASK_BYTES // (column[:1].nbytes or 1), 1)
            tasks += [(column, target, slice(at, at + step)) for at in range(0, len(slots), step)]

        def gather(index: int) -> None:
            column, target, some = tasks[index]
            column.take(slots[some], 0, target[some], "clip")  # the default mode would buffer

        if is_small:
            for index in range(len(tasks)):
                gather(index)
        else:
            parallel.run(gather, len(tasks))
        return targets

    def copy_range(self, ids: range, out: list[Array]) -> None:
        """`copy` for consecutive rows, to the start of `out`."""
        for slots, rows in self.pieces(ids):
            pairs = zip(out, self.columns, strict=True)
            copying.copy_many([(target[rows], column[slots]) for target, column in pairs])

    def _sum_new_rows(self) -> None:
        """An `add` sets only its leaf, so that those who never draw by priority pay for no sums."""
        if self.words[UNFINISHED]:
            self.repair()
        head, summed = self.words[HEAD], self.words[SUMMED]
        self._leaves[head % self._slots] = 0.0  # the spare slot
        if summed != head:
            for slots, _ in self.pieces(range(max(summed, head - self.rows), head + 1)):
                self._tree.sum_range(slots)
            self.words[SUMMED] = head


def _allocate(columns: list[Array], count: int) -> list[Array]:
    """Large columns share a block. Apart, glibc would return them and fault them in each time."""
    sizes = [count * column[:1].nbytes for column in columns]
    block = np.empty(sum(round_up(size) for size in sizes if size >= _TASK_BYTES), np.uint8)
    targets: list[Array] = []
    for column, size in zip(columns, sizes, strict=True):
        shape = (count, *column.shape[1:])
        if size < _TASK_BYTES:
            targets.append(np.empty(shape, column.dtype))
        else:
            targets.append(np.ndarray(shape, column.dtype, block))
            block = block[round_up(size) :]
    return targets


def _write_on_threads(target: Array, value: Any) -> None:
    """A slot has left the cache by its next turn, so threads pay sooner than in other copies."""
    shares = min(target.nbytes // _TASK_BYTES, len(target)) if target.ndim else 0
    if shares < 2:
        target[...] = value
        return

    def write(index: int) -> None:
        share = slice(len(target) * index // shares, len(target) * (index + 1) // shares)
        target[share] = value[share]

    parallel.run(write, shares)
