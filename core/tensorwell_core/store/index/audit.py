"""The statements that visit the whole index: for recovery, `check` and the disk's handover."""

from collections.abc import Iterator

from tensorwell_core.errors import TensorwellError
from tensorwell_core.store.header import SLOTS
from tensorwell_core.store.index.database import DAMAGED, Queries
from tensorwell_core.store.index.schema import StorageRecord, decode_name, encode, read_storage

_HIGHEST_NUMBER = """
SELECT ifnull(max(id), 0) FROM (SELECT id FROM storages UNION ALL SELECT change FROM unsettled)
"""
_MISCOUNTED = """
WITH named AS (SELECT storage FROM names UNION ALL SELECT storage FROM history),
     held AS (SELECT storage FROM holds UNION ALL SELECT storage FROM copies)
SELECT id, ifnull(n.total, 0), ifnull(h.total, 0) FROM storages
LEFT JOIN (SELECT storage, count(*) AS total FROM named GROUP BY storage) n ON n.storage = id
LEFT JOIN (SELECT storage, count(*) AS total FROM held GROUP BY storage) h ON h.storage = id
WHERE names != ifnull(n.total, 0) OR holds != ifnull(h.total, 0)
"""
_GONE = "storage NOT IN (SELECT id FROM storages)"


class Audit(Queries):
    def is_intact(self) -> bool:
        try:
            return self._rows("PRAGMA integrity_check(1)") == [("ok",)]
        except TensorwellError as error:
            if str(error) == DAMAGED:
                return False
            raise

    def storages(self, *, on_disk: bool | None = None) -> list[StorageRecord]:
        return self._storages("WHERE on_disk = ifnull(?, on_disk)", on_disk)

    def named_storages(self) -> Iterator[tuple[str, str, StorageRecord]]:
        """Each name, or kept version, with its kind and its storage."""
        sql = """SELECT name, kind, names, facts FROM storages JOIN (SELECT name, kind, storage
                 FROM names UNION SELECT name, 'group', storage FROM history) ON id = storage"""
        return ((name, kind, read_storage(*rest)) for name, kind, *rest in self._rows(sql))

    def is_disk_in_use(self) -> bool:
        return bool(self._rows("SELECT 1 FROM storages WHERE on_disk AND names + holds"))

    def highest_number(self) -> int:
        bound = (decode_name(facts).bound for (facts,) in self._rows("SELECT facts FROM names"))
        written = (storage.written for storage in self.storages())
        return int(max(0, self._rows(_HIGHEST_NUMBER)[0][0], *bound, *written))

    # These run in a transaction.

    def recount_totals(self) -> None:
        header, totals = self._header, self._header.totals
        sql = "SELECT on_disk, sum(size) FROM storages GROUP BY on_disk"
        sizes: dict[int, int] = dict(self._rows(sql))
        totals.charged, totals.disk = sizes.get(0, 0), sizes.get(1, 0)
        counts: dict[str, int] = dict(self._rows("SELECT kind, count(*) FROM names GROUP BY kind"))
        groups = "JOIN (SELECT storage FROM names WHERE kind = 'group') ON id = storage"
        members = sum(group.members or 0 for group in self._storages(groups))
        totals.tensors = counts.get("tensor", 0) + members
        totals.groups = counts.get("group", 0)
        header.disk_behind = bool(self._rows("SELECT 1 FROM unsettled LIMIT 1"))

    def recount_references(self) -> int:
        self._touch_all()
        miscounted = self._rows(_MISCOUNTED)
        for key, *counts in miscounted:
            self._change("UPDATE storages SET names = ?, holds = ? WHERE id = ?", (*counts, key))
        return len(miscounted)

    def drop_stale_holds(self) -> int:
        sql = f"DELETE FROM holds WHERE {_GONE} OR lease NOT IN (SELECT id FROM leases)"
        return self._change(sql) + self._change(f"DELETE FROM copies WHERE {_GONE}")

    def drop_names_without_storage(self) -> list[tuple[str, str]]:
        """No look-up finds such a name, so nobody else could delete it. Gives names and kinds."""
        self._touch_all()
        lost = self._rows(f"SELECT name, kind, facts FROM names WHERE {_GONE}")
        self._change(f"DELETE FROM names WHERE {_GONE}")
        orphans = f"FROM history WHERE {_GONE} OR name NOT IN (SELECT name FROM names)"
        older = self._rows(f"SELECT facts {orphans}")
        self._change(f"DELETE {orphans}")
        for *_, facts in (*lost, *older):
            self._change("DELETE FROM attributes WHERE bound = ?", (decode_name(facts).bound,))
        self._change(f"DELETE FROM members WHERE {_GONE}")
        return [(name, kind) for name, kind, _ in lost]

    def forget_disk(self) -> None:
        """Drop the rows, and leave the files alone."""
        if self._change("DELETE FROM storages WHERE on_disk"):
            self.drop_names_without_storage()
            self.drop_stale_holds()
            self.recount_references()
        self._change("DELETE FROM unsettled")
        self.recount_totals()

    def raise_versions(self, version: int) -> None:
        """Of every mutable storage, for when the slots were lost."""
        for storage in self.storages():
            if not storage.frozen:
                storage.torn |= storage.pending > 0
                storage.written, storage.pending = version, 0
                row = (encode(storage).decode(), storage.id)
                self._change("UPDATE storages SET facts = ? WHERE id = ?", row)

    def _touch_all(self) -> None:
        for slot in range(SLOTS):
            self._header.changed[slot] = self._header.sequence + 1
