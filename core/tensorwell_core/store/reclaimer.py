"""Taking back storages that nobody has, and pooling the large ones. See Note [Pins].

Every method runs inside a transaction. A successful probe keeps its exclusive lock until after
the commit, so a reader that gets the file next also sees that it was freed.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Literal

from tensorwell_core.errors import OutOfMemory
from tensorwell_core.limits import GiB, KiB
from tensorwell_core.memory import descriptors, locks
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.pins import Pins

POOL_MIN_BYTES = 128 * KiB
POOL_IDLE_SECONDS = 5.0
_POOL_MAX_BYTES = 4 * GiB
_POOL_MAX_FILES = 32
# Each probe holds a descriptor until its transaction ends.
SWEEP_LENGTH = 16

_LOOSE = "FROM storages INDEXED BY loose WHERE names = 0 AND holds = 0"


class Reclaimer:
    def __init__(self, catalog: Catalog, pins: Pins, remind: Callable[[], None]) -> None:
        self._catalog = catalog
        self._pins = pins
        self._remind = remind
        catalog.recoveries.append(self.recover)

    def release(self, storage_id: int, reference: Literal["names", "holds"]) -> None:
        """Drop one name or one lease's hold, and take the storage back if that was all."""
        sql = "SELECT names + holds, size, file FROM storages WHERE id = ?"
        [(references, size, file)] = self._catalog.rows(sql, (storage_id,))
        can_probe = file is None and len(self._catalog.effects.files) < SWEEP_LENGTH
        if references == 1 and can_probe and self._reclaim(storage_id, size, file):
            return
        sql = f"UPDATE storages SET {reference} = {reference} - 1 WHERE id = ?"
        self._catalog.rows(sql, (storage_id,))
        if references == 1:
            self._remind()

    def sweep(self, length: int = SWEEP_LENGTH, below: int = 1 << 62) -> int | None:
        """Probe the newest unnamed storages. Returns where to go on, if there may be more."""
        sql = f"SELECT id, size, file {_LOOSE} AND pooled = 0 AND id < ? ORDER BY id DESC LIMIT ?"
        rows = self._catalog.rows(sql, (below, length))
        # The disk directory may still name the file, and a reboot would go by that.
        unsettled = "SELECT 1 FROM unsettled WHERE storage = ? LIMIT 1"
        for storage_id, size, file in rows:
            if file is None or not self._catalog.rows(unsettled, (storage_id,)):
                self._reclaim(storage_id, size, file)
        return rows[-1][0] if len(rows) == length else None

    def recycle(self, size: int, new_path: str) -> FileIO | None:
        """Move the pooled file closest to `size` to `new_path`, and open it."""
        sql = (
            f"SELECT id, size {_LOOSE} AND pooled > 0 AND size BETWEEN ?1 / 2 AND ?1 * 2 "
            "ORDER BY abs(size - ?1), pooled DESC LIMIT 1"
        )
        for storage_id, old_size in self._catalog.rows(sql, (size,)):
            self._forget(storage_id, old_size)
            try:
                os.rename(self._pins.path(storage_id, None), new_path)
            except FileNotFoundError:
                return None
            self._catalog.effects.created.append(new_path)
            return descriptors.open_file(new_path)
        return None

    def drain_pool(self, idle_seconds: float = 0) -> None:
        sql = f"SELECT id, size {_LOOSE} AND pooled > 0 AND pooled <= ?"
        cutoff = time.time() - idle_seconds if idle_seconds else float("inf")
        for storage_id, size in self._catalog.rows(sql, (cutoff,)):
            self._evict(storage_id, size)

    def has_loose(self, *, pooled: bool = True) -> bool:
        """Whether any storage has no name and no lease. `pooled` counts the pool too."""
        which = "" if pooled else "AND pooled = 0"
        return bool(self._catalog.rows(f"SELECT 1 {_LOOSE} {which} LIMIT 1"))

    def recover(self) -> int:
        """Recount after a killed transaction, and remove the files that it left without a row."""
        sizes: dict[int, int] = dict(
            self._catalog.rows("SELECT id, size FROM storages WHERE file IS NULL")
        )
        self._catalog.board.charged = sum(sizes.values())
        freed = 0
        with suppress(FileNotFoundError), os.scandir(self._pins.folder) as files:
            for file in files:
                if file.name.isdecimal() and int(file.name) not in sizes:
                    freed += file.stat().st_size
                    os.unlink(file)
        return freed

    def _reclaim(self, storage_id: int, size: int, file: str | None) -> bool:
        if storage_id in self._pins.live or (file is not None and not self._pins.sees_disk()):
            return False
        path = self._pins.path(storage_id, file)
        effects = self._catalog.effects
        try:
            probe = descriptors.open_file(path)
        except FileNotFoundError:
            size_matches = False
        else:
            if not locks.try_flock(probe.fileno(), fcntl.LOCK_EX):
                probe.close()
                return False
            effects.files.append(probe)
            size_matches = size >= POOL_MIN_BYTES and probe.seek(0, os.SEEK_END) == size
        if not (file is None and size_matches and self._pool(storage_id, size)):
            self._forget(storage_id, size if file is None else 0)
            effects.removed.append(path)
        return True

    def _pool(self, storage_id: int, size: int) -> bool:
        room = min(_POOL_MAX_BYTES, self._catalog.board.capacity // 2) - size
        if room < 0:
            return False
        sql = f"SELECT id, size {_LOOSE} AND pooled > 0 ORDER BY pooled DESC"
        for position, (other_id, other_size) in enumerate(self._catalog.rows(sql), 2):
            room -= other_size
            if room < 0 or position > _POOL_MAX_FILES:
                self._evict(other_id, other_size)
        sql = "UPDATE storages SET names = 0, holds = 0, pooled = ? WHERE id = ?"
        self._catalog.rows(sql, (time.time(), storage_id))
        self._remind()
        return True

    def _evict(self, storage_id: int, size: int) -> None:
        self._forget(storage_id, size)
        path = self._pins.path(storage_id, None)
        self._catalog.effects.removed.append(path)
        with suppress(OSError, OutOfMemory):  # so that the pages go at a close that holds no lock
            self._catalog.effects.files.append(descriptors.open_file(path))

    def _forget(self, storage_id: int, size: int) -> None:
        self._catalog.rows("DELETE FROM storages WHERE id = ?", (storage_id,))
        self._catalog.effects.charged -= size
