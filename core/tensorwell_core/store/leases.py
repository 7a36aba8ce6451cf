"""Holding storages for clients that cannot pin them. A hold is a hidden name."""

import time
from collections.abc import Iterable, Mapping

from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.reclaimer import Reclaimer

CACHE = "\tcache"
"""The lease whose holds give way when memory runs out. No client can spell it."""


class Leases:
    """Each hold has a ticket of its own, so a late release cannot undo a newer hold."""

    def __init__(self, catalog: Catalog, pins: Pins, reclaimer: Reclaimer) -> None:
        self._catalog = catalog
        self._pins = pins
        self._reclaimer = reclaimer

    def update(
        self, lease: str, seconds: float, hold: Mapping[str, int], release: Iterable[str] = ()
    ) -> None:
        """Start or renew a lease, hold storages by ticket, and release other tickets."""
        self._catalog.write(self._update, lease, seconds, hold, release)

    def end(self, lease: str) -> None:
        self._catalog.write(self._end, lease)

    def held(self, lease: str, ticket: str | None = None) -> dict[str, int]:
        """Storage ids by ticket: all of a lease's, or one."""
        sql = "SELECT ticket, storage FROM holds WHERE lease = ?"
        if ticket is None:
            return dict(self._catalog.rows(sql, (lease,)))
        return dict(self._catalog.rows(sql + " AND ticket = ?", (lease, ticket)))

    def shed_cache(self, needed: int) -> bool:
        """Free the oldest storage that only the cache has, unless all would leave too little."""
        sql = """SELECT ticket, id, size FROM holds JOIN storages ON id = storage
                 WHERE lease = ? AND names + storages.holds = 1 ORDER BY id"""
        board, cached = self._catalog.board, self._catalog.rows(sql, (CACHE,))
        if needed > board.capacity - board.charged + sum(size for *_, size in cached):
            return False
        for ticket, storage_id, _ in cached:
            if not self._pins.is_pinned(storage_id):
                self._catalog.write(self._release, CACHE, ticket)
                self._catalog.write(self._reclaimer.drain_pool)
                return True
        return False

    def reap(self) -> None:
        sql = "SELECT id FROM leases WHERE expires <= ?"
        for (lease,) in self._catalog.rows(sql, (time.time(),)):
            self._catalog.write(self._end, lease, expired_by=time.time())

    def _update(
        self, lease: str, seconds: float, hold: Mapping[str, int], release: Iterable[str]
    ) -> None:
        rows = self._catalog.rows
        rows("INSERT OR REPLACE INTO leases VALUES (?, ?)", (lease, time.time() + seconds))
        for ticket, storage_id in hold.items():
            if rows("SELECT 1 FROM storages WHERE id = ? AND NOT pooled", (storage_id,)):
                rows("UPDATE storages SET holds = holds + 1 WHERE id = ?", (storage_id,))
                self._release(lease, ticket)  # a retried request holds again
                rows("INSERT INTO holds VALUES (?, ?, ?)", (lease, ticket, storage_id))
        for ticket in release:
            self._release(lease, ticket)

    def _end(self, lease: str, expired_by: float = float("inf")) -> None:
        rows = self._catalog.rows
        if rows("SELECT 1 FROM leases WHERE id = ? AND expires <= ?", (lease, expired_by)):
            for (ticket,) in rows("SELECT ticket FROM holds WHERE lease = ?", (lease,)):
                self._release(lease, ticket)
            rows("DELETE FROM leases WHERE id = ?", (lease,))

    def _release(self, lease: str, ticket: str) -> None:
        held = "FROM holds WHERE lease = ? AND ticket = ?"
        for (storage_id,) in self._catalog.rows(f"SELECT storage {held}", (lease, ticket)):
            self._catalog.rows(f"DELETE {held}", (lease, ticket))
            self._reclaimer.release(storage_id, "holds")
