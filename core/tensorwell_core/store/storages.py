"""The lower half of an open store: storages and transactions, with no rule about names."""

from collections.abc import Callable

from tensorwell_core.store.backing.base import Backing
from tensorwell_core.store.backing.disk import Disk
from tensorwell_core.store.backing.shm import SharedMemory
from tensorwell_core.store.budget import Budget
from tensorwell_core.store.index.audit import Audit
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.ledgers import Holds
from tensorwell_core.store.lifetime import Lifetime
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.recency import Recency
from tensorwell_core.store.transaction import Writer
from tensorwell_core.store.versions import Versions


class Storages:
    def __init__(
        self,
        database: Database,
        store_id: str,
        recover: Callable[[], None],
        remind: Callable[[], None],
    ) -> None:
        """`recover` runs after a writer was killed, and `remind` has the janitor come soon."""
        self.database, self.header, self.remind = database, database.header, remind
        self.writer = writer = Writer(database, recover)
        self.index = index = Index(database, writer)
        self.audit = Audit(database)
        self.holds = Holds(database)
        self.budget = Budget(database)
        self.memory = memory = SharedMemory(database, writer, self.budget, remind)
        self.disk = Disk(database, writer, self.budget, index.unsettled, store_id)
        self.backings: dict[str, Backing] = {"shm": memory, "meta": memory, "disk": self.disk}
        self.pins = Pins(database, index, self.backings)
        self.versions = Versions(index, writer, self.pins, remind)
        self.lifetime = Lifetime(index, writer, self.pins, self.backings, remind)
        self.recency = Recency(database, index, writer)


class Part:
    """One of the upper half, which has the lower half at hand."""

    def __init__(self, storages: Storages) -> None:
        self._database, self._header = storages.database, storages.header
        self._index, self._audit, self._holds = storages.index, storages.audit, storages.holds
        self._writer, self._budget, self._remind = storages.writer, storages.budget, storages.remind
        self._backings, self._disk = storages.backings, storages.disk
        self._pins, self._lifetime = storages.pins, storages.lifetime
        self._versions, self._recency = storages.versions, storages.recency
