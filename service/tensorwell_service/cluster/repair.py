"""What one worker of each node does in the background: announce, tidy and repair."""

import hashlib
import math
import time
from dataclasses import replace

from tensorwell_core.memory.locks import KeyLock
from tensorwell_core.store.replicas import CopyRole
from tensorwell_service.cluster import keys
from tensorwell_service.cluster.blobs import Blob
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.mirror import State
from tensorwell_service.cluster.node_store import REPAIR_LOCK
from tensorwell_service.cluster.replication import Replication
from tensorwell_service.cluster.roster import announce, strike_off

# Every node hears each announcement, so small changes of free memory are not worth one.
_ANNOUNCED_FRACTION = 0.02
_REPAIR_SECONDS = 1.0
_REST_PER_SECOND = 4


class Repairer:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._lock: KeyLock | None = None
        self._announced_under = 0
        self._settled_at: tuple[int, int] | None = None
        self._due: dict[Blob, float] = {}
        self._due_among: set[str] = set()

    def work(self) -> None:
        member = self._member
        if not (self._holds_the_lock() and member.mirror.connected):
            return
        seen = (member.mirror.changes, member.store.sequence)
        lease = member.presence.admission().lease
        self._expire_names()
        self._strike_off_the_departed()
        if seen == self._settled_at and lease == self._announced_under:
            return
        state = member.mirror.snapshot()
        member.collect()
        self._announce(state, lease)
        roles = member.copies.roles()
        self._publish(state, roles)
        self._settled_at = seen if self._repair(state, roles) else None

    def resign(self) -> None:
        if self._lock:
            self._lock.release()

    def _holds_the_lock(self) -> bool:
        if self._lock is None:
            lock = self._member.store.key_lock()
            if not lock.try_acquire(REPAIR_LOCK):
                lock.release()
                return False
            self._lock = lock
        return True

    def _expire_names(self) -> None:
        member, state = self._member, self._member.mirror.state
        for record in filter(member.registry.has_expired, state.expiring.copy().values()):
            if member.id == _first(record.blob, list(state.nodes.copy())):
                member.registry.expire(record)

    def _strike_off_the_departed(self) -> None:
        """Those that shut down and have stayed away, and one whose address this node took over."""
        member, roster = self._member, self._member.mirror.roster()
        goodbyes = member.mirror.state.goodbyes
        long_ago = time.monotonic() - member.settings.node_seconds
        for silent in roster.silent():
            is_succeeded = silent.url == member.itself.url and silent.id != member.id
            if is_succeeded or goodbyes.get(silent.id, math.inf) < long_ago:
                strike_off(member.etcd, silent.id, roster.members[silent.id])

    def _announce(self, state: State, lease: int) -> None:
        member, known = self._member, state.nodes.get(self._member.id)
        capacity, free = member.store.capacity, member.room()
        is_news = known is None or abs(known.free - free) > capacity * _ANNOUNCED_FRACTION
        if is_news or lease != self._announced_under:
            itself = replace(member.itself, capacity=capacity, free=free)
            announce(member.etcd, itself, member.settings.replicas, lease)
            self._announced_under = lease

    def _publish(self, state: State, roles: dict[int, CopyRole]) -> None:
        """What a node holds is the truth, and etcd follows it."""
        own, etcd = self._member.id, self._member.etcd
        listed = {blob_id for blob_id, holders in state.holders.items() if own in holders}
        for blob_id in listed | roles.keys():
            blob, role = state.blobs.get(blob_id), roles.get(blob_id)
            if blob and role != state.holders.get(blob_id, {}).get(own):
                key = keys.holder_key(blob_id, own)
                is_current = etcd.equals(keys.blob_key(blob_id), blob.encode())
                etcd.transact([etcd.put(key, role) if role else etcd.delete(key)], [is_current])

    def _repair(self, state: State, roles: dict[int, CopyRole]) -> bool:
        """Bring the blobs for which this node is first to their count. Says whether all are."""
        member, short = self._member, []
        asked_for = state.asked_for(member.settings.replicas)
        wanted = min(asked_for, len(state.nodes))
        for blob_id in roles:
            if not (blob := state.blobs.get(blob_id)):
                continue
            replicas, caches = state.alive(blob_id, "replica"), state.alive(blob_id, "cache")
            if len(replicas) > asked_for and member.id == _first(blob_id, replicas):
                self._step_down(blob_id, [other for other in replicas if other != member.id])
            elif len(replicas) < wanted and member.id == _first(blob_id, replicas or caches):
                short.append(blob)
        self._take_turns(state, short)
        return not short

    def _take_turns(self, state: State, short: list[Blob]) -> None:
        """A blob that cannot be repaired must neither hold up the others nor fill the network."""
        due = self._due if state.nodes.keys() == self._due_among else {}
        self._due = due = {blob: due.get(blob, 0) for blob in short}
        self._due_among = set(state.nodes)
        deadline = time.monotonic() + _REPAIR_SECONDS  # then new garbage and members come first
        for blob in sorted(short, key=due.__getitem__):
            if not due[blob] <= (started := time.monotonic()) <= deadline:
                break
            try:
                self._spread(state, blob)
            finally:
                ended = time.monotonic()
                due[blob] = ended + _REPAIR_SECONDS + _REST_PER_SECOND * (ended - started)

    def _spread(self, state: State, blob: Blob) -> None:
        replicas = (state.nodes[other] for other in state.alive(blob.id, "replica"))
        caches = [state.nodes[other] for other in state.alive(blob.id, "cache")]
        replication = Replication(self._member, blob, replicas)
        wanted = state.asked_for(self._member.settings.replicas)
        replication.spread(caches + replication.ranked(state.nodes.values()), wanted)

    def _step_down(self, blob_id: int, others: list[str]) -> None:
        """Turn a surplus replica into a cached copy, unless another holder just did the same."""
        member, etcd = self._member, self._member.etcd
        stay = [etcd.equals(keys.holder_key(blob_id, other), "replica") for other in others]
        demoted = etcd.transact([etcd.put(keys.holder_key(blob_id, member.id), "cache")], stay)
        if demoted.succeeded and (whole := member.copies.open(blob_id)):
            member.copies.keep(blob_id, whole, "cache")


def _first(blob_id: int, node_ids: list[str]) -> str | None:
    """Every node picks the same one, and another for each blob."""

    def rank(node_id: str) -> bytes:
        return hashlib.blake2b(f"{blob_id} {node_id}".encode(), digest_size=8).digest()

    return min(node_ids, key=rank, default=None)
