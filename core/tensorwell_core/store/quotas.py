"""Keeping prefixes within their limits. See Note [Accounts].

A step makes its changes first, and `enforce` then looks at the accounts in the same transaction.
So a replacement is charged the difference, racing writers cannot pass a limit together, and the
rollback of a step that is refused also brings back whatever was evicted for it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorwell_core.errors import OutOfMemory
from tensorwell_core.handle import Limit, Usage
from tensorwell_core.limits import MiB
from tensorwell_core.memory import pages
from tensorwell_core.sizes import format_size
from tensorwell_core.store.index.accounts import (
    EVICTIONS,
    FIRST_EXPIRY,
    HELD,
    PASSING,
    Quota,
    path_of,
)
from tensorwell_core.store.index.schema import Charges, Entry, StorageRecord
from tensorwell_core.store.lifetime import PROBES
from tensorwell_core.store.storages import Part, Storages


class PastLimit(OutOfMemory):
    """Freeing memory elsewhere in the store would not help."""


class Crowded(PastLimit):
    """A token's uploads in progress take as much as its limit, so a further one has to wait."""


class Lingering(PastLimit):
    """The room is taken by storages that only pins keep, as a worker's does while it answers."""


class Quotas(Part):
    """All but `limits`, `usage` and `check_descriptions` run in a transaction."""

    def __init__(self, storages: Storages) -> None:
        super().__init__(storages)
        self._accounts, self._words = storages.index.accounts, storages.header.accounts
        self._next_looks: dict[Quota, int] = {}

    def plan(self, storage: StorageRecord, path: str | None, staged: bool, is_whole: bool) -> None:
        """Complete the record of a storage that is about to be made, or refuse it early.

        An upload may replace as much as it brings, so it is charged only as it gets its name.
        A temporary that would evict is charged only once it is whole, since filling it may fail.
        Until then, a scoped token's uploads have as much room again as its limit.
        """
        accounts = self._accounts
        if path and storage.names:
            storage.charges = accounts.charges(None, path, 1)
            return
        if path:
            self._check_prospect(storage.size, path)
        quotas = accounts.covering(storage.scope) if storage.scope else []
        may_evict_later = not is_whole and any(quota.evict for quota in quotas)
        storage.passing = bool(storage.scope and (path or staged or may_evict_later))
        for quota in quotas:
            if not path and storage.size > quota.size:
                used = 0 if storage.passing else accounts.used(quota)
                raise _past(quota, storage.size, quota.size - used)
            if storage.passing and self._words[quota.account + PASSING] > quota.size:
                raise Crowded(f"out of memory: other uploads fill the limit on {quota.prefix!r}")

    def filled(self, storage_id: int) -> None:
        """Charge a temporary, if `plan` let it pass."""
        if (storage := self._lifetime.record_of(storage_id)).passing:
            self._index.update_storage(storage, passing=False)
            self.enforce(storage_id)

    def named(self, storage: StorageRecord, path: str, expires: float | None) -> StorageRecord:
        """Charge a new name, unless the storage was made with it, and enforce the limits."""
        if storage.file is None and not (storage.names == 1 and storage.charges):
            if storage.names > 1:  # dropping the predecessor may have changed the record
                storage = self._lifetime.record_of(storage.id)
            charges = self._accounts.charges(storage.charges, path, 1)
            if charges != storage.charges or storage.passing:
                storage = self._index.update_storage(storage, charges=charges, passing=False)
        if expires:
            self._accounts.note_expiry(path, expires)
        self.enforce(storage.id)
        return storage

    def renamed(self, versions: list[Entry], old_name: str, new_name: str) -> None:
        """`versions` begins with the present one."""
        role, accounts = versions[0].record.role, self._accounts
        for entry in versions:
            storage = self._lifetime.record_of(entry.storage.id)
            if storage.file is None:
                charges = accounts.charges(storage.charges, path_of(old_name, role), -1)
                charges = accounts.charges(charges, path_of(new_name, role), 1)
                self._index.update_storage(storage, charges=charges)
        if expires := versions[0].record.expires:
            accounts.note_expiry(path_of(new_name, role), expires)
        self.enforce(versions[0].storage.id)

    def enforce(self, storage_id: int, *, may_evict: bool = True) -> bool:
        """At the end of a step that has made, grown or named that storage. Did it evict?"""
        accounts, has_evicted = self._accounts, False
        self._recency.touch(storage_id)
        for quota in accounts.grown():
            if accounts.excess(quota) <= 0 or accounts.growth(quota) <= 0:
                continue  # an inner limit may have evicted for it
            if quota.evict and may_evict and self._evict(quota, storage_id):
                has_evicted = True
                continue
            if (excess := accounts.excess(quota)) > 0:
                size = self._lifetime.record_of(storage_id).size
                asked = min(accounts.growth(quota), size) if accounts.growth(quota) > 0 else size
                if not may_evict:  # room to spare is not worth a wait either
                    raise _past(quota, asked, asked - excess)
                raise self._refusal(quota, asked, asked - excess, storage_id)
        accounts.end_step()
        return has_evicted

    def set(self, prefix: str, size: int | None, evict: bool) -> int:
        """Returns how many names it evicted."""
        accounts = self._accounts
        known = accounts.quotas().get(prefix)
        if size is None:
            if known:
                self._recharge(known, is_lifted=True)
                accounts.drop(known)
            return 0
        quota = accounts.put(prefix, size, evict)
        if not known:
            self._recharge(quota, is_lifted=False)
        self._recency.catch_up()
        evicted = self._evict(quota, 0) if evict and accounts.excess(quota) > 0 else 0
        accounts.end_step()
        return evicted

    def repair(self) -> Iterator[str]:
        """For `check`: count each limit's names anew."""
        accounts = self._accounts
        quotas = list(accounts.quotas().values())
        before = list(map(accounts.used, quotas))
        wanted: dict[int, Charges] = defaultdict(dict)
        for quota in quotas:
            for storage, names in accounts.references(quota.prefix):
                wanted[storage.id][quota.account] = names
        wrong = [it for it in self._audit.storages() if it.charges != wanted.get(it.id)]
        for storage in wrong:
            self._index.update_storage(storage, charges=wanted.get(storage.id))
        if wrong:
            yield f"Recounted the names of {len(wrong)} storages under the limits."
        accounts.add_up()
        for quota, used in zip(quotas, before, strict=True):
            if used != (now := accounts.used(quota)):
                yield f"Corrected the use of {quota.prefix!r} from {used} to {now} bytes."

    def check_descriptions(self, scope: str, adding: int, expect_work: Callable[[], None]) -> None:
        """Before a scoped token adds to the index, which shares the capacity with the storages.

        Measuring a prefix's part visits all its names, so that waits until the whole index has
        grown by as much as the prefix had left.
        """
        index_bytes = self._header.index_bytes
        for quota in self._accounts.covering(scope) if scope else ():
            allowed = max(quota.size // 2, MiB)
            look = min(self._next_looks.get(quota, allowed), index_bytes + allowed)
            if index_bytes + adding > look:
                expect_work()
                left = allowed - self._accounts.described_bytes(quota.prefix)
                if adding > left:
                    raise OutOfMemory(
                        f"out of memory: the names and attributes under {quota.prefix!r} may take "
                        f"{format_size(allowed)}; delete some, or raise that prefix's limit"
                    )
                look = index_bytes + max(left, allowed // 16)
            self._next_looks[quota] = look

    def limits(self) -> list[Limit]:
        accounts, words = self._accounts, self._words
        return [
            Limit(q.prefix, q.size, q.evict, accounts.used(q), words[q.account + EVICTIONS])
            for q in accounts.quotas().values()
        ]

    def usage(self, prefix: str, whole: Usage, limits: list[Limit]) -> Usage:
        """A prefix's part of the store's."""
        accounts = self._accounts
        covering = [limit for limit in limits if prefix.startswith(limit.prefix)]
        capacity = min((limit.size for limit in covering), default=whole.capacity)
        free = min([whole.free, *(max(limit.size - limit.used, 0) for limit in covering)])
        if not prefix:
            return replace(whole, free=free, capacity=min(capacity, whole.capacity))
        named, disk = accounts.sizes(prefix)
        held = sum(found.size for found in accounts.temporaries(prefix) if not found.passing)
        counts = accounts.counts(prefix)
        tensors, groups = counts["tensor"], counts["group"]
        return Usage(named + held, named, held, 0, free, capacity, tensors, groups, disk)

    def _check_prospect(self, size: int, path: str) -> None:
        """Refuse what cannot fit before any work is spent on it. Naming has the last word."""
        name = path.removesuffix("/")
        old = self._index.name(name)
        versions = (old, *self._index.history(name)) if old else ()
        replaced = sum(version.storage.size for version in versions)
        evicts = False
        for quota in self._accounts.covering(path):
            evicts = evicts or quota.evict  # which makes room under the outer ones too
            free = quota.size - (0 if evicts else self._accounts.used(quota) - replaced)
            if size > max(free, replaced):
                raise self._refusal(quota, size, free)

    def _refusal(self, quota: Quota, requested: int, free: int, spared: int = 0) -> PastLimit:
        lingering = sum(
            storage.size
            for storage in self._index.loose(PROBES)
            if storage.scope.startswith(quota.prefix)
            and storage.id != spared
            and not storage.passing
        )
        kind = Lingering if requested <= free + lingering else PastLimit
        return _past(quota, requested, free, kind)

    def _evict(self, quota: Quota, spared: int) -> int:
        """Returns how many names went. What is dead goes before what is merely old.

        `spared` is the storage that needs the room. Unless it gets all of that, nothing goes.
        """
        accounts, words, account = self._accounts, self._words, quota.account
        held = words[account + HELD]
        if held and self._lifetime.sweep() and spared and words[account + HELD] < held:
            # One transaction cannot take back so many: the allocator tidies up and tries again.
            raise _past(quota, accounts.excess(quota), 0)
        if words[account + FIRST_EXPIRY] <= time.time():
            for entry in map(self._index.name, accounts.expired(quota)):
                if entry and entry.storage.id != spared and entry.storage.file is None:
                    self._lifetime.unbind(entry)
        excess = accounts.excess(quota)
        victims, freed = self._recency.oldest(quota, excess, spared) if excess > 0 else ([], 0)
        if spared and freed < excess:
            return 0
        for entry in victims:
            self._lifetime.unbind(entry)
        words[account + EVICTIONS] += len(victims)
        return len(victims)

    def _recharge(self, quota: Quota, *, is_lifted: bool) -> None:
        for storage, names in self._accounts.references(quota.prefix):
            charges = {**(storage.charges or {}), quota.account: names}
            if is_lifted:
                del charges[quota.account]
            self._index.update_storage(storage, charges=charges or None)


def _past(quota: Quota, requested: int, free: int, kind: type[PastLimit] = PastLimit) -> PastLimit:
    remedy = f"the limit of {format_size(quota.size)} on {quota.prefix!r} (set_limit)"
    return kind(str(pages.out_of_memory(requested, free, remedy)), requested, max(free, 0))
