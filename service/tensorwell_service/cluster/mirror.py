"""A worker's copy of the cluster's keys, a moment behind etcd. It guides; it never decides."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from tensorwell_core.errors import Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.names import ancestors
from tensorwell_service.cluster import keys
from tensorwell_service.cluster.copies import Blob
from tensorwell_service.cluster.etcd import Compacted, Entry, Etcd
from tensorwell_service.cluster.keys import Node


@dataclass
class State:
    """Values are replaced, never changed, so a shallow copy of a dict is a snapshot."""

    nodes: dict[str, Node] = field(default_factory=dict)
    blobs: dict[int, Blob | None] = field(default_factory=dict)
    holders: dict[int, dict[str, str]] = field(default_factory=dict)
    expiring: dict[str, Handle] = field(default_factory=dict)

    def alive(self, blob_id: int, role: str) -> list[str]:
        """The members that hold a blob in this role."""
        holders = self.holders.get(blob_id, {})
        return [node for node, held_as in holders.items() if held_as == role and node in self.nodes]


class Mirror:
    def __init__(self, etcd: Etcd, own_id: str) -> None:
        self.state = State()
        self.revision = 0
        self.connected = False
        self.changed = threading.Event()
        self._etcd = etcd
        self._own_id = own_id
        self._mutex = threading.Lock()
        self._waiting: dict[Future[None], tuple[str, ...]] = {}

    def snapshot(self) -> State:
        with self._mutex:
            return State(**{name: value.copy() for name, value in vars(self.state).items()})

    def subscribe(self, name: str) -> Future[None]:
        """Done when the name may have changed, or etcd is lost. Cancel it to stop waiting."""
        future: Future[None] = Future()
        self._waiting[future] = (name, *ancestors(name))
        future.add_done_callback(self._waiting.pop)
        return future

    def follow(self) -> None:
        """Apply changes until the watch ends."""
        try:
            if self.connected:
                self._etcd.read(self._etcd.get("identity"))  # moves on from a silent member
            else:
                self._load()
            for events in self._etcd.watch(self.revision):
                self._apply(self.state, events)
                self._wake({event.key.partition("/")[2] for event in events})
        except Compacted:
            self._load()
        except Unavailable:
            self.connected = False
            self._wake(None)
            raise

    def _load(self) -> None:
        state = State()
        entries, revision = self._etcd.scan()
        self._apply(state, entries)
        self.state, self.revision, self.connected = state, revision, True
        self._wake(None)

    def _apply(self, state: State, entries: Iterable[Entry]) -> None:
        with self._mutex:
            for entry in entries:
                self.revision = max(self.revision, entry.revision)
                match entry.key.split("/", 2), entry.value:
                    case ["nodes", node], None:
                        state.nodes.pop(node, None)
                    case ["nodes", node], _:
                        state.nodes[node] = keys.to_node(entry, self._own_id)
                    case ["blobs", blob], None:
                        state.blobs.pop(int(blob), None)
                    case ["blobs", blob], _:
                        state.blobs[int(blob)] = keys.to_blob(entry)
                    case ["blobs", blob, node], role:
                        roles = state.holders.pop(int(blob), {}) | {node: role or ""}
                        if roles := {node: role for node, role in roles.items() if role}:
                            state.holders[int(blob)] = roles
                    case ["tensors" | "groups", *_], value:
                        state.expiring.pop(entry.key, None)
                        if value and (handle := keys.to_handle(entry)).expires:
                            state.expiring[entry.key] = handle

    def _wake(self, names: set[str] | None) -> None:
        self.changed.set()
        for future, watched in self._waiting.copy().items():
            if names is None or not names.isdisjoint(watched):
                with suppress(InvalidStateError):
                    future.set_result(None)
