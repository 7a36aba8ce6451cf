"""Holding storages for those who cannot pin them: clients over HTTP, and handles in transit."""

import time
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from tensorwell_core.store.storages import Part, Storages

LOAN = "\tloan "
"""How the lease of a handle in transit begins. No client can spell it."""
_REMEMBERED = 1024


class Lease(NamedTuple):
    """What a client says of its lease, beside a request. Results are held as `KEY/STEP`."""

    id: str
    seconds: float
    hold: Mapping[str, int] = MappingProxyType({})
    """Storage ids by ticket. Each hold has its own, so a late release cannot undo a newer one."""
    release: Collection[str] = ()
    answered: Collection[str] = ()
    """Retry keys that will not come again."""


class Leases(Part):
    def __init__(self, storages: Storages) -> None:
        super().__init__(storages)
        self._renewed: dict[str, tuple[int, float]] = {}
        """By this process: how many leases had ended by then, and when it expires."""

    def update(self, lease: str, seconds: float, hold: Mapping[str, int]) -> None:
        """Start or renew a lease, and hold storages by ticket."""

        def change() -> None:
            self.renew(lease, seconds)
            self.exchange(lease, hold, ())

        self._writer.run(change)

    def renew(self, lease: str, seconds: float) -> None:
        """Within a transaction, and in each that adds a hold: the lease may have ended since."""
        ended, expires = self._header.leases_ended, time.time() + seconds
        ended_then, expires_then = self._renewed.get(lease, (-1, 0))
        if ended_then != ended or not 0 <= expires - expires_then < min(seconds / 50, 1):
            if len(self._renewed) >= _REMEMBERED:
                self._renewed.clear()
            self._holds.renew(lease, expires)
            self._writer.on_commit.append((self._renewed.__setitem__, lease, (ended, expires)))

    def exchange(self, lease: str, hold: Mapping[str, int], release: Iterable[str]) -> None:
        """Within a transaction."""
        for ticket, storage_id in hold.items():
            self.hold(lease, ticket, storage_id)
        for ticket in release:
            if unnamed := self._holds.drop(lease, ticket):
                self._lifetime.after_holds(unnamed)

    def hold(self, lease: str, ticket: str, storage_id: int) -> None:
        """Within a transaction."""
        if unnamed := self._holds.add(lease, ticket, storage_id):
            self._lifetime.after_holds(unnamed)

    def held(self, lease: str) -> dict[str, int]:
        return self._holds.of_lease(lease)

    def end(self, lease: str) -> None:
        self._writer.run(self._end, lease)

    def reap(self, prefix: str = "") -> None:
        """End overdue leases. Only a running service knows that a client could have renewed."""
        if self._holds.leases(prefix, time.time()):
            self._writer.run(lambda: self._end(*self._holds.leases(prefix, time.time())))

    def _end(self, *leases: str) -> None:
        for lease in leases:
            self._lifetime.after_holds(self._holds.drop_lease(lease))
