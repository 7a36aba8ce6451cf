"""Names and storages, and the one cache of them. Whatever changes one runs in a transaction."""

import time
from collections.abc import Iterator
from functools import cache, partial

from msgspec.structs import replace

from tensorwell_core import fibers
from tensorwell_core.binding import Kind, kind_of_role
from tensorwell_core.errors import TensorwellError
from tensorwell_core.handle import Member
from tensorwell_core.lazy import cached_attribute
from tensorwell_core.limits import MAX_GROUP_MEMBERS
from tensorwell_core.store.header import SLOTS
from tensorwell_core.store.index.accounts import Accounts
from tensorwell_core.store.index.database import DAMAGED, Database, Queries, Row, Transaction
from tensorwell_core.store.index.ledgers import Unsettled
from tensorwell_core.store.index.schema import (
    Entry,
    NameRecord,
    StorageRecord,
    decode_layout,
    decode_members,
    decode_name,
    encode,
    read_storage,
)

_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 1024
_CACHED_MANIFESTS = 256
# Few enough that this process's other threads hardly wait for the database.
_ROWS_AT_A_TIME = 1000

_COLUMNS = "SELECT name, kind, s.names, s.facts, n.facts"
_SELECT = f"{_COLUMNS} FROM names n JOIN storages s ON id = storage "
_BY_NAME = _SELECT + "WHERE name = ?"
_SELECT_HISTORY = """
SELECT name, 'group', s.names, s.facts, h.facts FROM history h JOIN storages s ON id = storage
WHERE name = ?1
AND bound <= (SELECT bound FROM history WHERE name = ?1 ORDER BY bound DESC LIMIT 1 OFFSET ?2)
ORDER BY bound DESC
"""
# A plus keeps SQLite from planning the statement anew for each value.
_ALIVE = "(expires = 0 OR expires > +?)"


class Manifest:
    """A group's members, which never change."""

    def __init__(self, members: dict[str, Member]) -> None:
        self.members = members

    @cached_attribute
    def sorted_keys(self) -> list[str]:
        return sorted(self.members)


class Index(Queries):
    def __init__(self, database: Database, writer: Transaction) -> None:
        super().__init__(database)
        self.accounts = Accounts(database, writer)
        self.unsettled = Unsettled(database, writer)
        self._writer = writer
        self._changed, self._totals = database.header.changed, database.header.totals
        self._cache: dict[str | int, Entry] = {}
        database.on_disconnect.append(self._cache.clear)
        self._cached_bytes = 0
        self._expected: dict[int, Entry] = {}
        self._manifests: dict[tuple[int, int | None], Manifest] = {}

    # Look-ups. See Note [Slots].

    def is_current(self, entry: Entry) -> bool:
        return self._changed[entry.storage.id % SLOTS] <= entry.seen

    def still_holds(self, entry: Entry) -> bool:
        """Also while a transaction on its storage is open, if that was so when it was read."""
        changed = self._changed[entry.storage.id % SLOTS]
        return changed <= entry.seen or self._header.sequence == entry.seen

    def cached(self, key: str | int) -> Entry | None:
        """By name, or by storage id."""
        entry = self._cache.get(key)
        if entry is not None and self._changed[entry.storage.id % SLOTS] <= entry.seen:
            return entry
        return None

    def remember(self, entry: Entry) -> None:
        self._cached_bytes += _ENTRY_BYTES + len(entry.attrs or "")
        if self._cached_bytes > _CACHE_BYTES:
            self._cache.clear()
            self._cached_bytes = 0
        self._cache[entry.name or entry.storage.id] = entry

    def expect(self, entry: Entry) -> None:
        """Remember it on commit, so that the writer need not look up what it has just written."""
        if len(self._expected) > _ROWS_AT_A_TIME:  # of transactions that were rolled back
            self._expected.clear()
        self._expected[entry.storage.id] = entry
        self._writer.on_commit.append((self._confirm, entry))

    def name(self, name: str) -> Entry | None:
        """Also one that has expired, but no member of a group."""
        entry = self.cached(name)
        if entry is not None:
            return None if entry.record.role == "member" else entry
        while True:
            seen = self._header.sequence
            rows = self._rows(_BY_NAME, (name,))
            if not rows:
                return None
            if entry := self.entry(rows[0], seen):
                self.remember(entry)
                return entry

    def storage(self, storage_id: int) -> Entry | None:
        if entry := self.cached(storage_id):
            return entry
        seen = self._header.sequence
        for storage in self._storages("WHERE id = ?", storage_id):
            self.remember(entry := Entry(seen, storage, decode_layout(storage.layout)))
        return entry

    def preload(self, names: list[str]) -> None:
        """Cache some names by one query, which is quicker than one for each."""
        seen, marks = self._header.sequence, ", ".join("?" * len(names))
        for row in self._rows(f"{_SELECT} WHERE name IN ({marks})", names):
            if entry := self.entry(row, seen):
                self.remember(entry)

    def groups_named(self, names: list[str]) -> list[Row]:
        return self._rows(_groups_among(len(names)), names) if names else []

    def between(
        self, low: str, high: str, kind: Kind | None = None, *, first: int, expired: bool = False
    ) -> Iterator[Row]:
        """Rows that start with a name and its kind, in order. `entry` decodes one."""
        only = f"AND kind = '{kind}' AND kind != 'tensor'" if kind else ""
        sql = f"{_SELECT} WHERE name >= ? AND name < ? AND {_ALIVE} {only} ORDER BY name LIMIT +?"
        length = min(first, _ROWS_AT_A_TIME)
        while True:
            rows = self._rows(sql, (low, high, 0 if expired else time.time(), length))
            yield from rows
            if len(rows) < length:
                return
            low, length = rows[-1][0] + "\1", min(2 * length, _ROWS_AT_A_TIME)

    def entry(self, row: Row, seen: int = -1) -> Entry | None:
        """None if the name has been replaced since the row was read, and its attributes gone."""
        record, attrs = decode_name(row[4]), None
        if record.has_attrs:
            found = self._rows("SELECT attrs FROM attributes WHERE bound = ?", (record.bound,))
            if not found:
                if row in self._rows(_BY_NAME, (row[0],)) and seen == self._header.sequence:
                    raise TensorwellError(DAMAGED)
                return None
            attrs = found[0][0]
        storage = read_storage(row[2], row[3])
        layout = decode_layout(record.layout or storage.layout)
        return Entry(seen, storage, layout, row[0], record, attrs)

    def history(self, name: str, skip: int = 0) -> list[Entry]:
        """The versions before the present one, newest first."""
        seen = self._header.sequence
        entries = (self.entry(row, seen) for row in self._rows(_SELECT_HISTORY, (name, skip)))
        return [entry for entry in entries if entry]

    def history_length(self, name: str) -> int:
        return int(self._rows("SELECT count(*) FROM history WHERE name = ?", (name,))[0][0])

    def manifest(self, storage: StorageRecord) -> Manifest | None:
        """None if the storage is gone."""
        key = (storage.id, storage.members)  # a draft may gain members when it is published
        if manifest := self._manifests.get(key):
            return manifest
        for (blob,) in self._rows("SELECT manifest FROM members WHERE storage = ?", (storage.id,)):
            decode = partial(decode_members, blob)
            is_long = (storage.members or 0) > _ROWS_AT_A_TIME and not self._database.is_busy
            manifest = Manifest(fibers.off_loop(decode) if is_long else decode())
            cached = sum(count or 0 for _, count in list(self._manifests))
            if len(self._manifests) >= _CACHED_MANIFESTS or cached > MAX_GROUP_MEMBERS // 4:
                self._manifests.clear()
            self._manifests[key] = manifest
        if not manifest and storage.members is not None and self.storage(storage.id):
            raise TensorwellError(DAMAGED)
        return manifest

    def expired(self, length: int) -> list[str]:
        sql = "SELECT name FROM names WHERE expires > 0 AND expires <= ? LIMIT +?"
        return [name for (name,) in self._rows(sql, (time.time(), length))]

    def next_expiry(self) -> float | None:
        [(expires,)] = self._rows("SELECT min(expires) FROM names WHERE expires > 0")
        return None if expires is None else float(expires)

    def loose(self, length: int, below: int = 1 << 62) -> list[StorageRecord]:
        """The newest storages that have no name and no hold."""
        loose = "INDEXED BY unnamed WHERE names = 0 AND holds = 0"
        return self._storages(f"{loose} AND id < ? ORDER BY id DESC LIMIT +?", below, length)

    def unnamed_bytes(self) -> int:
        sql = "SELECT sum(size) FROM storages INDEXED BY unnamed WHERE names = 0 AND NOT on_disk"
        return int(self._rows(sql)[0][0] or 0)

    def is_named_between(self, storage_id: int, low: str, high: str) -> bool:
        sql = "SELECT 1 FROM {} WHERE name >= ? AND name < ? AND storage = ? LIMIT 1"
        return any(self._rows(sql.format(t), (low, high, storage_id)) for t in ("history", "names"))

    # Changes.

    def add_storage(self, storage: StorageRecord) -> None:
        self.touch(storage.id)
        on_disk = 0 if storage.file is None else 1
        row = (storage.id, storage.names, storage.size, on_disk, encode(storage).decode())
        self._change("INSERT INTO storages VALUES (?, ?, 0, ?, ?, ?)", row)
        self._count_bytes(storage, storage.size)
        if self._header.limits:
            self.accounts.post(None, storage)

    def update_storage(self, old: StorageRecord, **changes: object) -> StorageRecord:
        self.replace_storage(old, new := replace(old, **changes))
        return new

    def replace_storage(self, old: StorageRecord, new: StorageRecord) -> None:
        self.touch(old.id)
        facts = encode(new).decode()
        if new.names == old.names and new.size == old.size:
            self._change("UPDATE storages SET facts = ? WHERE id = ?", (facts, old.id))
        else:
            sql = "UPDATE storages SET names = ?, size = ?, facts = ? WHERE id = ?"
            self._change(sql, (new.names, new.size, facts, old.id))
            self._count_bytes(old, new.size - old.size)
        if self._header.limits:
            self.accounts.post(old, new)

    def drop_storage(self, storage: StorageRecord) -> bool:
        """Unless something holds it."""
        self.touch(storage.id)
        if not self._change("DELETE FROM storages WHERE id = ? AND holds = 0", (storage.id,)):
            return False
        if storage.members is not None:
            self._change("DELETE FROM members WHERE storage = ?", (storage.id,))
            self._manifests.pop((storage.id, storage.members), None)
        self._count_bytes(storage, -storage.size)
        if self._header.limits:
            self.accounts.post(storage, None)
        return True

    def set_members(self, storage_id: int, manifest: bytes) -> None:
        self._change("INSERT OR REPLACE INTO members VALUES (?, ?)", (storage_id, manifest))

    def add_name(
        self, name: str, record: NameRecord, storage: StorageRecord, attrs: str | None
    ) -> None:
        """The row takes the place of any that `drop_name` has left."""
        self._count_name(name, record, storage, 1)
        kind = kind_of_role(record.role)
        row = (name, storage.id, kind, record.expires or 0, encode(record).decode())
        self._change("INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?, ?)", row)
        if attrs is not None:
            self._change("INSERT INTO attributes VALUES (?, ?)", (record.bound, attrs))

    def update_name(self, entry: Entry, record: NameRecord) -> None:
        self.touch(entry.storage.id)
        sql = "UPDATE names SET facts = ? WHERE name = ?"
        self._change(sql, (encode(record).decode(), entry.name))

    def set_attrs(self, entry: Entry, attrs: str | None) -> None:
        self._drop_attrs(entry)
        self.update_name(entry, replace(entry.record, has_attrs=attrs is not None))
        self.unsettled.note(entry.name, entry.storage)
        if attrs is not None:
            self._change("INSERT INTO attributes VALUES (?, ?)", (entry.record.bound, attrs))

    def drop_name(self, entry: Entry, *, leave_row: bool = False) -> None:
        self._count_name(entry.name, entry.record, entry.storage, -1)
        if not leave_row:
            self._change("DELETE FROM names WHERE name = ?", (entry.name,))
        self._drop_attrs(entry)

    def move_to_history(self, entry: Entry) -> None:
        """Its row is left for the successor to replace."""
        self._count_name(entry.name, entry.record, entry.storage, -1)
        row = (entry.name, entry.record.bound, entry.storage.id, encode(entry.record).decode())
        self._change("INSERT INTO history VALUES (?, ?, ?, ?)", row)

    def drop_from_history(self, entry: Entry) -> None:
        sql = "DELETE FROM history WHERE name = ? AND bound = ?"
        self._change(sql, (entry.name, entry.record.bound))
        self._drop_attrs(entry)
        self.unsettled.note(entry.name, entry.storage)

    def rename_history(self, old: str, new: str) -> list[Entry]:
        self._change("UPDATE history SET name = ? WHERE name = ?", (new, old))
        moved = self.history(new)
        for entry in moved:
            self.unsettled.note(old, entry.storage)
            self.unsettled.note(new, entry.storage)
        return moved

    def touch(self, storage_id: int) -> None:
        self._expected.pop(storage_id, None)  # a later step of the same transaction
        self._changed[storage_id % SLOTS] = self._header.sequence + 1

    def _confirm(self, entry: Entry) -> None:
        if self._expected.get(entry.storage.id) is entry:
            self.remember(self._expected.pop(entry.storage.id))

    def _drop_attrs(self, entry: Entry) -> None:
        if entry.record.has_attrs:
            self._change("DELETE FROM attributes WHERE bound = ?", (entry.record.bound,))

    def _count_bytes(self, storage: StorageRecord, nbytes: int) -> None:
        if storage.file is None:
            self._totals.charged += nbytes
        else:
            self._totals.disk += nbytes

    def _count_name(
        self, name: str | None, record: NameRecord, storage: StorageRecord, sign: int
    ) -> None:
        self.touch(storage.id)
        if storage.file is not None:
            self.unsettled.note(name, storage)
        if record.role == "group":
            self._totals.groups += sign
            self._totals.tensors += sign * (storage.members or 0)
        elif record.role != "table":
            self._totals.tensors += sign


@cache
def _groups_among(count: int) -> str:
    return f"{_SELECT} WHERE name IN ({', '.join('?' * count)}) AND kind = 'group'"
