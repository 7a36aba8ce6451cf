"""One worker's part in a cluster: the pieces, wired together, and this node's copies."""

import logging
from collections import deque
from dataclasses import dataclass
from itertools import islice

from tensorwell_core.blueprint import Blueprint, Contents
from tensorwell_core.handle import Handle
from tensorwell_core.memory import pages
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.replicas import CopyRole
from tensorwell_service.cluster import keys, roster
from tensorwell_service.cluster.blobs import Blob, Corrupt, Verifier
from tensorwell_service.cluster.etcd import MAX_CLAUSES, Etcd
from tensorwell_service.cluster.mirror import Mirror
from tensorwell_service.cluster.peers import Peers
from tensorwell_service.cluster.presence import Presence
from tensorwell_service.cluster.registry import Registry
from tensorwell_service.cluster.roster import Node, Roster, Silent
from tensorwell_service.settings import Settings

_log = logging.getLogger("tensorwell")


@dataclass(frozen=True)
class Status:
    connected: bool
    underreplicated: int
    """Versions in the whole cluster with fewer replicas than wanted."""
    members: list[Node]
    """Those that answer."""
    silent: list[Silent]


class Member:
    def __init__(self, store: LocalStore, settings: Settings) -> None:
        self.id = store.id
        self.itself = Node(store.id, str(settings.advertise), 0, 0, is_self=True)
        self.store, self.copies, self.engine = store, store.copies, Engine(store)
        self.settings = settings
        self.etcd = Etcd(settings)
        self.mirror = Mirror(self.etcd, store.id)
        self.presence = Presence(self.etcd, store, settings)
        self.registry = Registry(self.etcd, self.presence, self.mirror)
        self.peers = Peers(self.presence, timeout=max(settings.node_seconds / 2, 2))

    def status(self) -> Status:
        """As last heard. It does not block."""
        state = self.mirror.snapshot()
        wanted = state.replicas(self.settings.replicas)
        blobs = (blob_id for blob_id, blob in state.blobs.items() if blob)
        short = sum(len(state.alive(blob_id, "replica")) < wanted for blob_id in blobs)
        connected = self.mirror.connected and self.id in state.nodes
        return Status(connected, short, state.answering(), state.silent())

    def roster(self) -> Roster:
        """As etcd has it now."""
        return Roster.read(self.etcd, self.id)

    def remove(self, node_id: str) -> None:
        roster.remove(self.etcd, node_id)

    def accept(self, blob: Blob) -> bool:
        """Become a replica if the bytes are here. If they are not, see that they would fit."""
        if whole := self.copies.open(blob.id):
            self.copies.keep(blob.id, whole, "replica")
        else:
            self.check_room(blob.size)
        return whole is not None

    def audit(self, blob_id: int) -> None:
        """Drop a copy that no longer matches its digest, so that a sound one replaces it."""
        blob, _ = self.registry.locate(blob_id)
        if blob and (whole := self.copies.open(blob_id)):
            try:
                with self.engine.reading(whole) as stream:
                    deque(Verifier(blob)(stream.chunks()), maxlen=0)
            except Corrupt:
                _log.error("a cluster copy no longer matches its digest, and is dropped")
                self.copies.drop([blob_id])

    def receive(self, blob: Blob, contents: Contents, role: CopyRole) -> Handle:
        """Store a blob. If there is no room for a large one, none of its bytes is taken."""
        plan = Blueprint(blob.layout, dynamism="static", frozen=True)
        whole = self.engine.create(plan, contents, None)
        self.copies.keep(blob.id, whole, role)
        return whole

    def room(self) -> int:
        """The bytes that replicas could still take."""
        return self.store.usage().free + self.copies.cached_bytes()

    def check_room(self, size: int) -> None:
        if pages.round_up(size) > self.store.capacity - self.store.header.totals.charged:
            self.collect()
            if pages.round_up(size) > (room := self.room()):
                raise pages.out_of_memory(size, room, "the capacity (--capacity)")

    def collect(self) -> None:
        """Drop the blobs that are neither a version nor being put. Only etcd can be sure."""
        suspects = iter(self.copies.roles().keys() - self.mirror.snapshot().blobs.keys())
        while some := list(islice(suspects, MAX_CLAUSES)):
            found = self.presence.read([self.etcd.get(keys.blob_key(blob)) for blob in some])
            self.copies.drop(blob for blob, known in zip(some, found, strict=True) if not known)

    def close(self) -> None:
        self.peers.close()
