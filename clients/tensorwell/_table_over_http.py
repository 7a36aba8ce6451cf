"""A table that this process cannot map. It has the calls of `MappedTable`, as requests."""

import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.backend import Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import TensorwellError
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.mutex import Mutex
from tensorwell_core.table import consuming, operations
from tensorwell_core.table.manifest import Dump
from tensorwell_core.table.results import Holder, Picked, TableStatus, Ticket
from tensorwell_core.table.spec import Spec
from tensorwell_core.table.values import Checker

_RENEWALS_IN_A_LEASE = 4
_LOCK_SECONDS = 30.0

# Writers with no call in flight. All tables share them, so that each needs few receipts.
_idle_writers: deque[Ticket] = deque()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle_writers.clear)


class LeasedSeat:
    """A take over HTTP. Its lease is renewed until it is closed."""

    def __init__(self, reader: str, renewer: "_Renewer") -> None:
        self.reader, self.renewer, self.lease_seconds = reader, renewer, renewer.lease_seconds
        self.number = consuming.new_take()
        self._pid = os.getpid()

    @property
    def closed(self) -> bool:
        """Also in a forked child."""
        return self._pid != os.getpid()

    def close(self) -> None:
        if not self.closed:
            self._pid = 0
            self.renewer.changed.set()


class RemoteTable:
    def __init__(self, backend: Backend, handle: Handle, checker: Checker) -> None:
        self._run = backend.run
        self._lease_seconds: float = backend.hello["lease_seconds"]  # type: ignore[attr-defined]
        self._table, self._spec, self._checker = handle, Spec.of(handle), checker
        self._renewer: _Renewer | None = None

    def length(self) -> int:
        return self.status().length

    def status(self) -> TableStatus:
        return self._run(operations.Status(table=self._table))

    def add(self, values: Sequence[Any], priority: float | None, timeout: float | None) -> int:
        columns = self._checker.as_columns(values)
        return self.extend(columns, None if priority is None else np.array(priority), timeout)

    def extend(self, columns: list[Array], priorities: Array | None, timeout: float | None) -> int:
        if self._spec.when_full == "overwrite":  # only a stopped process can keep it waiting
            timeout = _LOCK_SECONDS if timeout is None else min(timeout, _LOCK_SECONDS)
        try:
            writer, number = _idle_writers.pop()
        except IndexError:
            writer, number = os.urandom(12).hex(), 0
        extend = operations.Extend(
            table=self._table,
            columns=dict(zip(self._spec.fields, columns, strict=True)),
            priority=priorities,
            timeout=timeout,
            writer=writer,
            number=number + 1,
        )
        try:
            return self._run(extend)
        finally:
            _idle_writers.append(Ticket(writer, number + 1))

    def set_priorities(self, ids: Array, values: Array) -> None:
        self._run(operations.SetPriorities(table=self._table, ids=ids, values=values))

    def read(self, ids: Array) -> Picked:
        return self._run(operations.ReadRows(table=self._table, ids=ids))

    def latest(self, count: int, newer_than: int, timeout: float | None) -> Picked:
        latest = operations.Latest(
            table=self._table, n=count, newer_than=newer_than, timeout=timeout
        )
        return self._run(latest)

    def sample(
        self, count: int, seed: int | None, prioritized: bool, out: list[Array] | None
    ) -> Picked:
        sample = operations.Sample(table=self._table, n=count, seed=seed, prioritized=prioritized)
        picked = self._run(sample)
        if out is None:
            return picked
        # A download can break off, and a call that raises must leave `out` as it was.
        copying.copy_many(list(zip(out, picked.columns, strict=True)))
        return picked._replace(columns=out)

    def dump(self) -> Dump:
        return self._run(operations.DumpTable(table=self._table))

    def create_reader(self, name: str) -> None:
        self._run(consuming.CreateReader(table=self._table, reader=name))

    def remove_reader(self, name: str) -> None:
        self._run(consuming.RemoveReader(table=self._table, reader=name))

    def seat(self, reader: str) -> LeasedSeat:
        if self._renewer is None or self._renewer.pid != os.getpid():
            self._renewer = _Renewer(self._lease_seconds)
        return self._renewer.admit(reader, self)

    def leave(self, seat: LeasedSeat) -> None:
        seat.renewer.seats.pop(seat, None)

    def take(self, reader: str, count: int, holder: Holder, timeout: float | None) -> Picked:
        take = consuming.Take(
            table=self._table,
            reader=reader,
            n=count,
            take=holder.number,
            lease=holder.lease_seconds,
            timeout=timeout,
        )
        picked = self._run(take)
        if holder.borrows:
            return picked._replace(columns=list(map(arrays.read_only, picked.columns)))
        return picked

    def settle(self, reader: str, holder: int, done: bool) -> bool:
        operation = consuming.Finish if done else consuming.GiveBack
        return self._run(operation(table=self._table, reader=reader, take=holder))

    def renew(self, reader: str, holder: Holder) -> bool:
        take, lease = holder.number, holder.lease_seconds
        return self._run(consuming.Renew(table=self._table, reader=reader, take=take, lease=lease))


class _Renewer:
    """One thread, while there are takes. It also returns the rows of those that were broken off."""

    def __init__(self, lease_seconds: float) -> None:
        self.pid = os.getpid()
        self.seats: dict[LeasedSeat, RemoteTable] = {}
        self.changed = threading.Event()
        self.lease_seconds = lease_seconds
        self._mutex = Mutex()
        self._is_running = False

    def admit(self, reader: str, table: RemoteTable) -> LeasedSeat:
        seat = LeasedSeat(reader, self)
        with self._mutex:
            if not self._is_running:
                threading.Thread(target=self._run, name="tensorwell-takes", daemon=True).start()
                self._is_running = True
            self.seats[seat] = table
        return seat

    def _run(self) -> None:
        while self._is_running_after_a_pause():
            self._attend()

    def _is_running_after_a_pause(self) -> bool:
        self.changed.wait(self.lease_seconds / _RENEWALS_IN_A_LEASE)
        self.changed.clear()
        with self._mutex:
            self._is_running = bool(self.seats)
            return self._is_running

    def _attend(self) -> None:
        for seat, table in self.seats.copy().items():
            with suppress(TensorwellError):  # at worst, the lease ends
                if seat.closed:
                    table.leave(seat)
                    table.settle(seat.reader, seat.number, done=False)
                else:
                    table.renew(seat.reader, Holder(seat.number, self.lease_seconds))
