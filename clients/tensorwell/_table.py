"""A fixed number of rows, which any number of processes add, sample and consume."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorwell import _interop
from tensorwell._rows import Rows
from tensorwell._session import Session
from tensorwell._table_handle import TableHandle, TableInfo
from tensorwell._table_reader import Reader
from tensorwell._transit import Parcel
from tensorwell._types import DataLike
from tensorwell_core.dtypes import Array
from tensorwell_core.lazy import importing
from tensorwell_core.operations import entries
from tensorwell_core.operations import fields as f
from tensorwell_core.table.results import ReaderStatus, TableStatus
from tensorwell_core.table.spec import check_reader_name
from tensorwell_core.table.values import parse_count, parse_newer_than
from tensorwell_core.table.waiting import Unready


class Table(TableHandle):
    """A handle: it keeps the table alive. Threads and forks may share one, and it pickles."""

    def add(
        self,
        row: Mapping[str, DataLike],
        priority: float | None = None,
        timeout: float | None = None,
    ) -> int:
        """Add one row, whole or not at all, and return its id."""
        values = self._checker.row(row)
        if priority is not None:
            priority = self._checker.priority(priority)
        if timeout is not None:
            timeout = f.seconds(timeout)
        self._check_write()
        try:
            return self._access.add(values, priority, timeout)
        except Unready as unready:
            add = partial(self._access.add, values, priority, timeout)
            return unready.outlast(add, timeout, self._check_open)

    def extend(
        self,
        columns: Mapping[str, DataLike],
        priority: DataLike | None = None,
        timeout: float | None = None,
    ) -> Array:
        """Add all these rows or none, and return their ids, which are consecutive."""
        values = self._checker.columns(columns)
        count = len(values[0])
        priorities = None if priority is None else self._checker.priorities(priority, count)
        seconds = None if timeout is None else f.seconds(timeout)
        self._check_write()
        extend = partial(self._access.extend, values, priorities, seconds)
        try:
            first = extend()
        except Unready as unready:
            first = unready.outlast(extend, seconds, self._check_open)
        return np.arange(first, first + count)

    def read(self, ids: DataLike) -> Rows:
        """These rows, or `NotFound` if one is gone."""
        wanted = self._checker.ids(ids)
        self._check_open()
        return self._rows_of(self._access.read(wanted))

    def latest(
        self, n: int = 1, newer_than: int | None = None, timeout: float | None = None
    ) -> Rows:
        """The newest `n` rows, oldest first, once there is one with an id above `newer_than`."""
        seconds = None if timeout is None else f.seconds(timeout)
        self._check_open()
        latest = partial(self._access.latest, parse_count(n), parse_newer_than(newer_than), seconds)
        try:
            return self._rows_of(latest())
        except Unready as unready:
            return self._rows_of(unready.outlast(latest, seconds, self._check_open))

    def sample(
        self,
        n: int,
        seed: int | None = None,
        prioritized: bool = False,
        out: Mapping[str, DataLike] | None = None,
    ) -> Rows:
        """Draw with replacement: uniformly, or in proportion to priority.

        `out` has an array or a CPU tensor to fill for each field, as an earlier result does.
        """
        self._spec.check_result(count := parse_count(n))
        if seed is not None:
            seed = f.integer(seed) % 2**64
        into = None if out is None else self._checker.destinations(out, count, _interop.destination)
        self._check_open()
        picked = self._access.sample(count, seed, f.flag(prioritized), into)
        rows = self._rows_of(picked)
        rows.probabilities = picked.probabilities
        return rows

    def set_priorities(self, ids: DataLike, values: DataLike) -> None:
        """Zero means never. Overwritten rows are skipped, and of a repeated id the last counts."""
        changed = self._checker.ids(ids)
        priorities = self._checker.priorities(values, len(changed))
        self._check_write()
        self._access.set_priorities(changed, priorities)

    def reader(self, name: str) -> Reader:
        """The cursor of this name. A new one starts at the oldest row."""
        name = check_reader_name(name)
        self._check_write()
        self._access.create_reader(name)
        return Reader(self, name)

    def readers(self) -> dict[str, ReaderStatus]:
        return self.status().readers

    def status(self) -> TableStatus:
        self._check_open()
        return self._access.status()

    def __len__(self) -> int:
        self._check_open()
        return self._access.length()

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (Parcel(self._session, self._handle),)


def open_table(
    session: Session,
    name: str,
    fields: object = None,
    rows: object = None,
    when_full: object = None,
    **options: Any,
) -> Table:
    with importing:
        from tensorwell_core.table import operations

    if fields is None and when_full == "overwrite":  # the default, which describes no table
        when_full = None
    opening = operations.Open.of(
        name=name, fields=fields, rows=rows, when_full=when_full, **options
    )
    return Table(session, session.backend.run(opening))


def list_tables(session: Session, prefix: str) -> list[TableInfo]:
    return list(map(TableInfo, entries.listing(session.backend.run, prefix=prefix, tables=True)))


def _revive(parcel: Parcel) -> Table:
    return Table(*parcel)
