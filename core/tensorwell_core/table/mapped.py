"""A mapped table. Its arguments arrive checked, and a call that would wait raises `Unready`."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from io import FileIO
from typing import Any, TypeVar

import numpy as np

from tensorwell_core import arrays, fibers
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, NotFound
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.memory.pin import damaged, file_size
from tensorwell_core.table import randomness
from tensorwell_core.table.bell import Bell
from tensorwell_core.table.locks import Seat, TableLock
from tensorwell_core.table.manifest import Dump, Manifest
from tensorwell_core.table.placement import (
    ADDED_BELL,
    FREED_BELL,
    HEAD,
    HIGHEST_PRIORITY,
    LOCK_BELL,
    RELEASED,
    UNFINISHED,
    Parts,
)
from tensorwell_core.table.readers import Readers, Run
from tensorwell_core.table.results import Holder, Picked, TableStatus, Ticket
from tensorwell_core.table.ring import Ring
from tensorwell_core.table.streaming import Streaming
from tensorwell_core.table.values import Checker
from tensorwell_core.table.waiting import Unready

T = TypeVar("T")

# Up to this, a copy is made under the lock. A longer one would hold up the others.
_UNDER_LOCK_BYTES = 128 * KiB
_LONG_BYTES = MiB  # too many to copy on an event loop
_ROW_COST_BYTES = 128  # finding a row takes about as long as copying so many
_IDLE_SEATS = 8


class MappedTable:
    """`timeout`, where a call takes one, only shortens its wait for the table's lock."""

    def __init__(self, memory: Array, open_file: Callable[[], FileIO], lock_seconds: float) -> None:
        with open_file() as file:
            if file_size(file.fileno()) < memory.nbytes:
                raise damaged()
        parts = Parts.of(memory)
        self.spec = parts.spec
        self.checker = Checker(self.spec)
        self._open_file = open_file
        self._added, self._freed, lock_bell = (
            Bell(parts.header[word : word + 1]) for word in (ADDED_BELL, FREED_BELL, LOCK_BELL)
        )
        lock = TableLock(open_file, memory.nbytes, lock_bell, lock_seconds)
        self._locked = lock.run
        self._ring = Ring(parts)
        self._words = self._ring.words
        self._readers = Readers(parts, lock.is_taken)
        self._waits = self.spec.when_full == "wait"
        row_cost = self.spec.row_bytes + _ROW_COST_BYTES
        self._rows_under_lock = _UNDER_LOCK_BYTES // row_cost
        self._long_rows = _LONG_BYTES // row_cost + 1
        self._idle_seats: deque[Seat] = deque(maxlen=_IDLE_SEATS)
        self._lent = [arrays.read_only(column) for column in parts.columns]

    def length(self) -> int:
        return len(self._locked(self._ring.held))

    def status(self) -> TableStatus:
        def look() -> TableStatus:
            held = self._ring.held()
            return TableStatus(len(held), held.stop, self._readers.statuses(held))

        return self._locked(look, (), 0)

    def add(self, values: Sequence[Any], priority: float | None, timeout: float | None) -> int:
        if self._long_rows > 1:
            row_id, is_awaited = self._locked(self._add, (values, priority), timeout)
        else:
            row_id, is_awaited = self._long_locked(1, self._add, (values, priority), timeout)
        if is_awaited:
            self._added.ring()
        return row_id

    def extend(
        self,
        columns: list[Array],
        priorities: Array | None,
        timeout: float | None,
        ticket: Ticket | None = None,
    ) -> int:
        """The first id."""

        def write() -> tuple[int, bool]:
            if self._words[UNFINISHED]:
                self._ring.repair()
            if ticket and (first := self._ring.receipts.find(ticket)) is not None:
                return first, False
            if not len(columns[0]):
                return self._words[HEAD], False
            if self._waits:
                self._check_room(len(columns[0]))
            return self._ring.extend(columns, priorities, ticket), self._added.arm()

        first, is_awaited = self._long_locked(len(columns[0]), write, (), timeout)
        if is_awaited:
            self._added.ring()
        return first

    def set_priorities(self, ids: Array, values: Array) -> None:
        if len(ids):
            self._locked(self._ring.set_priorities, (ids, values))

    def read(self, ids: Array) -> Picked:
        self._locked(self._ring.check_held, (ids,))
        columns = self._long(len(ids), self._ring.copy, ids)
        self._locked(self._ring.check_held, (ids,))
        return Picked(columns, ids.copy())

    def latest(self, count: int, newer_than: int, timeout: float | None) -> Picked:
        def choose() -> Array:
            held = self._ring.held()
            if not held or held[-1] <= newer_than:
                newer = f" newer than {newer_than}" if newer_than >= 0 else ""
                raise Unready(f"the table had no row{newer}", self._added)
            return np.arange(max(held.start, held.stop - count), held.stop)

        def pick() -> Picked:
            ids = choose()
            return Picked(self._ring.copy(ids), ids)

        if count > self._rows_under_lock:
            ids = self._locked(choose, (), timeout)
            columns = self._long(len(ids), self._ring.copy, ids)
            if self._locked(self._ring.held, (), timeout).start <= ids[0]:
                return Picked(columns, ids)
        return self._long_locked(count, pick, (), timeout)

    def sample(
        self, count: int, seed: int | None, prioritized: bool, out: list[Array] | None
    ) -> Picked:
        random = randomness.unseeded if seed is None else randomness.seeded(seed)
        fractions = random(count)
        if count <= self._rows_under_lock:
            return self._locked(self._sample, (fractions, prioritized, out))
        arguments = (fractions, prioritized)
        ids, probabilities = self._long_locked(count, self._ring.draw, arguments, None)
        columns = self._long(count, self._ring.copy, ids, out)

        def replace_overwritten() -> None:
            stale = np.flatnonzero(ids < self._ring.held().start)
            if len(stale):
                fresh = self._sample(random(len(stale)), prioritized, None)
                ids[stale], probabilities[stale] = fresh.ids, fresh.probabilities
                for column, values in zip(columns, fresh.columns, strict=True):
                    column[stale] = values

        if self._locked(self._ring.held).start > ids.min():
            self._long_locked(count, replace_overwritten, (), None)
        return Picked(columns, ids, probabilities)

    def create_reader(self, name: str) -> None:
        self._change_readers(lambda: self._readers.create(name, self._ring.held()))

    def remove_reader(self, name: str) -> None:
        if not self._change_readers(lambda: self._readers.remove(name)):
            raise Conflict(f"a process is reading rows of {name!r} in place, with copy=False")

    def seat(self, reader: str) -> Seat:
        """For one take. Give it to `leave` if the take ends in order, and else close it."""
        try:
            seat = self._idle_seats.pop()
        except IndexError:
            return Seat(self._open_file())
        return self.seat(reader) if seat.closed else seat

    def leave(self, seat: Seat) -> None:
        self._idle_seats.append(seat)

    def take(self, reader: str, count: int, holder: Holder, timeout: float | None) -> Picked:
        arguments = (reader, count, holder)
        if self._waits:
            runs, columns = self._locked(self._claim, arguments, timeout)
        else:
            runs, columns = self._long_locked(count, self._claim, arguments, timeout)
        ids, attempts = _ids_and_attempts(runs)
        if columns is None:
            copied = 0 if holder.borrows else len(ids)
            columns = self._long(copied, self._rows_in, runs, holder.borrows)
            # Its rows were safe meanwhile, unless the reader was removed or the lease ran out.
            if not holder.borrows and self._locked(self._ring.held).start > runs[0].start:
                raise NotFound(f"the reader {reader!r} lost its rows while they were being read")
        return Picked(columns, ids, None, attempts, runs[0].missed)

    def settle(self, reader: str, holder: int, done: bool) -> bool:
        """End a take, with its rows done or returned. Whether it still had them."""
        bell = self._freed if done else self._added
        had_rows, is_awaited = self._locked(self._settle, (reader, holder, done, bell))
        if is_awaited:
            bell.ring()
        return had_rows

    def renew(self, reader: str, holder: Holder) -> bool:
        return self._locked(self._readers.renew, (reader, holder))

    def dump(self) -> Dump:
        """One version of everything. Writers wait only while the rows added meanwhile are read."""
        ring, early = self._ring, self._locked(self._ring.held)
        room = len(early) + self.spec.rows // 8
        columns = [arrays.private(layout) for layout in self.spec.columns(room).values()]
        self._long(len(early), ring.copy_range, early, columns)

        def catch_up() -> Dump:
            held = ring.held()
            if held.stop - early.start <= room:
                first, late = early.start, range(early.stop, held.stop)
                buffers = columns
            else:
                first, late = held.start, held
                buffers = [
                    arrays.private(layout) for layout in self.spec.columns(len(held)).values()
                ]
            ring.copy_range(late, [buffer[late.start - first :] for buffer in buffers])
            manifest = self._manifest()
            kept = [buffer[held.start - first : held.stop - first] for buffer in buffers]
            members = zip(manifest.layouts(), [*kept, ring.priorities(held)], strict=True)
            return Dump(manifest, dict(members))

        return self._long_locked(len(early), catch_up, (), None)

    def stream(self, room: int) -> Streaming:
        """`dump`, with a copy of only the rows that are about to be displaced."""
        return Streaming(self._ring, self._locked, self._manifest, room)

    def wake_all(self) -> None:
        """So that this process's sleepers look again."""
        self._added.ring()
        self._freed.ring()

    def _long_locked(
        self, rows: int, action: Callable[..., T], arguments: tuple[Any, ...], timeout: float | None
    ) -> T:
        return self._long(rows, partial(self._locked, action, arguments, timeout))

    def _long(self, rows: int, work: Callable[..., T], *arguments: Any) -> T:
        """Work that copies so many rows."""
        if rows < self._long_rows:
            return work(*arguments)
        return fibers.off_loop(partial(work, *arguments))

    def _manifest(self) -> Manifest:
        held, highest = self._ring.held(), self._ring.floats[HIGHEST_PRIORITY]
        return Manifest(self.spec, held.start, len(held), highest, self._readers.progress())

    def _add(self, values: Sequence[Any], priority: float | None) -> tuple[int, bool]:
        if self._words[UNFINISHED]:
            self._ring.repair()
        if self._waits:
            self._check_room(1)
        return self._ring.add(values, priority), self._added.arm()

    def _check_room(self, count: int) -> None:
        kept_from = self._words[HEAD] + count - self.spec.rows
        if kept_from > self._words[RELEASED] and kept_from > self._readers.release():
            held = self._ring.held()
            if kept_from > held.start:
                lags = {name: it.lag for name, it in self._readers.statuses(held).items()}
                slowest = max(lags, key=lags.__getitem__, default=None)
                why = f"the reader {slowest!r} is behind" if lags else "it has no reader"
                raise Unready(f"the table had no room, since {why}", self._freed)

    def _sample(self, fractions: Array, prioritized: bool, out: list[Array] | None) -> Picked:
        ids, probabilities = self._ring.draw(fractions, prioritized)
        return Picked(self._ring.copy(ids, out), ids, probabilities)

    def _change_readers(self, change: Callable[[], Any]) -> Any:
        """Writers may now have room, and takers no reader."""
        result, *_ = self._locked(lambda: (change(), self._added.arm(), self._freed.arm()))
        self.wake_all()
        return result

    def _claim(
        self, reader: str, count: int, holder: Holder
    ) -> tuple[list[Run], list[Array] | None]:
        """The rows too, unless they are many and nobody can overwrite them."""
        runs = self._readers.claim(reader, count, holder, self._ring.held())
        if not runs:
            raise Unready(f"the reader {reader!r} had no row to take", self._added)
        span = runs[-1].stop - runs[0].start
        if holder.borrows or (self._waits and span > self._rows_under_lock):
            return runs, None
        return runs, self._rows_in(runs, borrow=False)

    def _rows_in(self, runs: list[Run], borrow: bool) -> list[Array]:
        pieces = []
        for run in runs:
            pieces += self._ring.pieces(range(run.start, run.stop))
        if len(pieces) > 1:
            joined = [np.concatenate([lent[slots] for slots, _ in pieces]) for lent in self._lent]
            return [arrays.read_only(column) for column in joined] if borrow else joined
        slots = pieces[0][0]
        return [lent[slots] if borrow else lent[slots].copy() for lent in self._lent]

    def _settle(self, reader: str, holder: int, done: bool, bell: Bell) -> tuple[bool, bool]:
        return self._readers.settle(reader, holder, done), bell.arm()


def _ids_and_attempts(runs: list[Run]) -> tuple[Array, Array]:
    if len(runs) > 1:
        ids, attempts = zip(*(_ids_and_attempts([run]) for run in runs), strict=True)
        return np.concatenate(ids), np.concatenate(attempts)
    [run] = runs
    counts = np.empty(run.stop - run.start, np.int64)
    counts.fill(run.attempts)
    return np.arange(run.start, run.stop), counts
