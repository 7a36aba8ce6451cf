"""The disk device, whose directory outlives the store.

The catalog notes which of the directory's records are behind, and `settle` writes them outside the
catalog's lock, since syncing is slow. Whoever comes next finishes what a killed process left. A new
store adopts the records that it finds, unless the store that has them is open in some process.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from tensorwell_core.errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    Unavailable,
)
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.memory import locks, pages
from tensorwell_core.memory.region import Region
from tensorwell_core.names import Binding
from tensorwell_core.store import tables
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.directory import Directory
from tensorwell_core.store.disk_records import FORMAT, Record, Records
from tensorwell_core.store.namespace import Namespace
from tensorwell_core.store.pins import disk_missing, pin_of
from tensorwell_core.store.schema import SELECT_UNNAMED, to_handle

_ON_DISK = "FROM storages WHERE file IS NOT NULL"


class Disk:
    def __init__(self, catalog: Catalog, namespace: Namespace, store_id: str) -> None:
        self._catalog = catalog
        self._namespace = namespace
        self._store_id = store_id
        self._hold: tuple[int, Region] | None = None
        self._link = Path(catalog.directory / "disk")  # so that every process finds it
        self._records = Records(Directory(str(self._link), catalog.directory.rights))
        catalog.recoveries.append(self.remove_strays)

    @property
    def is_used(self) -> bool:
        return bool(self._catalog.board.disk_adopted)

    @property
    def is_reachable(self) -> bool:
        """Whether this process sees the directory, and it is still this store's."""
        adoption = self._catalog.board.disk_adopted
        if not adoption:
            return True
        if self._hold is None or self._hold[0] != adoption:
            with suppress(FileNotFoundError, PermissionError):
                self._hold = (adoption, self._records.hold(self._catalog.lock_timeout))
        return self._records.exist() and not self._was_taken_over()

    def enter(self) -> None:
        """When a process opens the store: hold the directory, or forget one that was lost."""
        if not self.is_reachable and self._was_taken_over():
            self.leave()
            self._catalog.write(self._forget_if_taken_over)

    def leave(self) -> None:
        self._hold = None

    def use(self, path: str) -> None:
        rights = self._catalog.directory.rights
        with pages.reporting_full(path, 0):
            directory = Directory.prepare(path, FORMAT, rights.group, rights)
            Records(directory).create()
            if not (self.is_used and _leads_to(self._link, directory)):
                self._catalog.write(self._adopt, directory)
        self.enter()

    def open_to(self, group: int) -> None:
        if self._records.exist():
            self._records.open_to(group)

    def new_file(self, label: str) -> str:
        if not self.is_used:
            raise InvalidArgument(
                "the disk device needs a directory: disk_dir=, --disk-dir or TENSORWELL_DISK_DIR"
            )
        if not self.is_reachable:
            raise disk_missing()
        return self._records.new_file(label)

    def flush(self, handle: Handle) -> None:
        with pin_of(handle).open() as file, pages.reporting_full(str(self._link), 0):
            os.fsync(file)  # this also writes the pages that were changed through mappings

    def is_behind(self, name: str | None = None) -> bool:
        sql = "SELECT 1 FROM unsettled WHERE name = ifnull(?, name) LIMIT 1"
        return self.is_used and bool(self._catalog.rows(sql, (name,)))

    def settle(self, name: str | None = None) -> bool:
        """Make the records durable and equal to the catalog, if that of `name`, or any, is behind.

        A process that does not see the directory leaves this to one that does.
        """
        if not (self.is_behind(name) and self.is_reachable):
            return False
        catalog = self._catalog
        with locks.KeyLock(catalog.open_file("claims")) as lock:
            locks.poll(lambda: lock.try_acquire("disk"), catalog.lock_timeout, "the disk")
            changes = catalog.rows("SELECT name, max(change) FROM unsettled GROUP BY name")
            failures = self._write_records([change[0] for change in changes])
            done = [change for change in changes if change[0] not in failures]
            sql = "DELETE FROM unsettled WHERE name = ? AND change <= ?"
            catalog.write(catalog.execute_many, sql, done)
        for failed, cause in failures.items():
            if name in (None, failed):
                raise Unavailable(
                    f"{failed!r} has changed, but will not outlast a reboot until the disk "
                    f"directory takes its record: {cause}"
                )
        return True

    def unsettle_faulty_records(self) -> list[str]:
        """Inside a transaction: the names whose record was removed or changed from outside."""
        if not (self.is_used and self.is_reachable):
            return []
        sql = """SELECT name, id, file FROM names JOIN storages ON id = storage
                 WHERE file IS NOT NULL AND role != 'member'
                 AND name NOT IN (SELECT name FROM unsettled)"""
        faulty = []
        for name, storage_id, file in self._catalog.rows(sql):
            record = self._records.find(name)
            if record is None or record.storage.storage.file != file:
                tables.unsettle(self._catalog, name, storage_id)
                faulty.append(name)
        return faulty

    def remove_strays(self) -> int:
        if not (self.is_used and self.is_reachable):
            return 0
        files = {file for (file,) in self._catalog.rows(f"SELECT file {_ON_DISK}")}
        return self._records.remove_strays(files)

    def _write_records(self, names: list[str]) -> dict[str, str | None]:
        """Returns why some failed. Removals come first: they free space and clear the way."""
        records = {name: self._describe(name) for name in names}
        failures = {}
        for name in sorted(records, key=lambda name: records[name] is not None):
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
        while (handle := self._namespace.find(name)) and handle.storage.file is not None:
            rows = self._catalog.rows(SELECT_UNNAMED + "WHERE id = ?", (handle.storage.id,))
            entry = tables.select_group(self._catalog, handle) if handle.role == "group" else handle
            if rows and entry:  # or else it was replaced meanwhile
                return Record(to_handle(rows[0]), entry)
        return None

    def _was_taken_over(self) -> bool:
        return self._records.owner not in (None, self._store_id)

    def _forget_if_taken_over(self) -> None:
        if self._was_taken_over():
            self._forget()
            self._catalog.effects.on_commit.append(self._detach)

    def _forget(self) -> None:
        """Drop the rows, and leave the files alone."""
        for table in ("names", "holds"):
            self._catalog.rows(f"DELETE FROM {table} WHERE storage IN (SELECT id {_ON_DISK})")
        self._catalog.rows(f"DELETE {_ON_DISK}")
        self._catalog.rows("DELETE FROM unsettled")

    def _detach(self) -> None:
        self._catalog.board.disk_adopted = 0
        self._link.unlink(missing_ok=True)

    def _adopt(self, directory: Directory) -> None:
        catalog, records = self._catalog, Records(directory)
        files = catalog.rows(f"SELECT file {_ON_DISK}")
        was_moved = not self._records.exist() and any(
            os.path.exists(directory / file) for (file,) in files
        )
        if was_moved and records.owner == self._store_id:
            self._point_at(directory)
        if files and not self._was_taken_over():
            if _leads_to(self._link, directory):  # moved, or its adopter died or just finished
                catalog.board.disk_adopted = catalog.board.next_number()
                return
            in_use = catalog.rows(f"SELECT 1 {_ON_DISK} AND names + holds")
            if self._records.exist() or (in_use and not was_moved):
                raise Conflict(
                    "this store has tensors in another disk directory; delete them first"
                )
        self._forget()
        with records.passing_to(self._store_id):
            self._adopt_records(list(records))
        if (group := directory.rights.group) is not None:
            with suppress(PermissionError):  # it is someone else's, who has let us in
                records.open_to(group)
        self._point_at(directory)
        catalog.effects.on_commit.append(self._finish_adoption)

    def _point_at(self, directory: Directory) -> None:
        self._detach()
        self._link.symlink_to(directory.path)

    def _adopt_records(self, records: list[Record]) -> None:
        catalog = self._catalog
        if records:
            # The last store gave out versions that no record has, though fewer than one a µs.
            versions = (record.named.version for record in records)
            catalog.board.counter = max(catalog.board.counter, time.time_ns() // 1000, *versions)
        ids: dict[str | None, int] = {}
        for record in records:
            storage, layout = record.storage.storage, record.storage.layout
            if storage.file not in ids:
                ids[storage.file] = storage.id = catalog.board.next_number()
                tables.insert_storage(catalog, storage, layout, storage.end, 0, deterministic=True)
            self._adopt_name(record, ids[storage.file])
        catalog.rows("DELETE FROM unsettled")

    def _adopt_name(self, record: Record, storage_id: int) -> None:
        record.named.storage.id = storage_id
        binding = Binding(str(record.named.name))
        tables.add_name(self._catalog, storage_id)
        try:
            if isinstance(record.entry, GroupHandle):
                self._namespace.bind_group(binding, record.entry)
            else:
                self._namespace.bind(binding, record.entry)
        except (AlreadyExists, Conflict, InvalidArgument) as error:
            raise Conflict(f"the disk directory also has {binding.name!r}: {error}") from error

    def _finish_adoption(self) -> None:
        self._catalog.board.disk_adopted = self._catalog.board.next_number()
        self.remove_strays()


def _leads_to(link: Path, directory: Directory) -> bool:
    with suppress(OSError):
        return link.samefile(directory.path)
    return False
