"""Holding storages for the cluster: this node's replicas, and the copies that it caches."""

from collections.abc import Iterable

from tensorwell_core.errors import NotFound
from tensorwell_core.handle import Handle
from tensorwell_core.store.index.ledgers import CopyRole
from tensorwell_core.store.storages import Part

__all__ = ["Copies", "CopyRole"]


class Copies(Part):
    """Of the cluster's blobs. Cached ones give way when memory runs out."""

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
