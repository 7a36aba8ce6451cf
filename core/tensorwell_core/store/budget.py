"""The capacity, which storages share with an index that has outgrown its allowance."""

from tensorwell_core.errors import OutOfMemory
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.memory import host, pages
from tensorwell_core.store.index.database import Database

# The default capacity leaves room for this, and for the log.
_INDEX_ALLOWANCE = 4 * MiB
_MEASURED_EVERY = 64 * KiB
_ROW_BYTES = KiB


class Budget:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._header, self._totals = database.header, database.header.totals
        self._unmeasured = 0

    def overhead(self) -> int:
        """What the index takes of the capacity, measured now."""
        return max(self._database.used_bytes() - _INDEX_ALLOWANCE, 0)

    def measure(self) -> None:
        self._header.index_bytes, self._unmeasured = self._database.used_bytes(), 0

    def admit(self, size: int, described: int = 0) -> None:
        """In a transaction that adds `size` bytes of storage, and rows with `described` more.

        Whatever adds to the store may not take the space that deletes rely on.
        """
        header = self._header
        self._unmeasured += _ROW_BYTES + described
        if self._unmeasured >= _MEASURED_EVERY:
            self.measure()
        free = header.capacity - self._totals.charged - header.pool_bytes
        overhead = header.index_bytes + described - _INDEX_ALLOWANCE
        if overhead > 0 and size + overhead > free:
            raise self._exceeded(size + described, free - max(overhead - described, 0))
        if size > free and size:
            raise self._exceeded(size, free)
        if header.ballast_spent:
            self._database.lay_ballast()
        if described >= _MEASURED_EVERY:  # it goes to the log first, and then to the database
            pages.check_room(self._database.directory.path, 2 * described + MiB)

    def _exceeded(self, size: int, free: int) -> OutOfMemory:
        rooms = (host.filesystem_room(self._database.directory.path), host.memory_room())
        tightest = min(rooms, key=lambda room: room.total)
        remedy = f"the capacity (--capacity) and, where that is too small, {tightest.remedy}"
        return pages.out_of_memory(size, free, remedy)
