"""Getting a blob onto enough nodes."""

import random
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorwell_core.errors import NotFound, OutOfMemory, TensorwellError, Unavailable
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.sizes import format_size
from tensorwell_core.stream import Chunk
from tensorwell_service.cluster.blobs import Blob, Corrupt, Verifier
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.roster import Node, Roster

# A smaller blob is read before its storage is made, so even a node with no room would spend it.
_BUFFERED_BYTES = HUGE_PAGE
_PAUSE_SECONDS = 0.1
# Time for other nodes to hear of a delete that makes room.
_ROOM_SECONDS = 0.3


class Replication:
    def __init__(self, member: Member, blob: Blob, holders: Iterable[Node] = ()) -> None:
        self.blob = blob
        self.holders = {node.id: node for node in holders}
        self._member = member
        self._contents: Iterable[Chunk] | None = None
        self._refusals: dict[str, TensorwellError] = {}

    def put(self, contents: Iterable[Chunk]) -> None:
        """Place new contents on as many nodes as the cluster wants, this one first."""
        member, started = self._member, time.monotonic()
        is_small = self.blob.size <= _BUFFERED_BYTES
        self._contents = [b"".join(map(bytes, contents))] if is_small else contents
        roster = member.mirror.roster()
        wanted = roster.asked_for(member.settings.replicas)
        while not self.spread([member.itself, *self.ranked(roster.nodes.values())], wanted):
            roster = member.roster()
            roster.nodes[member.id] = member.itself
            wanted = roster.replicas(member.settings.replicas)
            self.holders = {key: node for key, node in self.holders.items() if key in roster.nodes}
            if len(self.holders) >= wanted:
                return
            self._check_hope(roster, wanted, started)
            time.sleep(_PAUSE_SECONDS)

    def spread(self, candidates: Iterable[Node], wanted: int) -> bool:
        """Ask each in turn, until there are enough replicas. Says whether there are."""
        for node in candidates:
            if len(self.holders) < wanted and node.id not in self.holders:
                try:
                    self._give(node)
                    self.holders[node.id] = node
                except (OutOfMemory, Unavailable, NotFound) as error:
                    if self._contents is None and not (self.holders or self.blob.digest):
                        raise  # the upload is spent
                    self._refusals[node.id] = error.with_traceback(None)
        return len(self.holders) >= wanted

    def ranked(self, nodes: Iterable[Node]) -> list[Node]:
        """Other nodes, the emptiest first; a little at random, so that writers do not crowd one."""
        failed_lately = self._member.peers.failed_lately
        others = (node for node in nodes if not node.is_self)
        return sorted(
            others, key=lambda node: (failed_lately(node), -node.free * random.uniform(0.8, 1))
        )

    def _check_hope(self, roster: Roster, wanted: int, started: float) -> None:
        """Raise unless a further attempt may find enough nodes."""
        member, now = self._member, time.monotonic()
        others = roster.nodes.keys() - self.holders.keys()
        if not others <= self._refusals.keys():
            return
        failures = [self._refusals[key] for key in others]
        failures = [failure for failure in failures if not isinstance(failure, OutOfMemory)]
        patience = 2 * member.settings.node_seconds  # a lost node would have left by then
        if failures:
            if now - started > patience:
                raise Unavailable(f"too few nodes could take a replica: {failures[0]}")
        elif len(roster.nodes) >= wanted:
            if now - started > _ROOM_SECONDS:
                raise self._out_of_memory(wanted)
        # Those that fell silent long ago are not waited for again by every put.
        elif (
            now - started > _ROOM_SECONDS and now - min(started, member.mirror.shrank_at) > patience
        ):
            silent = ", ".join(f"{node.id} {node.url}".strip() for node in roster.silent())
            raise Unavailable(
                f"a put needs {wanted} nodes, and {len(roster.nodes)} of the cluster's members can "
                f"be reached; start the others ({silent}), or remove one that is gone for good "
                "with `tensorwell nodes --remove ID`"
            )

    def _give(self, node: Node) -> None:
        member, blob = self._member, self.blob
        if member.accept(blob) if node.is_self else member.peers.offer(node, blob):
            return
        verifier = Verifier(blob)
        with self._source() as chunks:
            if node.is_self:
                member.receive(blob, verifier.pouring(chunks), "replica")
            elif blob.digest:
                try:
                    member.peers.push(node, blob, chunks)
                except Unavailable:
                    member.audit(blob.id)  # it may be our bytes that were refused
                    raise
            elif member.peers.push(node, blob, verifier(chunks)) != verifier.blob.digest:
                raise Corrupt(f"the node at {node.url} did not get the bytes that were sent")
        self.blob = verifier.blob

    @contextmanager
    def _source(self) -> Iterator[Iterable[Chunk]]:
        member = self._member
        if whole := member.copies.open(self.blob.id):
            with member.engine.reading(whole) as stream:
                yield stream.chunks()
        elif isinstance(self._contents, list):
            yield self._contents
        elif self.holders:
            with member.peers.fetch(next(iter(self.holders.values())), self.blob.id) as response:
                yield response.chunks()
        else:
            yield self._spend_contents()

    def _spend_contents(self) -> Iterator[Chunk]:
        contents, self._contents = self._contents, None
        if contents is None:
            raise Unavailable("the only node that held the new version was lost")
        yield from contents

    def _out_of_memory(self, wanted: int) -> OutOfMemory:
        size = self.blob.size
        free = max(getattr(refusal, "free", 0) or 0 for refusal in self._refusals.values())
        return OutOfMemory(
            f"out of memory: {len(self.holders)} of the {wanted} nodes needed have room for "
            f"{size} bytes ({format_size(size)}), and the others at most {free} free; delete "
            "tensors, add nodes, or raise their capacity (--capacity)",
            size,
            free,
        )
