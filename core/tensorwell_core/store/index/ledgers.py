"""The index's tables beside names and storages. Whatever changes one runs in a transaction."""

import time
from collections.abc import Callable
from typing import Literal, TypeAlias

from tensorwell_core.limits import MAX_RECEIPTS, RECEIPT_SECONDS
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.index.schema import StorageRecord

CopyRole: TypeAlias = Literal["replica", "cache"]

_RECEIPT_BYTES = 256
_PRUNED_AT_ONCE = 512
_HOLD, _LEASES_HOLDS, _COPY = (
    (f"SELECT storage, (SELECT names FROM storages WHERE id = storage) {rows}", f"DELETE {rows}")
    for rows in (
        "FROM holds WHERE lease = ? AND ticket = ?",
        "FROM holds WHERE lease = ?",
        "FROM copies WHERE blob = ?",
    )
)


class _Table:
    def __init__(self, database: Database) -> None:
        self._rows, self._change = database.rows, database.change
        self._header = database.header


class Holds(_Table):
    """What keeps a storage that has neither a name nor a pin: a lease, or the cluster.

    Each `add` and `drop` returns the storages that have lost a hold and have no name.
    """

    def is_held(self, storage_id: int) -> bool:
        return bool(self._rows("SELECT 1 FROM storages WHERE id = ? AND holds", (storage_id,)))

    def renew(self, lease: str, seconds: float) -> None:
        self._change("INSERT OR REPLACE INTO leases VALUES (?, ?)", (lease, time.time() + seconds))

    def overdue(self, low: str = "") -> list[str]:
        sql = "SELECT id FROM leases WHERE expires <= ? AND substr(id, 1, ?) = ?"
        return [lease for (lease,) in self._rows(sql, (time.time(), len(low), low))]

    def has_lease(self, low: str, high: str) -> bool:
        return bool(self._rows("SELECT 1 FROM leases WHERE id >= ? AND id < ?", (low, high)))

    def of_lease(self, lease: str) -> dict[str, int]:
        return dict(self._rows("SELECT ticket, storage FROM holds WHERE lease = ?", (lease,)))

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


class Receipts(_Table):
    """The results of steps that changed something, within a fixed budget."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.answered: list[str] = []
        """Requests that will not come again. Dropping their receipts is worth no transaction."""

    def of(self, request: str) -> dict[int, str]:
        sql = "SELECT step, result FROM receipts WHERE request = ? AND expires > ?"
        return dict(self._rows(sql, (request, time.time())))

    def add(self, request: str, step: int, lease: str, result: str) -> None:
        header = self._header
        self.drop_answered()
        before, end = header.receipts, int(time.time()) + RECEIPT_SECONDS + 1
        number = header.receipts = before + 1 + (len(result) + len(lease)) // _RECEIPT_BYTES
        header.receipts_end = end
        if before // _PRUNED_AT_ONCE != number // _PRUNED_AT_ONCE:
            self.prune()
        sql = "INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?, ?)"
        self._change(sql, (request, step, number, end, lease, result))

    def drop_answered(self) -> None:
        while self.answered:
            self._change("DELETE FROM receipts WHERE request = ?", (self.answered.pop(),))

    def prune(self) -> None:
        """A request keeps all its steps or none, since a retry would apply the others again."""
        sql = """DELETE FROM receipts WHERE request IN (
                     SELECT request FROM receipts GROUP BY request HAVING max(expires) <= ?
                     OR max(number) <= ? AND max(lease) NOT IN (SELECT id FROM leases))"""
        self._change(sql, (now := time.time(), self._header.receipts - MAX_RECEIPTS))
        if self._header.receipts_end <= now:
            self._header.receipts_end = 0


class Unsettled(_Table):
    """The names whose record in the disk directory is behind the index."""

    def note(self, name: str | None, storage: StorageRecord) -> None:
        """The name has gained or lost that storage."""
        if storage.file is not None:
            self._header.disk_behind = True
            row = (self._header.next_number(), name, storage.id)
            self._change("INSERT INTO unsettled VALUES (?, ?, ?)", row)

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


class Tokens(_Table):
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
