"""What makes a store a node's, and ends that."""

from tensorwell_core.errors import Conflict, Unavailable
from tensorwell_core.names import CLUSTER_PREFIX
from tensorwell_core.store.directory import read_note
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.local import LocalStore

REPAIR_LOCK = "cluster repair"
"""Held by one worker of a running node."""


def become_node(store: LocalStore) -> None:
    """The store stays one until it leaves, whatever other services are started on it."""
    if any(Engine(store).scan(CLUSTER_PREFIX)):
        raise Conflict(f"this store has local names under {CLUSTER_PREFIX!r}; delete them first")
    store.clustered = True


def belong_to(store: LocalStore, cluster_id: str) -> None:
    """A mistyped address must not make a node throw its replicas away."""
    if read_note(store.directory.path, "cluster") != cluster_id:
        if "replica" in store.copies.roles().values():
            raise Unavailable(
                "this node holds replicas of another cluster: correct --etcd and "
                "--cluster-name, or stop it and drop them with `tensorwell leave`"
            )
        store.directory.make_file("cluster", cluster_id.encode(), replace=True)


def leave_cluster(store: LocalStore) -> int:
    """Drop a stopped node's copies, and return their number."""
    with store.key_lock() as lock:
        if not lock.try_acquire(REPAIR_LOCK):
            raise Conflict("this node's service is running: stop it first")
        store.copies.drop(held := store.copies.roles())
        store.clustered = False
    return len(held)
