"""Which nodes count towards --replicas.

A node counts from when it first announces itself. Silence does not end that: after an outage of
etcd, or of the network, the first node back would take itself for the whole cluster, and
acknowledge a put with one copy.
"""

import json
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from tensorwell_core.errors import Conflict, NotFound, quote

if TYPE_CHECKING:  # slow to import, and a service on its own needs only `Node` and `Silent`
    from tensorwell_service.cluster.etcd import Entry, Etcd


@dataclass(frozen=True)
class Node:
    id: str
    url: str
    capacity: int
    free: int
    is_self: bool = False


@dataclass(frozen=True)
class Enrolment:
    """A member's record, which outlives its lease."""

    url: str = ""
    replicas: int = 1
    has_stopped: bool = False
    """Whether it shut down cleanly."""

    def encode(self) -> str:
        return json.dumps(vars(self))


@dataclass(frozen=True)
class Silent:
    """A member that does not answer."""

    id: str
    url: str


@dataclass
class Roster:
    nodes: dict[str, Node] = field(default_factory=dict)
    """The members that answer."""
    members: dict[str, Enrolment] = field(default_factory=dict)

    @staticmethod
    def read(etcd: "Etcd", own_id: str = "") -> "Roster":
        roster = Roster()
        for entry in chain(*etcd.read(etcd.under("nodes/"), etcd.under("members/"))):
            roster.apply(entry, own_id)
        return roster

    def apply(self, entry: "Entry", own_id: str) -> None:
        """A key under `nodes/` or `members/`, or its deletion."""
        kind, _, node_id = entry.key.partition("/")
        if entry.value is None:
            (self.nodes if kind == "nodes" else self.members).pop(node_id, None)
        elif kind == "nodes":
            self.nodes[node_id] = Node(
                node_id, **json.loads(entry.value), is_self=node_id == own_id
            )
        else:
            self.members[node_id] = Enrolment(**json.loads(entry.value))

    def asked_for(self, own: int) -> int:
        """The highest --replicas counts, so that no node undoes the copies of another."""
        return max([own, *(member.replicas for member in self.members.values())])

    def replicas(self, own: int) -> int:
        """The copies that a version needs."""
        return min(self.asked_for(own), len(self.members.keys() | self.nodes.keys()))

    def answering(self) -> list[Node]:
        return sorted(self.nodes.values(), key=lambda node: node.url)

    def silent(self) -> list[Silent]:
        absent = self.members.keys() - self.nodes.keys()
        return [Silent(node_id, self.members[node_id].url) for node_id in sorted(absent)]


def announce(etcd: "Etcd", node: Node, replicas: int, lease: int) -> None:
    presence = json.dumps({"url": node.url, "capacity": node.capacity, "free": node.free})
    enrolment = Enrolment(node.url, replicas).encode()
    etcd.transact(
        [etcd.put(f"nodes/{node.id}", presence, lease), etcd.put(f"members/{node.id}", enrolment)]
    )


def say_goodbye(etcd: "Etcd", node: Node, replicas: int) -> None:
    """Nodes that go on without it will soon stop counting it. If all stop, all still count."""
    key, running = f"members/{node.id}", Enrolment(node.url, replicas)
    etcd.transact(
        [etcd.put(key, replace(running, has_stopped=True).encode())],
        [etcd.equals(key, running.encode()), etcd.is_at(f"nodes/{node.id}", 0)],
    )


def strike_off(etcd: "Etcd", node_id: str, enrolment: Enrolment) -> bool:
    """Unless it has come back since it had this enrolment. If it does so later, it counts again."""
    key = f"members/{node_id}"
    is_absent = [etcd.equals(key, enrolment.encode()), etcd.is_at(f"nodes/{node_id}", 0)]
    return etcd.transact([etcd.delete(key)], is_absent).succeeded


def remove(etcd: "Etcd", node_id: str) -> None:
    """On an operator's word that the node is gone for good."""
    while True:
        roster = Roster.read(etcd)
        if node := roster.nodes.get(node_id):
            raise Conflict(f"the node at {node.url} is running: stop it first")
        if node_id not in roster.members:
            raise NotFound(f"no member has the id {quote(node_id)}; `tensorwell nodes` lists them")
        if strike_off(etcd, node_id, roster.members[node_id]):
            return
