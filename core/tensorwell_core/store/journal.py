"""What a request leaves in the index, in its steps' own transactions: receipts, and holds."""

from typing import Any

from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.operations import Operation
from tensorwell_core.rights import Rights
from tensorwell_core.store.index import receipts
from tensorwell_core.store.leases import Lease
from tensorwell_core.store.local import LocalStore

BEGUN = -1
"""The receipt of a step that is not known to be over, and would do something else a second time."""
_MOST_ANSWERED = 256


class Journal:
    digest: str | None = None
    """Of the request's key, once its steps leave receipts."""
    is_joined = False
    """Whether the present step runs inside a transaction that it shares with others."""
    has_news = False
    """Whether the lease has holds or releases that are yet to be made, which are worth a commit."""
    _lease_id = ""
    _holds_results = False

    def __init__(
        self, store: LocalStore, rights: Rights, key: str | None, lease: Lease | None
    ) -> None:
        self.operations: list[Operation[Any]] = []
        self.results: list[Any] = []
        """So their number is the present step's."""
        self._store, self._key, self._lease = store, key, lease
        self._held: dict[int, int] = {}
        if lease:
            self._lease_id, self._holds_results = rights.scoped(lease.id), bool(key)
            self.has_news = bool(lease.release or lease.hold)
            for answered in lease.answered:
                store.receipts.answered.append(receipts.digest(rights.prefix, answered))

    def keeps_result(self, is_named: bool) -> bool:
        """Whether a new tensor needs no pin: a lease will hold it, or only its name is wanted."""
        operation = self.operations[len(self.results)]
        is_safe = is_named if operation.is_discarded else self._holds_results
        return is_safe and operation.shares_commit

    def record(self, result: Handle | int, is_applied: bool = True) -> None:
        """In the transaction that makes a change. Only one that `is_applied` gets a receipt."""
        step = len(self.results)
        if not self.is_joined:
            self.update_lease()
        if is_applied and self.digest:
            self._store.receipts.add(self.digest, step, self._lease_id, result)
        if self._is_to_be_held(step) and isinstance(result, Handle):
            self._hold(step, result.storage.id)

    def forbid_retry(self) -> None:
        """In a transaction: until `record`, the present step must not run again."""
        if self.digest:
            self._store.receipts.add(self.digest, len(self.results), self._lease_id, BEGUN)

    def update_lease(self) -> None:
        """In a transaction."""
        if lease := self._lease:
            self._store.leases.renew(self._lease_id, lease.seconds)
            if self.has_news:
                self._store.leases.exchange(self._lease_id, lease.hold, lease.release)
                self._store.writer.on_commit.append((setattr, self, "has_news", False))

    def close(self) -> None:
        """Do for the lease what no step's own transaction has."""
        missing = {}
        for step, result in enumerate(self.results):
            handle = result.whole if type(result) is GroupHandle else result
            is_loose = type(handle) is Handle and self._held.get(step) != handle.storage.id
            if is_loose and self._is_to_be_held(step):
                missing[step] = handle.storage.id
        has_many_answered = len(self._store.receipts.answered) >= _MOST_ANSWERED
        if missing or self.has_news or has_many_answered or not self.operations:
            self._store.writer.run(self._hold_each, missing)

    def _is_to_be_held(self, step: int) -> bool:
        operation = self.operations[step]
        is_new = operation.keeps_result and operation.target is None
        return is_new and self._holds_results and not operation.is_discarded

    def _hold_each(self, storage_ids: dict[int, int]) -> None:
        self.update_lease()
        self._store.receipts.drop_answered()
        for step, storage_id in storage_ids.items():
            self._hold(step, storage_id)

    def _hold(self, step: int, storage_id: int) -> None:
        self._store.leases.hold(self._lease_id, f"{self._key}/{step}", storage_id)
        self._store.writer.on_commit.append((self._held.__setitem__, step, storage_id))
