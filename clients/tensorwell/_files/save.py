"""Saving a name to a file."""

from tensorwell._files import tables
from tensorwell._files.one_version import reading_named
from tensorwell._session import Session
from tensorwell._table import open_table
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


def save(session: Session, name: str, path: StrPath, shard_size: int | str) -> None:
    """One version, of a name of any kind."""
    label, backend = check_path(path).name, session.backend

    def write(contents: Contents) -> None:
        data, notes = contents
        # No other format holds every state, so its complex numbers may go as bytes.
        is_state = not isinstance(data, Stream) and STATE in data
        extended = is_state or tables.is_table(notes)
        with with_progress(data, label) as counted:
            save_file(path, Contents(counted, notes), name, shard_size, extended=extended)

    found = backend.run(entries.Find.of(name=name))
    if found is not None and found.role == "table":
        tables.save(open_table(session, name), write)
    elif found is not None and found.role == "group":
        write(Contents(*group_contents(backend, backend.run(groups.GetGroup(prefix=name)))))
    else:
        handle = found or backend.run(entries.Get(name=name))
        with reading_named(backend, handle) as (current, stream):
            write(Contents(stream, Notes(attributes.from_text(current.attrs))))
