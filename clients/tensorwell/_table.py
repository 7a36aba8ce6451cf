"""A fixed number of rows, which any number of processes add, sample and consume."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwell import _interop
from tensorwell._reader import Reader
from tensorwell._rows import Rows
from tensorwell._session import Session
from tensorwell._transit import Parcel
from tensorwell._types import DataLike
from tensorwell_core import attributes
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Shape
from tensorwell_core.lazy import cached_attribute, importing
from tensorwell_core.operations import entries
from tensorwell_core.operations import fields as f
from tensorwell_core.table.results import Picked, ReaderStatus, TableStatus
from tensorwell_core.table.spec import Spec, WhenFull, check_reader_name
from tensorwell_core.table.values import Checker, parse_count, parse_newer_than
from tensorwell_core.table.waiting import Unready

if TYPE_CHECKING:  # these are slow to import, and one needs Linux
    from tensorwell._table_over_http import RemoteTable
    from tensorwell_core.table.mapped import MappedTable
    from tensorwell_core.table.operations import TableMapping


class TableInfo:
    """What is known of a table without asking it."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._spec = Spec.of(handle)

    @property
    def name(self) -> str:
        return str(self._handle.name)

    @property
    def fields(self) -> dict[str, tuple[str, Shape]]:
        """The dtype and the shape of each field's value in one row."""
        return {key: (row.dtype.name, row.shape) for key, row in self._spec.fields.items()}

    @property
    def rows(self) -> int:
        """How many it can hold."""
        return self._spec.rows

    @property
    def when_full(self) -> WhenFull:
        return self._spec.when_full

    @property
    def nbytes(self) -> int:
        return self._handle.storage.capacity

    @property
    def version(self) -> int:
        """That of its name and attributes. Adding rows does not change it."""
        return self._handle.version

    @property
    def expires(self) -> float | None:
        return self._handle.expires

    @property
    def attrs(self) -> dict[str, Any]:
        return attributes.from_text(self._handle.attrs)

    def __repr__(self) -> str:
        described = f"{list(self._spec.fields)}, rows={self.rows}, when_full={self.when_full!r}"
        return f"{type(self).__name__}({self.name!r}, {described})"


class Table(TableInfo):
    """A handle: it keeps the table alive. Threads and forks may share one, and it pickles."""

    def __init__(self, session: Session, handle: Handle) -> None:
        super().__init__(handle)
        self._session = session
        self._keys = tuple(self._spec.fields)
        self._checker = Checker(self._spec, _interop.to_array)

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

    # These are found on first use, so that a table which was lost on its way here raises then.

    @cached_attribute
    def _access(self) -> "MappedTable | RemoteTable":
        if self._mapping:
            return self._mapping.table
        with importing:
            from tensorwell._table_over_http import RemoteTable

        return RemoteTable(self._session.backend, self._handle, self._checker)

    @cached_attribute
    def _check_open(self) -> Callable[[], None]:
        return self._mapping.check_open if self._mapping else _left_to_the_service

    @cached_attribute
    def _check_write(self) -> Callable[[], None]:
        return self._mapping.check_write if self._mapping else _left_to_the_service

    @cached_attribute
    def _mapping(self) -> "TableMapping | None":
        with importing:
            from tensorwell_core.table import operations

        backend = self._session.backend
        return backend.run(operations.Map(table=self._handle)) if backend.maps_memory else None

    def _rows_of(self, picked: Picked) -> Rows:
        rows = Rows(zip(self._keys, picked.columns))  # noqa: B905 (the check is slow)
        rows.ids = picked.ids
        return rows


def open_table(
    session: Session, name: str, fields: object, rows: object, when_full: object, **options: Any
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


def _left_to_the_service() -> None:
    pass


def _revive(parcel: Parcel) -> Table:
    return Table(*parcel)
