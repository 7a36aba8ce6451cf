"""What a cluster keeps in etcd, under `/CLUSTER_NAME/`.

identity            the format and a random id
token               what nodes show each other, unless --cluster-token is set
nodes/NODE          a member's URL and memory; it ends with that node's lease
tensors/NAME        the metadata of a tensor, or of a group's bytes. Its storage id is a
groups/NAME         blob's, and its revision is its version
blobs/BLOB          the blob's size and digest; during its put, a marker under the writer's lease
blobs/BLOB/NODE     "replica" or "cache"
claims/NAME         who runs the loader of `once`
receipts/REQUEST/N  the result of the write in step N, for a retry to find
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorwell_core import documents
from tensorwell_core.binding import Kind
from tensorwell_core.handle import Handle
from tensorwell_service.cluster.copies import Blob

if TYPE_CHECKING:
    from tensorwell_service.cluster.etcd import Entry


@dataclass(frozen=True)
class Node:
    id: str
    url: str
    capacity: int
    free: int
    is_self: bool = False


def name_key(name: str | None, kind: Kind) -> str:
    return f"{kind}s/{name}"


def blob_key(blob_id: int) -> str:
    """All ids have as many digits, so this is also the prefix of just this blob's holders."""
    return f"blobs/{blob_id}"


def holder_key(blob_id: int, node_id: str) -> str:
    return f"blobs/{blob_id}/{node_id}"


def to_handle(entry: "Entry") -> Handle:
    handle = documents.to_handle(json.loads(entry.value or ""))
    handle.bound = entry.revision
    return handle


def of_handle(handle: Handle) -> str:
    return json.dumps(documents.of_handle(handle))


def to_blob(entry: "Entry") -> Blob | None:
    """None while its put is under way."""
    value = entry.value or ""
    return Blob(*json.loads(value)) if value.startswith("[") else None


def of_blob(blob: Blob) -> str:
    return json.dumps(blob)


def to_node(entry: "Entry", own_id: str) -> Node:
    node_id = entry.key.removeprefix("nodes/")
    return Node(node_id, **json.loads(entry.value or ""), is_self=node_id == own_id)
