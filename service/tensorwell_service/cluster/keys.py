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

from tensorwell_core.binding import Kind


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
