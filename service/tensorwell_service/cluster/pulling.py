"""Getting at a blob that this node may not hold."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

from tensorwell._http.backend import layout_of
from tensorwell._http.sockets import TransportError
from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import NotFound, OutOfMemory, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.memory import locks
from tensorwell_core.operations import queries
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store.reading import Snapshot
from tensorwell_core.stream import Chunk, Stream
from tensorwell_core.wire import Encoder
from tensorwell_service.cluster.copies import Blob, Corrupt, Verifier
from tensorwell_service.cluster.keys import Node

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Member

T = TypeVar("T")

# Whoever pulls gives up on a silent node by itself, so this only bounds a stopped worker.
_LONGEST_PULL_SECONDS = 600.0
_MOST_SOURCES = 8


class Superseded(NotFound):
    """The blob is no longer any name's version."""


class Lost(Unavailable):
    """No member holds the blob."""


def pull(member: "Member", blob_id: int) -> Handle:
    """The blob as pinned bytes. Of all who ask on this node, one fetches it."""
    if whole := member.copies.open(blob_id):
        return whole

    def fetch(node: Node, blob: Blob) -> Handle:
        member.check_room(blob.size)
        try:
            with member.peers.fetch(node, blob_id) as response:
                contents = Verifier(blob).receiving(response.read_into)
                return member.copies.receive(blob, contents, "cache")
        except Corrupt:
            member.peers.ask_for_audit(node, blob_id)
            raise

    with member.site.key_lock() as lock:
        locks.poll(lambda: lock.try_acquire(f"pull {blob_id}"), _LONGEST_PULL_SECONDS, "a pull")
        return member.copies.open(blob_id) or from_a_holder(member, blob_id, fetch)


def read_tail(member: "Member", blob_id: int, start: int) -> bytes:
    """A blob's last bytes, without pulling the rest."""
    if whole := member.copies.open(blob_id):
        return member.copies.engine.array(whole, "read")[start:].tobytes()

    def fetch(node: Node, blob: Blob) -> bytes:
        with member.peers.fetch(node, blob_id, start) as response:
            return response.read()

    return from_a_holder(member, blob_id, fetch)


def from_a_holder(member: "Member", blob_id: int, attempt: Callable[[Node, Blob], T]) -> T:
    failures: dict[str, str] = {}
    while True:
        blob, holders = member.directory.locate(blob_id)
        if blob is None:
            raise Superseded("this version was replaced or deleted, and this node has no copy")
        untried = set(holders) - {member.id, *failures}
        nodes = member.mirror.state.nodes
        if not untried <= nodes.keys():
            nodes = member.nodes()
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


class RemoteSnapshot(Snapshot):
    """For a node with no room for a copy: a holder does the read, and its bytes pass through."""

    def __init__(self, member: "Member", handle: Handle, index: Index | None) -> None:
        request = Encoder().operation(queries.Read(tensor=handle, index=index))
        del request["op"]
        self.handle = handle
        self._lock = None
        self._open = ExitStack()
        self._response = from_a_holder(
            member,
            handle.storage.id,
            lambda node, blob: self._open.enter_context(member.peers.read(node, blob.id, request)),
        )
        self.layout = layout_of(self._response)

    @property
    def array(self) -> Array:  # type: ignore[override]
        raise OutOfMemory("this node has no room for a copy, so it can only pass the bytes on")

    @property
    def lies_ready(self) -> bool:
        return False

    def close(self) -> None:
        self._open.close()

    def stream(self) -> Stream:
        return Stream(self.layout, self._chunks)

    def copy_to(self, out: Array) -> Array:
        packed = arrays.private(self.layout)
        self.stream().pour(arrays.as_bytes(packed))
        copying.copy(out, packed)
        return out

    def _chunks(self) -> Iterator[Chunk]:
        try:
            yield from self._response.chunks()
        except TransportError as error:
            raise Unavailable("the node that holds this version broke off") from error
