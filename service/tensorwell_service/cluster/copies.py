"""The blobs that this node holds.

A blob is the bytes of one version of a tensor or group. Here it is a storage without a name, kept
by a lease that never ends: the replicas', or the cache's, which gives way when memory runs out.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from xxhash import xxh3_128

from tensorwell_core import blueprint, dtypes
from tensorwell_core.blueprint import Blueprint, Painter
from tensorwell_core.devices import SHM
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, InvalidArgument, NotFound, Unavailable
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.limits import MiB
from tensorwell_core.names import CLUSTER_PREFIX
from tensorwell_core.store.directory import read_note
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.leases import CACHE
from tensorwell_core.store.site import Site
from tensorwell_core.stream import Chunk, Stream

Role: TypeAlias = Literal["replica", "cache"]

STEWARDS_OFFICE = "steward"
"""The lock that one worker of a running node holds."""

_LEASES: dict[Role, str] = {"cache": CACHE, "replica": "\treplicas"}
# A piece that has just arrived is still in the cache when it is hashed.
_PIECE_BYTES = MiB // 2


class Blob(NamedTuple):
    id: int
    size: int
    digest: str | None = None
    """Unknown until its bytes have first gone by."""


class Corrupt(Unavailable):
    """A blob's bytes are not those that were put."""


class Verifier:
    """Passes a blob's bytes through, and raises at their end unless they are right."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        hasher, size = xxh3_128(), 0
        for chunk in chunks:
            size += len(chunk)
            if size > self.blob.size:
                break
            hasher.update(chunk)
            yield chunk
        if size != self.blob.size:
            got = "more" if size > self.blob.size else f"only {size}"
            raise InvalidArgument(f"expected {self.blob.size} bytes of data, but got {got}")
        if self.blob.digest not in (None, hasher.hexdigest()):
            raise Corrupt("a node's copy does not match its digest")
        self.blob = self.blob._replace(digest=hasher.hexdigest())

    def pouring(self, chunks: Iterable[Chunk]) -> Painter:
        return blueprint.pouring(Stream(as_bytes(self.blob.size), lambda: self(chunks)))

    def receiving(self, read_into: Callable[[memoryview], None]) -> Painter:
        """From a socket, with no copy."""

        def pieces(memory: memoryview) -> Iterator[Chunk]:
            for start in range(0, len(memory), _PIECE_BYTES):
                read_into(piece := memory[start : start + _PIECE_BYTES])
                yield piece

        def paint(memory: Array, zeroed: bool) -> None:
            for _ in self(pieces(memory.data)):
                pass

        return paint


class Copies:
    def __init__(self, site: Site) -> None:
        self.engine = Engine(site)
        self._site = site

    def open(self, blob_id: int) -> Handle | None:
        """The blob as pinned bytes, if it is here."""
        for lease in _LEASES.values():  # in the order of a promotion, which so is never missed
            for storage_id in self._site.leases.held(lease, str(blob_id)).values():
                with suppress(NotFound):  # it was dropped meanwhile, or its file was removed
                    return self._whole(storage_id)
        return None

    def receive(self, blob: Blob, contents: Painter, role: Role) -> Handle:
        """Store a blob. If there is no room for a large one, none of its bytes is taken."""
        plan = Blueprint(as_bytes(blob.size), SHM, "static", frozen=True)
        whole = self.engine.create(plan, contents, None)
        self.keep(blob.id, whole, role)
        return whole

    def keep(self, blob_id: int, whole: Handle, role: Role) -> None:
        ticket, leases = str(blob_id), self._site.leases
        leases.update(_LEASES[role], math.inf, {ticket: whole.storage.id})
        other = _LEASES["cache" if role == "replica" else "replica"]
        if leases.held(other, ticket):
            leases.update(other, math.inf, {}, [ticket])

    def drop(self, blob_ids: Iterable[int]) -> None:
        tickets = list(map(str, blob_ids))
        for lease in _LEASES.values():
            self._site.leases.update(lease, math.inf, {}, tickets)

    def roles(self) -> dict[int, Role]:
        held = self._site.leases.held
        return {int(ticket): role for role, lease in _LEASES.items() for ticket in held(lease)}

    def free(self) -> int:
        """The bytes that replicas could still take."""
        cached = self._site.leases.held(CACHE).values()
        sql = "SELECT size FROM storages WHERE id = ?"
        sizes = (size for number in cached for (size,) in self._site.catalog.rows(sql, (number,)))
        return self._site.usage().free + sum(sizes)

    def belong_to(self, cluster_id: str) -> None:
        """A mistyped address must not make a node throw its replicas away."""
        directory = self._site.directory
        if read_note(directory.path, "cluster") != cluster_id:
            if "replica" in self.roles().values():
                raise Unavailable(
                    "this node holds replicas of another cluster: correct --etcd and "
                    "--cluster-name, or stop it and drop them with `tensorwell leave`"
                )
            directory.make_file("cluster", cluster_id.encode(), replace=True)

    def _whole(self, storage_id: int) -> Handle:
        sql = "SELECT capacity FROM storages WHERE id = ?"
        for (size,) in self._site.catalog.rows(sql, (storage_id,)):
            storage = Storage(storage_id, SHM, "static", size)
            return self.engine.attach(Handle(storage, as_bytes(size)))
        raise NotFound("the copy is gone")


def as_bytes(size: int) -> Layout:
    return contiguous(dtypes.UINT8, (size,))


def become_node(site: Site) -> None:
    """The store stays one until it leaves, whatever other services are started on it."""
    if any(site.names.page(CLUSTER_PREFIX, "", 1, kind) for kind in ("tensor", "group")):
        raise Conflict(f"this store has local names under {CLUSTER_PREFIX!r}; delete them first")
    site.catalog.board.clustered = True


def leave_cluster(site: Site) -> int:
    """Drop a stopped node's copies, and return their number."""
    with site.key_lock() as office:
        if not office.try_acquire(STEWARDS_OFFICE):
            raise Conflict("this node's service is running: stop it first")
        copies = Copies(site)
        copies.drop(held := copies.roles())
        site.catalog.board.clustered = False
    return len(held)
