"""A worker's copy of the cluster's keys, a moment behind etcd. It guides; it never decides."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from tensorwell_core.errors import Unavailable
from tensorwell_core.names import ancestors
from tensorwell_service.cluster.blobs import Blob
from tensorwell_service.cluster.etcd import Compacted, Entry, Etcd
from tensorwell_service.cluster.name_records import Record
from tensorwell_service.cluster.roster import Roster


@dataclass
class State(Roster):
    """Values are replaced, never changed, so a shallow copy of a dict is a snapshot."""

    blobs: dict[int, Blob | None] = field(default_factory=dict)
    holders: dict[int, dict[str, str]] = field(default_factory=dict)
    expiring: dict[str, Record] = field(default_factory=dict)
    goodbyes: dict[str, float] = field(default_factory=dict)
    """When members shut down, of those that did so while this worker was watching."""

    def alive(self, blob_id: int, role: str) -> list[str]:
        """The nodes that answer, and hold a blob in this role."""
        holders = self.holders.get(blob_id, {})
        return [node for node, held_as in holders.items() if held_as == role and node in self.nodes]


class Mirror:
    def __init__(self, etcd: Etcd, own_id: str) -> None:
        self.state = State()
        self.connected = False
        self.changed = threading.Event()
        self.changes = 0
        self.wake = threading.Event()
        """Set when a new watch should begin at once."""
        self.wake.set()
        self.highest_version = 0
        """Of all that it has seen, even if etcd has been restored since."""
        self.shrank_at = time.monotonic()
        """When a node last stopped answering, as far as it knows."""
        self._etcd = etcd
        self._own_id = own_id
        self._revision = 0
        self._interruptions = 0
        self._mutex = threading.Lock()
        self._waiting: dict[Future[None], tuple[str, ...]] = {}

    def snapshot(self) -> State:
        with self._mutex:
            return State(**{name: value.copy() for name, value in vars(self.state).items()})

    def roster(self) -> Roster:
        with self._mutex:
            return Roster(self.state.nodes.copy(), self.state.members.copy())

    def subscribe(self, name: str) -> Future[None]:
        """Done when the name may have changed, or etcd is lost. Cancel it to stop waiting."""
        future: Future[None] = Future()
        self._waiting[future] = (name, *ancestors(name))
        future.add_done_callback(self._waiting.pop)
        return future

    def follow(self) -> None:
        """Apply changes until the watch ends."""
        try:
            if not (self.connected and self._can_resume()):
                self._load()
            for events in self._etcd.watch(self._revision):
                self._apply(self.state, events)
                self._notify({event.key.partition("/")[2] for event in events})
        except Compacted:
            self._load()
        except Unavailable:
            self.connected = False
            self._notify(None)
            raise
        self.wake.set()

    def _can_resume(self) -> bool:
        """An etcd that has been away may have been restored, and then counts its revisions anew."""
        revision = self._etcd.transact([]).revision  # it also moves on from a silent member
        return revision >= self._revision and self._interruptions == self._etcd.interruptions

    def _load(self) -> None:
        state, self._interruptions = State(), self._etcd.interruptions
        entries, revision = self._etcd.scan("")
        self._apply(state, entries)
        state.goodbyes.clear()
        self.state, self._revision, self.connected = state, revision, True
        self.shrank_at = time.monotonic()
        self._notify(None)

    def _apply(self, state: State, entries: Iterable[Entry]) -> None:
        with self._mutex:
            for entry in entries:
                self._revision = entry.revision
                match entry.key.split("/", 2), entry.value:
                    case ["nodes", _], value:
                        state.apply(entry, self._own_id)
                        if value is None:
                            self.shrank_at = time.monotonic()
                    case ["members", node], value:
                        state.apply(entry, self._own_id)
                        state.goodbyes.pop(node, None)
                        if value and state.members[node].has_stopped:
                            state.goodbyes[node] = time.monotonic()
                    case ["blobs", blob], None:
                        state.blobs.pop(int(blob), None)
                    case ["blobs", blob], _:
                        state.blobs[int(blob)] = Blob.decode(entry.value)
                    case ["blobs", blob, node], role:
                        roles = state.holders.pop(int(blob), {}) | {node: role or ""}
                        if roles := {node: role for node, role in roles.items() if role}:
                            state.holders[int(blob)] = roles
                    case ["tensors" | "groups", *_], None:
                        state.expiring.pop(entry.key, None)
                    case ["tensors" | "groups", *_], _:
                        record = Record.decode(entry)
                        self.highest_version = max(self.highest_version, record.version)
                        state.expiring.pop(entry.key, None)
                        if record.expires:
                            state.expiring[entry.key] = record

    def _notify(self, names: set[str] | None) -> None:
        self.changes += 1
        self.changed.set()
        for future, watched in self._waiting.copy().items():
            if names is None or not names.isdisjoint(watched):
                with suppress(InvalidStateError):
                    future.set_result(None)
