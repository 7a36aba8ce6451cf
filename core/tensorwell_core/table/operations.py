"""A table's calls as operations, which is how they reach a service."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypedDict, TypeVar

import msgspec

from tensorwell_core import documents
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, Timeout
from tensorwell_core.handle import Handle
from tensorwell_core.lazy import importing
from tensorwell_core.names import Binding
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation, Waiting
from tensorwell_core.operations.context import Context
from tensorwell_core.stream import Stream
from tensorwell_core.table import arguments as a
from tensorwell_core.table.manifest import Dump, Manifest
from tensorwell_core.table.results import Picked, TableStatus, Ticket
from tensorwell_core.table.spec import Spec
from tensorwell_core.table.values import Checker
from tensorwell_core.table.waiting import Unready

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tensorwell_core.table.mapped import MappedTable

T = TypeVar("T")


class _GivesTable(Operation[Handle]):
    has_route: ClassVar[bool] = False
    keeps_result: ClassVar[bool] = True

    name: f.Name
    ttl: f.Ttl | None = None
    attrs: f.Attrs | None = None

    def decode(self, document: Any) -> Handle:
        return documents.to_handle(document)


class Open(_GivesTable, op="table"):
    """Open a table, creating it if `fields` is given. Racing creators get the same one."""

    fields: a.Fields | None = None
    """For each key, a dtype or a pair of dtype and shape."""
    rows: a.Rows | None = None
    """How many rows it can hold."""
    when_full: a.WhenFull | None = None
    """Whether a new row displaces the oldest at once, or once every reader has done it."""

    def run(self, engine: Context) -> Handle:
        with importing:
            from tensorwell_core.table import filling, placement

        when_full = self.when_full
        if self.fields is None:
            if self.ttl is not None or self.attrs is not None:
                raise InvalidArgument("ttl and attrs are for a new table, which needs fields")
            handle = engine.get(self.name, "table")
        elif self.rows is None:
            raise InvalidArgument("a table needs rows: how many it can hold")
        else:
            spec = Spec(self.fields, self.rows, when_full := when_full or "overwrite")
            binding = Binding(self.name, self.ttl, attrs=self.attrs)
            nbytes = placement.size_of(spec)
            handle = engine.create_table(nbytes, filling.empty(spec), binding, spec.text)
        Spec.of(handle).check_same(self.name, self.fields, self.rows, when_full)
        return handle


class Put(_GivesTable, op="put_table"):
    """Make a table of what `dump_table` gave, replacing one of that name atomically."""

    manifest: a.TableManifest
    """The spec, the ids and the readers."""
    members: a.Values
    """The columns and the priorities."""
    if_version: f.Version | None = None

    def run(self, engine: Context) -> Handle:
        with importing:
            from tensorwell_core.table import filling, placement

        spec, paint = self.manifest.spec, filling.restored(self.manifest, self.members)
        binding = Binding(self.name, self.ttl, True, self.if_version, attrs=self.attrs)
        return engine.create_table(placement.size_of(spec), paint, binding, spec.text)

    def replay(self, engine: Context, receipt: Handle) -> Handle:
        return engine.attach_if_present(receipt)


class TableMapping(NamedTuple):
    table: "MappedTable"
    check_open: Callable[[], None]
    check_write: Callable[[], None]


class Map(Operation[TableMapping]):
    """For a process that maps the store, and then calls the table directly."""

    table: Handle

    def run(self, engine: Context) -> TableMapping:
        with importing:
            from tensorwell_core.table import mappings

        def check_write() -> None:
            engine.check_open()
            engine.rights.check_write()

        table = mappings.held(engine, engine.resolve(self.table))
        return TableMapping(table, engine.check_open, check_write)


class OnTable(Operation[T]):
    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True  # at the index: a table keeps its own receipts
    writes: ClassVar[bool] = False

    table: f.Ref
    """A table's name or handle."""

    def run(self, engine: Context) -> T:
        with importing:
            from tensorwell_core.table import mappings

        if self.writes:
            engine.rights.check_write()
        ref = self.table
        handle = engine.get(ref, "table") if isinstance(ref, str) else engine.resolve(ref)
        Spec.of(handle)  # a handle may be of any kind
        return self.apply(engine, mappings.visited(engine, handle))

    def apply(self, engine: Context, table: "MappedTable") -> T:
        raise NotImplementedError


class WaitsOnTable(OnTable[T], Waiting[T]):
    def apply(self, engine: Context, table: "MappedTable") -> T:
        attempt, self._unready = self.attempt(engine, table), None
        try:
            return attempt()
        except Unready as unready:
            self._unready = unready.wish
            return unready.outlast(attempt, self.timeout, engine.check_open)

    def attempt(self, engine: Context, table: "MappedTable") -> Callable[[], T]:
        raise NotImplementedError

    def ready(self, engine: Context) -> "Future[None]":
        if self._unready:
            return self._unready.bell.watch(self._unready.value)
        from concurrent.futures import Future

        at_once: Future[None] = Future()  # the table was locked, and that try took its time
        at_once.set_result(None)
        return at_once

    def timed_out(self) -> Timeout:
        wish = getattr(self, "_unready", None)
        return wish.timed_out() if wish else super().timed_out()


class GivesRows(OnTable[Picked]):
    gives_arrays: ClassVar[bool] = True

    def encode(self, result: Picked) -> Document:
        return result._asdict()

    def decode(self, document: Document) -> Picked:
        return Picked(**document)


class Added(TypedDict):
    """Where rows went."""

    id: int
    """That of the first."""


class _Adds(WaitsOnTable[int]):
    """Its result is the first id."""

    writes: ClassVar[bool] = True

    priority: a.Numbers | None = None
    """One for all rows or one for each. By default, the highest so far."""
    writer: f.Key | None = None
    """Names a client that makes one call at a time, so that a retry adds once."""
    number: f.Version = 0
    """Counts that client's calls, from 1."""

    @property
    def only_looks(self) -> bool:  # type: ignore[override]
        """Without a writer, it needs its request's key."""
        return self.writer is not None

    def attempt(self, engine: Context, table: "MappedTable") -> Callable[[], int]:
        columns = self.checked(engine, table.checker)
        priority = _received(engine, self.priority)
        if priority is not None:
            priority = table.checker.priorities(priority, len(columns[0]))
        writer = self.writer or engine.retry_key
        ticket = Ticket(writer, self.number) if writer else None
        return partial(table.extend, columns, priority, self.timeout, ticket)

    def checked(self, engine: Context, checker: Checker) -> list[Array]:
        raise NotImplementedError

    def encode(self, result: int) -> Added:
        return {"id": result}

    def decode(self, document: Document) -> int:
        return int(document["id"])


class Add(_Adds, op="add"):
    """Add one row, whole or not at all."""

    row: a.Row
    """A value for each field."""

    def checked(self, engine: Context, checker: Checker) -> list[Array]:
        row = {key: _received(engine, value) for key, value in self.row.items()}
        return checker.as_columns(checker.row(row))


class Extend(_Adds, op="extend"):
    """Add rows, all or none. Their ids are consecutive, and the result has the first."""

    columns: a.Values
    """For each field, the values of all the rows."""

    def checked(self, engine: Context, checker: Checker) -> list[Array]:
        return checker.columns({key: _received(engine, it) for key, it in self.columns.items()})


class ReadRows(GivesRows, op="read_rows"):
    """The rows with these ids, unless one is gone."""

    ids: a.Numbers
    """Those of the rows."""

    def apply(self, engine: Context, table: "MappedTable") -> Picked:
        return table.read(table.checker.ids(_received(engine, self.ids)))


class Latest(GivesRows, WaitsOnTable[Picked], op="latest"):
    """The newest rows, oldest first, once there is one with an id above `newer_than`."""

    n: a.Count = 1
    """The most rows to give."""
    newer_than: f.Integer = -1
    """Wait for an id above this one."""

    def attempt(self, engine: Context, table: "MappedTable") -> Callable[[], Picked]:
        return partial(table.latest, self.n, self.newer_than, self.timeout)


class Sample(GivesRows, op="sample"):
    """Draw rows with replacement: uniformly, or in proportion to priority."""

    n: a.Count
    """How many rows to draw."""
    seed: f.Seed | None = None
    prioritized: f.Flag = False
    """Draw in proportion to priority."""

    def apply(self, engine: Context, table: "MappedTable") -> Picked:
        table.spec.check_result(self.n)
        return table.sample(self.n, self.seed, self.prioritized, None)


class SetPriorities(OnTable[None], op="set_priorities"):
    """Zero means never. Overwritten rows are passed over, and of a repeated id the last counts."""

    writes: ClassVar[bool] = True

    ids: a.Numbers
    """Those of the rows."""
    values: a.Numbers
    """One priority for all, or one for each."""

    def apply(self, engine: Context, table: "MappedTable") -> None:
        ids = table.checker.ids(_received(engine, self.ids))
        table.set_priorities(
            ids, table.checker.priorities(_received(engine, self.values), len(ids))
        )


class Status(OnTable[TableStatus], op="table_status"):
    """How many rows it holds, and how far each reader has come."""

    def apply(self, engine: Context, table: "MappedTable") -> TableStatus:
        return table.status()

    def encode(self, result: TableStatus) -> Any:
        return msgspec.to_builtins(result)

    def decode(self, document: Document) -> TableStatus:
        return msgspec.convert(document, TableStatus)


class Dumped(TypedDict):
    """A whole table."""

    manifest: dict[str, Any]
    """The spec, the ids and the readers."""
    members: list[Array]
    """The columns, and then the priorities."""


class DumpTable(OnTable[Dump], op="dump_table"):
    """One version of all that a table holds."""

    gives_arrays: ClassVar[bool] = True

    def apply(self, engine: Context, table: "MappedTable") -> Dump:
        return table.dump()

    def encode(self, result: Dump) -> Dumped:
        return {"manifest": result.manifest.to_json(), "members": list(result.members.values())}

    def decode(self, document: Document) -> Dump:
        manifest = Manifest.from_json(document["manifest"])
        return Dump(manifest, dict(zip(manifest.layouts(), document["members"], strict=True)))


def _received(engine: Context, value: Any) -> Any:
    """An upload is whole before the table's lock is taken. A stored tensor is read."""
    if isinstance(value, Handle):
        return engine.read(value, None, None)
    return engine.stage(value) if isinstance(value, Stream) else value
