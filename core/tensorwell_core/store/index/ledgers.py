"""The index's tables beside names and storages. Whatever changes one runs in a transaction."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from tensorwell_core.names import beyond
from tensorwell_core.store.index.database import Database, Queries, Row, Transaction
from tensorwell_core.store.index.schema import StorageRecord

CopyRole: TypeAlias = Literal["replica", "cache"]

_HOLD, _LEASES_HOLDS, _COPY = (
    (f"SELECT storage, (SELECT names FROM storages WHERE id = storage) {rows}", f"DELETE {rows}")
    for rows in (
        "FROM holds WHERE lease = ? AND ticket = ?",
        "FROM holds WHERE lease = ?",
        "FROM copies WHERE blob = ?",
    )
)


class Holds(Queries):
    """What keeps a storage that has neither a name nor a pin: a lease, or the cluster.

    Each `add` and `drop` returns the storages that have lost a hold and have no name.
    """

    def is_held(self, storage_id: int) -> bool:
        return bool(self._rows("SELECT 1 FROM storages WHERE id = ? AND holds", (storage_id,)))

    def renew(self, lease: str, expires: float) -> None:
        self._change("INSERT OR REPLACE INTO leases VALUES (?, ?)", (lease, expires))

    def leases(self, prefix: str, expired_by: float = math.inf) -> list[str]:
        sql = "SELECT id FROM leases WHERE id >= ? AND id < ? AND expires <= ?"
        return [lease for (lease,) in self._rows(sql, (prefix, beyond(prefix), expired_by))]

    def of_lease(self, lease: str) -> dict[str, int]:
        return dict(self._rows("SELECT ticket, storage FROM holds WHERE lease = ?", (lease,)))

    def all(self) -> list[Row]:
        """Each with its lease, or None for the cluster, and its storage."""
        return self._rows("SELECT lease, storage FROM holds UNION SELECT NULL, storage FROM copies")

    def is_held_between(self, storage_id: int, low: str, high: str) -> bool:
        sql = "SELECT 1 FROM holds WHERE lease >= ? AND lease < ? AND storage = ? LIMIT 1"
        return bool(self._rows(sql, (low, high, storage_id)))

    def add(self, lease: str, ticket: str, storage_id: int) -> list[int]:
        """Unless the storage is gone. A retried request holds again, which drops the first hold."""
        if not self._count(storage_id):
            return []
        sql, row = "INSERT OR IGNORE INTO holds VALUES (?, ?, ?)", (lease, ticket, storage_id)
        if self._change(sql, row):
            return []
        dropped = self.drop(lease, ticket)
        self._change(sql, row)
        return dropped

    def drop(self, lease: str, ticket: str) -> list[int]:
        return self._drop(_HOLD, lease, ticket)

    def drop_lease(self, lease: str) -> list[int]:
        self._header.leases_ended += 1
        self._change("DELETE FROM leases WHERE id = ?", (lease,))
        return self._drop(_LEASES_HOLDS, lease)

    def copy_of(self, blob_id: int) -> int | None:
        rows = self._rows("SELECT storage FROM copies WHERE blob = ?", (blob_id,))
        return int(rows[0][0]) if rows else None

    def copies(self) -> dict[int, CopyRole]:
        return dict(self._rows("SELECT blob, role FROM copies"))

    def cached(self) -> list[tuple[int, int, int, bool]]:
        """Blob, storage, bytes, and whether nothing else has it; the oldest first."""
        sql = """SELECT blob, id, size, names + holds = 1 FROM copies JOIN storages ON id = storage
                 WHERE role = 'cache' ORDER BY id"""
        return self._rows(sql)

    def add_copy(self, blob_id: int, storage_id: int, role: CopyRole) -> list[int]:
        if not self._count(storage_id):
            return []
        dropped = self.drop_copy(blob_id)
        self._change("INSERT INTO copies VALUES (?, ?, ?)", (blob_id, storage_id, role))
        return dropped

    def drop_copy(self, blob_id: int) -> list[int]:
        return self._drop(_COPY, blob_id)

    def _count(self, storage_id: int) -> int:
        return self._change("UPDATE storages SET holds = holds + 1 WHERE id = ?", (storage_id,))

    def _drop(self, statements: tuple[str, str], *parameters: object) -> list[int]:
        select, delete = statements
        held, unnamed = self._rows(select, parameters), []
        self._change(delete, parameters)
        for storage_id, names in held:
            self._change("UPDATE storages SET holds = holds - 1 WHERE id = ?", (storage_id,))
            if not names:
                unnamed.append(storage_id)
        return unnamed


class Unsettled(Queries):
    """The names whose record in the disk directory is behind the index."""

    def __init__(self, database: Database, writer: Transaction) -> None:
        super().__init__(database)
        self._writer = writer

    def note(self, name: str | None, storage: StorageRecord) -> None:
        """The name has gained or lost that storage."""
        if storage.file is not None:
            header = self._header
            self._writer.on_rollback.append((setattr, header, "disk_behind", header.disk_behind))
            header.disk_behind = True
            row = (header.next_number(), name, storage.id)
            self._change("INSERT INTO unsettled VALUES (?, ?, ?)", row)

    def note_history(self, name: str) -> None:
        """A record has the name's `ttl` and `keep`, even if a version in memory has set them."""
        kept = (
            "JOIN (SELECT storage FROM history WHERE name = ?) ON id = storage AND on_disk LIMIT 1"
        )
        for storage in self._storages(kept, name) if self._header.disk_adopted else ():
            self.note(name, storage)

    def has_name(self, name: str | None) -> bool:
        sql = "SELECT 1 FROM unsettled WHERE name = ifnull(?, name) LIMIT 1"
        return bool(self._rows(sql, (name,)))

    def has_storage(self, storage_id: int) -> bool:
        return bool(self._rows("SELECT 1 FROM unsettled WHERE storage = ? LIMIT 1", (storage_id,)))

    def changes(self) -> dict[str, int]:
        return dict(self._rows("SELECT name, max(change) FROM unsettled GROUP BY name"))

    def drop(self, changes: dict[str, int]) -> None:
        for row in changes.items():
            self._change("DELETE FROM unsettled WHERE name = ? AND change <= ?", row)


class Tokens(Queries):
    """Documents by a token's hash, for the service to make sense of."""

    def __init__(self, database: Database, write: Callable[..., int]) -> None:
        """`write` runs a change as a transaction of its own."""
        super().__init__(database)
        self._write = write

    def find(self, digest: str) -> str | None:
        rows = self._rows("SELECT document FROM tokens WHERE digest = ?", (digest,))
        return str(rows[0][0]) if rows else None

    def all(self) -> dict[str, str]:
        return dict(self._rows("SELECT digest, document FROM tokens"))

    def add(self, digest: str, document: str) -> None:
        self._write(self._change, "INSERT OR REPLACE INTO tokens VALUES (?, ?)", (digest, document))

    def remove(self, digest: str) -> bool:
        return bool(self._write(self._change, "DELETE FROM tokens WHERE digest = ?", (digest,)))
