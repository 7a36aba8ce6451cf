"""Saving a name to a file. The path is the caller's, also when the store is remote."""

from typing import TYPE_CHECKING

from tensorwell import _table_files
from tensorwell._one_version import reading_named
from tensorwell_core import attributes
from tensorwell_core.formats.contents import Contents, Notes
from tensorwell_core.formats.paths import check_path
from tensorwell_core.formats.progress import with_progress
from tensorwell_core.formats.saving import save_file
from tensorwell_core.members import group_contents
from tensorwell_core.operations import entries, groups
from tensorwell_core.operations.records import STATE
from tensorwell_core.store.directory import StrPath
from tensorwell_core.stream import Stream

if TYPE_CHECKING:
    from tensorwell._store import Store


def save(store: "Store", name: str, path: StrPath, shard_size: int | str) -> None:
    """One version, of a name of any kind."""
    label, backend = check_path(path).name, store._backend

    def write(contents: Contents) -> None:
        data, notes = contents
        # No other format holds every state, so its complex numbers may go as bytes.
        is_state = not isinstance(data, Stream) and STATE in data
        extended = is_state or _table_files.is_table(notes)
        with with_progress(data, label) as counted:
            save_file(path, Contents(counted, notes), name, shard_size, extended=extended)

    found = backend.run(entries.Find.of(name=name))
    if found is not None and found.role == "table":
        _table_files.save(store.table(name), write)
    elif found is not None and found.role == "group":
        write(Contents(*group_contents(backend, backend.run(groups.GetGroup(prefix=name)))))
    else:
        handle = found or backend.run(entries.Get(name=name))
        with reading_named(backend, handle) as (current, stream):
            write(Contents(stream, Notes(attributes.from_text(current.attrs))))
