"""Making a backup of a store that may be in use."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import tensorwell as tw
from tensorwell import _one_version, _table_files
from tensorwell_core import attributes, dtypes
from tensorwell_core.devices import DISK
from tensorwell_core.errors import Conflict, NotFound
from tensorwell_core.formats.contents import Contents, Notes
from tensorwell_core.formats.progress import progress_bar
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.members import group_contents
from tensorwell_core.operations import entries, groups
from tensorwell_core.rules import overlap
from tensorwell_core.rules.memory_formats import is_dense
from tensorwell_core.stream import Stream
from tensorwell_service.backup import folder as folders
from tensorwell_service.backup import manifest as m
from tensorwell_service.backup.files import Writer
from tensorwell_service.backup.subject import UNFINISHED, Subject


def back_up(subject: Subject, folder: Path, *, skip_disk: bool) -> tuple[Path, m.Manifest]:
    """Add a backup to the folder, and then remove the one that it supersedes."""
    store, backend = subject.store, subject.store._backend
    folder.mkdir(parents=True, exist_ok=True)
    with folders.locked(folder, to_write=True):
        listed = list(subject.names())
        _check_worth(listed, folders.whole_backups(folder), backend.store_id)
        listed = [found for found in listed if not (skip_disk and found.storage.device is DISK)]
        sizes = {found.storage.id: found.layout.nbytes for found in listed}
        with (
            folders.adding_backup(folder, backend.store_id) as (partial, whole),
            progress_bar("backing up", sum(sizes.values())) as advance,
        ):
            manifest = _Backup(store, Writer(partial, advance)).take(listed)
            manifest.tokens = subject.token_hashes()
            manifest.limits = [m.Limit(it.prefix, it.size, it.evict) for it in store.limits()]
            manifest.write(partial)
    return whole, manifest


def _check_worth(listed: list[Handle], earlier: list[Path], store_id: str) -> None:
    if any(found.name == UNFINISHED for found in listed):
        raise Conflict(
            "a restore into this store has not finished: restore again, or give it up with "
            f"`tensorwell rm -r '{UNFINISHED}'`"
        )
    is_empty = all(found.storage.device is DISK for found in listed)
    if is_empty and earlier and not folders.was_in(earlier[-1], store_id):
        raise Conflict(
            f"this store has nothing in memory, and was not restored from {earlier[-1]}: restore "
            "that, or back up into another folder"
        )


class _Backup:
    """Each name is looked up anew in its turn, and one that has gone by then is left out."""

    def __init__(self, store: tw.Store, writer: Writer) -> None:
        self._store, self._backend = store, store._backend
        self._writer = writer
        self._manifest = m.Manifest(time.time(), writer.files)
        self._group_files: dict[int, list[str]] = {}
        self._tensors: dict[int, list[Handle]] = defaultdict(list)
        """By the id of their storage."""

    def take(self, listed: list[Handle]) -> m.Manifest:
        for found in listed:
            if found.role not in ("group", "table"):
                self._tensors[found.storage.id].append(found)
        for found in listed:
            if found.role == "group":
                self._add_group(str(found.name))
            elif found.role == "table":
                self._add_table(str(found.name))
        for sharers in self._tensors.values():
            for handles in self._by_storage(sharers):
                self._add_tensors(handles)
        self._writer.finish()
        return self._manifest

    def _add_group(self, name: str) -> None:
        try:
            versions = [current := self._backend.run(groups.GetGroup(prefix=name))]
            history = self._backend.run(groups.History(prefix=name)) if current.keep > 1 else []
        except NotFound:
            return
        for earlier in history:
            if earlier.version < current.whole.version:
                with suppress(NotFound):
                    get = groups.GetGroup(prefix=name, version=earlier.version)
                    versions.insert(0, self._backend.run(get))
        keys = (key for version in versions for key in version.members)
        longest = max((len(key.encode()) for key in keys), default=0)
        saved = [self._add_version(name, version) for version in versions]
        self._manifest.groups.append(
            m.Group(name, saved, longest, current.keep, current.whole.expires)
        )

    def _add_version(self, name: str, group: GroupHandle) -> m.Version:
        storage = group.whole.storage
        members, notes = group_contents(self._backend, group)
        if storage.id not in self._group_files:
            for dtype in {member.layout.dtype for member in members.values()}:
                dtypes.resolve(dtype)  # one from a package that is missing could not be restored
            self._group_files[storage.id] = self._writer.add_members(name, members, notes)
            self._add_links_into(group)
        files, attrs = self._group_files[storage.id], dict(notes.attrs) or None
        return m.Version(files, storage.device.name, attrs, group.key, group.by_once)

    def _add_links_into(self, group: GroupHandle) -> None:
        storage = group.whole.storage
        if links := self._tensors.pop(storage.id, None):
            keys = {
                (storage.start + start, layout.nbytes): key
                for key, (layout, start) in group.members.items()
            }
            file = self._group_files[storage.id][0]
            for link in links:
                key = keys[link.storage.start, link.storage.capacity]
                link_name = _tensor_name(link)
                self._manifest.member_links.append(
                    m.MemberLink(link_name, file, key, storage.device.name)
                )

    def _add_table(self, name: str) -> None:
        try:
            table = self._store.table(name)
        except NotFound:
            return

        def write(contents: Contents) -> list[str]:
            members = cast("Mapping[str, Stream]", contents.data)
            return self._writer.add_members(name, members, contents.notes)

        [file] = _table_files.save(table, write)
        self._manifest.tables.append(m.Table(name, file, table._handle.expires))

    def _by_storage(self, sharers: list[Handle]) -> list[list[Handle]]:
        """These names as they are now. Some may have been replaced since they were listed."""
        storages: dict[tuple[int, int], list[Handle]] = defaultdict(list)
        for sharer in sharers:
            with suppress(NotFound):
                handle = self._backend.run(entries.Get(name=str(sharer.name)))
                storages[handle.storage.id, handle.storage.start].append(handle)
        return list(storages.values())

    def _add_tensors(self, handles: list[Handle]) -> None:
        values, first = None, handles[0]
        has_data = first.storage.allocated and first.storage.device.holds_data
        if has_data and any(handle.layout.numel for handle in handles):
            with self._reading(handles) as (handles, carrier, stream):
                key, notes = str(carrier.name), Notes(attributes.from_text(carrier.attrs))
                file = self._writer.add_tensor(key, stream, notes)
                values = m.Values(file, key, m.Geometry.of(carrier.layout))
        storage = handles[0].storage
        self._manifest.tensors.append(
            m.Tensors(
                list(map(_tensor_name, handles)),
                storage.capacity,
                values,
                storage.device.name,
                storage.dynamism,
                not storage.allocated,
            )
        )

    @contextmanager
    def _reading(self, handles: list[Handle]) -> Iterator[tuple[list[Handle], Handle, Stream]]:
        """One read that has the elements of all these names, and which of them it is called."""
        named, layout = _carrier(handles)
        if len(handles) == 1 and layout == named.layout:
            with _one_version.reading_named(self._backend, named) as (current, stream):
                yield [current], current, stream
        else:
            carrier = named.view(layout)
            with _one_version.reading(self._backend, carrier) as stream:
                yield handles, Handle(named.storage, layout, named.name, attrs=named.attrs), stream


def _carrier(handles: list[Handle]) -> tuple[Handle, Layout]:
    """A name whose own elements include all the others', or else the bytes that they span."""
    used = [handle for handle in handles if handle.layout.numel]
    start = min(handle.layout.offset * handle.layout.dtype.itemsize for handle in used)
    end = max(handle.layout.end for handle in used)
    is_alone = len({handle.layout for handle in used}) == 1
    for handle in sorted(used, key=lambda handle: handle.role != "tensor"):
        layout = overlap.without_repeats(handle.layout)
        covers = is_dense(layout) and layout.nbytes == end - start
        if covers or (is_alone and not overlap.overlaps_itself(layout)):
            return handle, layout
    return used[0], contiguous(dtypes.UINT8, (end - start,), start)


def _tensor_name(handle: Handle) -> m.TensorName:
    geometry, attrs = m.Geometry.of(handle.layout), attributes.from_text(handle.attrs) or None
    return m.TensorName(str(handle.name), geometry, handle.role, attrs, handle.expires)
