"""A table as a file keeps it: a group of arrays, with one attribute that describes the rest."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tensorwell._session import Session
from tensorwell._table import Table
from tensorwell._types import DeviceLike
from tensorwell_core import devices
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats.contents import Contents, Notes
from tensorwell_core.memory import host
from tensorwell_core.stream import Stream
from tensorwell_core.table import operations
from tensorwell_core.table.manifest import Manifest
from tensorwell_core.table.results import Overtaken

T = TypeVar("T")

_MANIFEST = "tensorwell.table"


def save(table: Table, write: Callable[[Contents], T]) -> T:
    """Have one version written: its rows, ids, priorities, readers and attributes.

    If the table's writers spoil a first try, `write` is called again, with a whole copy.
    """
    table._check_open()
    if table._mapping:
        room = host.memory_room().free // 2
        streaming = table._mapping.table.stream(room)
        try:
            return write(_contents(table, streaming.manifest, streaming.streams()))
        except Overtaken:
            if table.nbytes > room:
                raise
        del streaming
    manifest, members = table._access.dump()
    streams = {key: Stream.of(array) for key, array in members.items()}
    return write(_contents(table, manifest, streams))


def _contents(table: Table, manifest: Manifest, streams: dict[str, Stream]) -> Contents:
    return Contents(streams, Notes(table.attrs | {_MANIFEST: manifest.to_json()}))


def is_table(notes: Notes) -> bool:
    return _MANIFEST in notes.attrs


def fill(
    session: Session,
    name: str,
    contents: Contents,
    device: DeviceLike = None,
    attrs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Table:
    """Make a table of what `save` gave, replacing one of that name atomically."""
    if not isinstance(contents.data, Mapping):
        raise InvalidArgument("this describes a table, but holds only one tensor")
    if device is not None and devices.resolve(device) is not devices.SHM:
        raise InvalidArgument("this is a table, and a table is always in shared memory")
    manifest, kept = (
        contents.notes.attrs[_MANIFEST],
        contents.notes.attrs if attrs is None else attrs,
    )
    attrs = {key: value for key, value in kept.items() if key != _MANIFEST}
    put = operations.Put.of(
        name=name, manifest=manifest, members=contents.data, attrs=attrs or None, **options
    )
    return Table(session, session.backend.run(put))
