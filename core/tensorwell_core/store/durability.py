"""Names on the disk device, whose directory outlives the store.

The index notes which of the directory's records are behind, and `settle` writes them outside the
writers' lock, since syncing is slow. Whoever comes next finishes what a killed process left. A new
store adopts the records that it finds, unless the store that has them is open in some process.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tensorwell_core.errors import AlreadyExists, Conflict, InvalidArgument, Unavailable
from tensorwell_core.handle import GroupHandle
from tensorwell_core.memory import locks, pages
from tensorwell_core.names import Binding, ancestors
from tensorwell_core.store.backing.disk_directory import FORMAT, Record, Records
from tensorwell_core.store.directory import Directory
from tensorwell_core.store.index.schema import (
    Entry,
    StorageRecord,
    decode_layout,
    encode_layout,
    encode_members,
)
from tensorwell_core.store.lookup import Lookup
from tensorwell_core.store.naming import Naming
from tensorwell_core.store.storages import Part, Storages


class Durability(Part):
    def __init__(self, storages: Storages, lookup: Lookup, naming: Naming) -> None:
        super().__init__(storages)
        self._records, self._unsettled = storages.disk.records, storages.index.unsettled
        self._lookup = lookup
        self._naming = naming

    def enter(self) -> None:
        """When a process opens the store: hold the directory, or forget one that was lost."""
        if not self._disk.is_reachable and self._disk.was_taken_over:
            self._disk.leave()
            self._writer.run(self._forget_if_taken_over)

    def use(self, path: str) -> None:
        ownership = self._database.directory.ownership
        with pages.reporting_full(path, 0):
            directory = Directory.prepare(path, FORMAT, ownership.group, ownership)
            Records(directory).create()
            if not (self._disk.is_used and _leads_to(self._disk.link, directory)):
                self._writer.run(self._adopt, directory)
        self.enter()

    def is_behind(self, name: str | None = None) -> bool:
        header = self._header
        return bool(header.disk_behind and header.disk_adopted) and self._unsettled.has_name(name)

    def settle(self, name: str | None = None) -> bool:
        """Make the records durable and equal to the index, if that of `name`, or any, is behind.

        A process that does not see the directory leaves this to one that does.
        """
        if not (self.is_behind(name) and self._disk.is_reachable):
            return False
        with locks.KeyLock(self._database.open_file("claims")) as lock:
            lock.acquire("disk", self._database.lock_timeout, "the disk")
            changes = self._unsettled.changes()
            failures = self._write_records(list(changes))
            done = {key: change for key, change in changes.items() if key not in failures}
            self._writer.run(self._mark_settled, done)
        for failed, cause in failures.items():
            if name in (None, failed):
                raise Unavailable(
                    f"{failed!r} has changed, but will not outlast a reboot until the disk "
                    f"directory takes its record: {cause}"
                )
        return True

    def unsettle_faulty_records(self) -> list[str]:
        """Inside a transaction: the names whose record was removed or changed from outside."""
        if not (self._disk.is_used and self._disk.is_reachable):
            return []
        faulty = []
        for name in {name for name, _, storage in self._audit.named_storages() if storage.file}:
            if (versions := self._versions_on_disk(name)) and not self._unsettled.has_name(name):
                record, storage = self._records.find(name), versions[0].storage
                if record is None or record.storage.storage.file != storage.file:
                    self._unsettled.note(name, storage)
                    faulty.append(name)
        return sorted(faulty)

    def remove_strays(self) -> int:
        if not (self._disk.is_used and self._disk.is_reachable):
            return 0
        return self._records.remove_strays(self._files())

    def _files(self) -> set[str]:
        return {str(storage.file) for storage in self._audit.storages(on_disk=True)}

    def _mark_settled(self, changes: dict[str, int]) -> None:
        self._unsettled.drop(changes)
        if not self._unsettled.has_name(None):
            self._writer.on_commit.append((setattr, self._header, "disk_behind", False))

    def _write_records(self, names: list[str]) -> dict[str, str | None]:
        """Returns why some failed. Removals come last if they can, so a rename loses nothing."""
        records = {name: self._describe(name) for name in names}
        written = {name for name, record in records.items() if record}
        folders = {folder for name in written for folder in ancestors(name)}
        failures = {}
        for name in sorted(records, key=lambda name: _turn(name, written, folders)):
            try:
                if record := records[name]:
                    self._records.write(name, record)
                else:
                    self._records.remove(name)
            except OSError as error:
                failures[name] = error.strerror
        try:
            self._records.sync()
        except OSError as error:
            return dict.fromkeys(names, error.strerror)
        return failures

    def _describe(self, name: str) -> Record | None:
        while versions := self._versions_on_disk(name):
            if record := self._record(versions[0]):  # or else it was replaced meanwhile
                return record._replace(history=tuple(filter(None, map(self._record, versions[1:]))))
        return None

    def _versions_on_disk(self, name: str) -> list[Entry]:
        """Newest first. After a reboot the first is the present one, even if it is not today."""
        entry = self._lookup.entry(name)
        if entry is None or entry.record.role == "member":
            return []
        older = self._index.history(name) if entry.record.keep > 1 else []
        versions = [version for version in (entry, *older) if version.storage.file is not None]
        if versions and versions[0] is not entry:
            record = replace(
                versions[0].record, expires=entry.record.expires, keep=entry.record.keep
            )
            versions[0] = replace(versions[0], record=record)
        return versions

    def _record(self, entry: Entry) -> Record | None:
        handle = self._versions.handle(entry)
        made_for = Entry(entry.seen, entry.storage, decode_layout(entry.storage.layout))
        named = self._lookup.group(entry, handle) if handle.role == "group" else handle
        return Record(self._versions.handle(made_for), named) if named else None

    def _forget_if_taken_over(self) -> None:
        if self._disk.was_taken_over:
            self._audit.forget_disk()
            self._writer.on_commit.append((self._detach,))

    def _detach(self) -> None:
        self._header.disk_adopted = 0
        self._disk.link.unlink(missing_ok=True)

    def _adopt(self, directory: Directory) -> None:
        disk, records, files = self._disk, Records(directory), self._files()
        was_moved = not disk.is_visible and any(os.path.exists(directory / file) for file in files)
        if was_moved and records.owner == disk.store_id:
            self._point_at(directory)
        if files and not disk.was_taken_over:
            if _leads_to(disk.link, directory):  # moved, or its adopter died or just finished
                self._header.disk_adopted = self._header.next_number()
                return
            if disk.is_visible or (self._audit.is_disk_in_use() and not was_moved):
                raise Conflict(
                    "this store has tensors in another disk directory; delete them first"
                )
        self._audit.forget_disk()
        with records.passing_to(disk.store_id):
            self._adopt_records(list(records))
        if (group := directory.ownership.group) is not None:
            with suppress(PermissionError):  # it is someone else's, who has let us in
                records.open_to(group)
        self._point_at(directory)
        self._writer.on_commit.append((self._finish_adoption,))

    def _point_at(self, directory: Directory) -> None:
        self._detach()
        self._disk.link.symlink_to(directory.path)

    def _adopt_records(self, records: list[Record]) -> None:
        self._header.start_from_the_clock(*(record.named.version for record in records))
        ids: dict[str | None, int] = {}
        for record in records:
            for version in record.history:
                version.named.expires = None  # its ttl ended when it was replaced
            for version in (*reversed(record.history), record):
                file = version.storage.storage.file
                ids[file] = ids.get(file) or self._adopt_storage(version)
                self._adopt_name(version, ids[file], getattr(record.entry, "keep", 1))
        self._mark_settled(self._unsettled.changes())

    def _adopt_storage(self, record: Record) -> int:
        found, layout = record.storage.storage, record.storage.layout
        storage = StorageRecord(
            id=self._header.next_number(),
            number=0,
            size=found.end,
            names=0,
            capacity=found.capacity,
            layout=encode_layout(layout),
            bound_bytes=layout.nbytes,
            device=found.device.name,
            dynamism=found.dynamism,
            frozen=found.frozen,
            seed=found.seed,
            start=found.start,
            file=found.file,
        )
        self._index.add_storage(storage)
        return storage.id

    def _adopt_name(self, record: Record, storage_id: int, keep: int) -> None:
        handle, entry = record.named, record.entry
        handle.storage.id = storage_id
        old = self._index.name(str(handle.name))
        replaces = old is not None and old.storage.file is not None  # an earlier version of it
        binding = Binding(str(handle.name), replace=replaces, attrs=handle.attrs, keep=keep)
        try:
            if isinstance(entry, GroupHandle):
                self._index.set_members(storage_id, encode_members(entry.members))
                storage = self._lifetime.add_name(storage_id, members=len(entry.members))
                binding.key, binding.by_once = entry.key, entry.by_once
                self._naming.bind(binding, handle, storage)
            else:
                self._naming.bind(binding, handle, self._lifetime.add_name(storage_id))
        except (AlreadyExists, Conflict, InvalidArgument) as error:
            raise Conflict(f"the disk directory also has {binding.name!r}: {error}") from error

    def _finish_adoption(self) -> None:
        self._header.disk_adopted = self._header.next_number()
        self.remove_strays()


def _turn(name: str, written: set[str], folders: set[str]) -> int:
    """A removal goes first only to clear the way for a group above it, or a name below it."""
    if name in written:
        return 1
    return 0 if name in folders or not written.isdisjoint(ancestors(name)) else 2


def _leads_to(link: Path, directory: Directory) -> bool:
    with suppress(OSError):
        return link.samefile(directory.path)
    return False
