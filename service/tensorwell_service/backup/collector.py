"""Reading every name of a store that may be in use into a backup's files."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import tensorwell as tw
from tensorwell._files import one_version, tables
from tensorwell_core import attributes, dtypes
from tensorwell_core.errors import Conflict, InvalidArgument, NotFound, TensorwellError, Timeout
from tensorwell_core.formats.contents import Contents, Notes
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.members import group_contents
from tensorwell_core.operations import entries, groups
from tensorwell_core.rules import overlap
from tensorwell_core.rules.memory_formats import is_dense
from tensorwell_core.stream import Stream
from tensorwell_service.backup import manifest as m
from tensorwell_service.backup.files import Writer

_ROUNDS = 4
# What concerns one name. Anything else, such as a full disk or a lost service, ends the backup.
_UNREADABLE = (NotFound, Conflict, InvalidArgument, Timeout)


class Collector:
    """Each name is looked up anew in its turn, so it may have changed or gone by then."""

    def __init__(self, store: tw.Store, writer: Writer) -> None:
        self._store, self._backend = store, store._backend
        self._writer = writer
        self._manifest = m.Manifest(time.time(), writer.files)
        self._group_files: dict[int, list[str]] = {}
        self._tensors: dict[int, list[Handle]] = defaultdict(list)
        """By the id of their storage."""
        self._failures: list[tuple[Handle, TensorwellError]] = []

    def take(self, listed: list[Handle], list_again: Callable[[], Iterable[Handle]]) -> m.Manifest:
        """Further rounds take what was renamed, or replaced by another kind, before its turn."""
        tried = {found.storage.id for found in listed}
        newest = max(tried, default=0)
        for rounds_left in reversed(range(_ROUNDS)):
            self._add(listed)
            missed = self._judge_failures(is_last=not rounds_left)
            tried -= {found.storage.id for found in missed}
            missed_names = {found.name for found in missed}
            settled = {*self._manifest.names, *self._manifest.left_out}
            listed = [
                found
                for found in list_again()
                if found.name not in settled
                and (
                    found.name in missed_names
                    or (found.storage.id <= newest and found.storage.id not in tried)
                )
            ]
            if not listed:
                break
            tried |= {found.storage.id for found in listed}
        self._writer.finish()
        return self._manifest

    def _add(self, listed: list[Handle]) -> None:
        for found in listed:
            if found.role not in ("group", "table"):
                self._tensors[found.storage.id].append(found)
        for found in listed:
            if found.role in ("group", "table"):
                add = self._add_group if found.role == "group" else self._add_table
                with self._noting_failure([found]):
                    add(str(found.name))
        for sharers in self._tensors.values():
            for handles in self._by_storage(sharers):
                with self._noting_failure(handles):
                    self._add_tensors(handles)
        self._tensors.clear()

    @contextmanager
    def _noting_failure(self, handles: list[Handle]) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            self._failures += ((handle, error.with_traceback(None)) for handle in handles)

    def _judge_failures(self, *, is_last: bool) -> list[Handle]:
        """Returns those that had merely changed. A damaged name raises `NotFound` too."""
        changed = []
        for handle, error in self._failures:
            now = self._backend.run(entries.Find(name=str(handle.name)))
            is_final = is_last and not isinstance(error, NotFound)
            if now and (now.bound == handle.bound or is_final):
                self._manifest.left_out[str(handle.name)] = str(error)
            else:
                changed.append(handle)
        self._failures.clear()
        return changed

    def _add_group(self, name: str) -> None:
        current = self._backend.run(groups.GetGroup(prefix=name))
        versions = [*self._earlier_versions(name, current), current]
        keys = (key for version in versions for key in version.members)
        longest = max((len(key.encode()) for key in keys), default=0)
        saved = [self._add_version(name, version) for version in versions]
        self._manifest.groups.append(
            m.Group(name, saved, longest, current.keep, current.whole.expires)
        )
        for version in versions:
            self._add_links_into(version)

    def _earlier_versions(self, name: str, current: GroupHandle) -> Iterator[GroupHandle]:
        """Oldest first."""

        def kept() -> list[int]:
            history = self._backend.run(groups.History(prefix=name))
            return [it.version for it in history if it.version < current.whole.version]

        for version in sorted(kept()) if current.keep > 1 else ():
            try:
                yield self._backend.run(groups.GetGroup(prefix=name, version=version))
            except NotFound as error:
                if version in kept():
                    self._manifest.left_out[name] = f"only its version {version}: {error}"

    def _add_version(self, name: str, group: GroupHandle) -> m.Version:
        storage = group.whole.storage
        members, notes = group_contents(self._backend, group)
        if storage.id not in self._group_files:
            _check_restorable(member.layout for member in members.values())
            self._group_files[storage.id] = self._writer.add_members(name, members, notes)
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
        table = self._store.table(name)

        def write(contents: Contents) -> list[str]:
            members = cast("Mapping[str, Stream]", contents.data)
            return self._writer.add_members(name, members, contents.notes)

        [file] = tables.save(table, write)
        self._manifest.tables.append(m.Table(name, file, table._handle.expires))

    def _by_storage(self, sharers: list[Handle]) -> list[list[Handle]]:
        """These names as they are now. Some may have been replaced since they were listed."""
        storages: dict[tuple[int, int], list[Handle]] = defaultdict(list)
        for sharer in sharers:
            with self._noting_failure([sharer]):
                handle = self._backend.run(entries.Get(name=str(sharer.name)))
                _check_restorable([handle.layout])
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
            with one_version.reading_named(self._backend, named) as (current, stream):
                yield [current], current, stream
        else:
            carrier = named.view(layout)
            with one_version.reading(self._backend, carrier) as stream:
                yield handles, Handle(named.storage, layout, named.name, attrs=named.attrs), stream


def _check_restorable(layouts: Iterable[Layout]) -> None:
    """A dtype from a package that is missing would fail the whole restore."""
    for dtype in {layout.dtype for layout in layouts}:
        dtypes.resolve(dtype.name)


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
