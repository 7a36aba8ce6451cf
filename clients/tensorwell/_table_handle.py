"""What a table and its readers stand on: its description, and the way to its rows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorwell import _interop
from tensorwell._rows import Rows
from tensorwell._session import Session
from tensorwell_core import attributes
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Shape
from tensorwell_core.lazy import cached_attribute, importing
from tensorwell_core.table.results import Picked
from tensorwell_core.table.spec import Spec, WhenFull
from tensorwell_core.table.values import Checker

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


class TableHandle(TableInfo):
    """It reaches the rows in their mapping where it can, and otherwise over HTTP."""

    def __init__(self, session: Session, handle: Handle) -> None:
        super().__init__(handle)
        self._session = session
        self._keys = tuple(self._spec.fields)
        self._checker = Checker(self._spec, _interop.to_array)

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


def _left_to_the_service() -> None:
    pass
