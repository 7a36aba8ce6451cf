"""What a cluster keeps in etcd, under `/CLUSTER_NAME/`.

identity            the format and a random id
token               what nodes show each other, unless --cluster-token is set
members/NODE        a node that counts towards --replicas, whether or not it answers
nodes/NODE          the URL and memory of one that answers; it ends with that node's lease
tensors/NAME        a `Record`: the name's version, and the blob that has its bytes
groups/NAME
floor               the highest version of any name that has been removed
blobs/BLOB          the blob's size and digest; during its put, a marker under the writer's lease
blobs/BLOB/NODE     "replica" or "cache"
claims/NAME         who runs the loader of `once`
receipts/REQUEST/N  the record that step N wrote or removed, for a retry to find
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorwell_core.binding import Kind
from tensorwell_service.cluster.blobs import Blob

if TYPE_CHECKING:
    from tensorwell_service.cluster.etcd import Entry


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


def name_key(name: str | None, kind: Kind) -> str:
    return f"{kind}s/{name}"


def blob_key(blob_id: int) -> str:
    """All ids have as many digits, so this is also the prefix of just this blob's holders."""
    return f"blobs/{blob_id}"


def holder_key(blob_id: int, node_id: str) -> str:
    return f"blobs/{blob_id}/{node_id}"


def of_version(version: int) -> str:
    """etcd compares values as bytes."""
    return f"{version:020}"


def to_blob(entry: "Entry") -> Blob | None:
    """None while its put is under way."""
    value = entry.value or ""
    return Blob(*json.loads(value)) if value.startswith("[") else None


def of_blob(blob: Blob) -> str:
    return json.dumps(blob)


def to_node(entry: "Entry", own_id: str) -> Node:
    node_id = entry.key.removeprefix("nodes/")
    return Node(node_id, **json.loads(entry.value or ""), is_self=node_id == own_id)


def to_enrolment(entry: "Entry") -> Enrolment:
    return Enrolment(**json.loads(entry.value or ""))


def of_enrolment(enrolment: Enrolment) -> str:
    return json.dumps(vars(enrolment))
