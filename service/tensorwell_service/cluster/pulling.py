"""Getting at a blob that this node may not hold."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tensorwell._http.backend import layout_of
from tensorwell._http.sockets import TransportError
from tensorwell_core.errors import NotFound, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.operations import queries
from tensorwell_core.rules.indexing import Index
from tensorwell_core.stream import Chunk, Stream
from tensorwell_core.wire import Encoder
from tensorwell_service.cluster.blobs import Blob, Corrupt, Verifier
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.roster import Node

T = TypeVar("T")

# Whoever pulls gives up on a silent node by itself, so this only bounds a stopped worker.
_LONGEST_PULL_SECONDS = 600.0
_MOST_SOURCES = 8


class Superseded(NotFound):
    """The blob is no longer any name's version."""


class Lost(Unavailable):
    """No member holds the blob."""


def pull(member: Member, blob_id: int) -> Handle:
    """The blob as pinned bytes. Of all who ask on this node, one fetches it."""
    if whole := member.copies.open(blob_id):
        return whole

    def fetch(node: Node, blob: Blob) -> Handle:
        member.check_room(blob.size)
        try:
            with member.peers.fetch(node, blob_id) as response:
                contents = Verifier(blob).receiving(response.read_into)
                return member.receive(blob, contents, "cache")
        except Corrupt:
            member.peers.ask_for_audit(node, blob_id)
            raise

    with member.store.key_lock() as lock:
        lock.acquire(f"pull {blob_id}", _LONGEST_PULL_SECONDS, "a pull")
        return member.copies.open(blob_id) or from_a_holder(member, blob_id, fetch)


def read_tail(member: Member, blob_id: int, start: int) -> bytes:
    """A blob's last bytes, without pulling the rest."""
    if whole := member.copies.open(blob_id):
        return member.engine.array(whole, "read")[start:].tobytes()

    def fetch(node: Node, blob: Blob) -> bytes:
        with member.peers.fetch(node, blob_id, start) as response:
            return response.read()

    return from_a_holder(member, blob_id, fetch)


def from_a_holder(member: Member, blob_id: int, attempt: Callable[[Node, Blob], T]) -> T:
    failures: dict[str, str] = {}
    while True:
        blob, holders = member.registry.locate(blob_id)
        if blob is None:
            raise Superseded("this version was replaced or deleted, and this node has no copy")
        untried = set(holders) - {member.id, *failures}
        nodes = member.mirror.state.nodes
        if not untried <= nodes.keys():
            nodes = member.roster().nodes
        sources = [node for key in untried if (node := nodes.get(key))]
        if not (sources or failures):
            raise Lost("no node that holds this version is left in the cluster")
        if not sources or len(failures) >= _MOST_SOURCES:
            raise Unavailable(f"no replica can be read: {'; '.join(failures.values())}")
        node = min(sources, key=lambda node: (member.peers.failed_lately(node), random.random()))
        try:
            return attempt(node, blob)
        except (Unavailable, NotFound) as error:
            failures[node.id] = str(error)


@contextmanager
def reading(member: Member, far: Handle, index: Index | None) -> Iterator[Stream]:
    """For a node with no room for a copy: a holder does the read."""
    request = Encoder().operation(queries.Read(tensor=far, index=index))
    del request["op"]
    with ExitStack() as stack:
        response = from_a_holder(
            member,
            far.storage.id,
            lambda node, blob: stack.enter_context(member.peers.read(node, blob.id, request)),
        )

        def chunks() -> Iterator[Chunk]:
            try:
                yield from response.chunks()
            except TransportError as error:
                raise Unavailable("the node that holds this version broke off") from error

        yield Stream(layout_of(response), chunks)
