"""Holding storages for those who cannot pin them: clients over HTTP, and the cluster."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from tensorwell_core.errors import NotFound
from tensorwell_core.handle import Handle
from tensorwell_core.store.header import Header
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.ledgers import CopyRole, Holds
from tensorwell_core.store.lifetime import Lifetime
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.transaction import Writer
from tensorwell_core.store.versions import Versions

__all__ = ["LOAN", "Copies", "CopyRole", "Lease", "Leases"]

LOAN = "\tloan "
"""How the lease of a handle in transit begins. No client can spell it."""


class Lease(NamedTuple):
    """What a client says of its lease, beside a request. Results are held as `KEY/STEP`."""

    id: str
    seconds: float
    hold: Mapping[str, int] = MappingProxyType({})
    """Storage ids by ticket. Each hold has its own, so a late release cannot undo a newer one."""
    release: Collection[str] = ()
    answered: Collection[str] = ()
    """Retry keys that will not come again."""


class Leases:
    def __init__(self, holds: Holds, writer: Writer, lifetime: Lifetime) -> None:
        self._holds = holds
        self._writer = writer
        self._lifetime = lifetime

    def update(
        self, lease: str, seconds: float, hold: Mapping[str, int], release: Iterable[str] = ()
    ) -> None:
        """Start or renew a lease, hold storages by ticket, and release other tickets."""
        self._writer.run(self.apply, lease, seconds, hold, release)

    def apply(
        self, lease: str, seconds: float, hold: Mapping[str, int], release: Iterable[str]
    ) -> None:
        """`update`, within a transaction."""
        self._holds.renew(lease, seconds, slack=min(seconds / 50, 1))
        for ticket, storage_id in hold.items():
            self.hold(lease, ticket, storage_id)
        for ticket in release:
            self._lifetime.after_holds(self._holds.drop(lease, ticket))

    def hold(self, lease: str, ticket: str, storage_id: int) -> None:
        """Within a transaction."""
        self._lifetime.after_holds(self._holds.add(lease, ticket, storage_id))

    def held(self, lease: str) -> dict[str, int]:
        return self._holds.of_lease(lease)

    def end(self, lease: str) -> None:
        self._writer.run(self._end, lease)

    def reap(self, prefix: str = "") -> None:
        """End overdue leases. Only a running service knows that a client could have renewed."""
        if self._holds.overdue(prefix):
            self._writer.run(lambda: list(map(self._end, self._holds.overdue(prefix))))

    def _end(self, lease: str) -> None:
        self._lifetime.after_holds(self._holds.drop_lease(lease))


class Copies:
    """This node's copies of the cluster's blobs. Cached ones give way when memory runs out."""

    def __init__(
        self,
        header: Header,
        index: Index,
        holds: Holds,
        writer: Writer,
        pins: Pins,
        versions: Versions,
        lifetime: Lifetime,
    ) -> None:
        self._header = header
        self._index = index
        self._holds = holds
        self._writer = writer
        self._pins = pins
        self._versions = versions
        self._lifetime = lifetime

    def keep(self, blob_id: int, handle: Handle, role: CopyRole) -> None:
        holds, storage_id = self._holds, handle.storage.id
        self._writer.run(
            lambda: self._lifetime.after_holds(holds.add_copy(blob_id, storage_id, role))
        )

    def open(self, blob_id: int) -> Handle | None:
        """The blob as pinned bytes, if it is here."""
        entry = self._index.storage(self._holds.copy_of(blob_id) or 0)
        try:
            pin = entry and self._pins.pin(entry)
        except NotFound:  # its file was removed
            return None
        if not (entry and pin):
            return None
        handle = self._versions.handle(entry)
        handle.storage.keeper = pin
        return handle

    def drop(self, blob_ids: Iterable[int]) -> None:
        def change(doomed: list[int]) -> None:
            for blob_id in doomed:
                self._lifetime.after_holds(self._holds.drop_copy(blob_id))

        self._writer.run(change, list(blob_ids))

    def roles(self) -> dict[int, CopyRole]:
        return self._holds.copies()

    def cached_bytes(self) -> int:
        return sum(size for _, _, size, _ in self._holds.cached())

    def shed(self, needed: int) -> bool:
        """Free the oldest storage that only the cache has, unless all would leave too little."""
        cached = [row for row in self._holds.cached() if row[3]]
        free = self._header.capacity - self._header.totals.charged
        if needed > free + sum(size for _, _, size, _ in cached):
            return False
        for blob_id, storage_id, _, _ in cached:
            entry = self._index.storage(storage_id)
            if entry and not self._pins.is_pinned(entry.storage):
                self.drop([blob_id])
                return True
        return False
