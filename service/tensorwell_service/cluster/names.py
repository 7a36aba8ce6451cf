"""The calls on cluster names, from the registry's records and the nodes' blobs."""

import heapq
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from tensorwell_core import binding as rules
from tensorwell_core.binding import Kind
from tensorwell_core.errors import NotFound, OutOfMemory, Unavailable
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.handle import Member as GroupMember
from tensorwell_core.layout import Layout
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, Binding
from tensorwell_core.stream import Chunk
from tensorwell_service.cluster import keys, pulling, records
from tensorwell_service.cluster.copies import Blob, as_bytes
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.placement import Placement
from tensorwell_service.cluster.pulling import Lost, Superseded
from tensorwell_service.cluster.records import Manifest, Record
from tensorwell_service.cluster.registry import new_receipt_key

T = TypeVar("T")

_GROUPS_PER_READ = 100


class ClusterNames:
    """Its handles are far, with a blob's id, until `near` has turned them into local ones."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self._registry = member.registry
        self._group = lru_cache(maxsize=64)(self._read_group)

    def find(self, name: str) -> Handle | None:
        def attempt() -> Handle | None:
            found = self._registry.find(name)
            if found is None or found.name == name:
                return found.handle() if found else None
            group, key = self._group(found), name.removeprefix(f"{found.name}/")
            return group.member(key) if key in group.members else None

        return latest(attempt)

    def describe(self, name: str, kind: Kind = "tensor") -> Handle:
        return rules.expect(self.find(name), name, kind)

    def get(self, name: str) -> Handle:
        return latest(lambda: self.near(self.describe(name)))

    def get_group(self, prefix: str) -> GroupHandle:
        def attempt() -> GroupHandle:
            record = self._record_of_group(prefix)
            whole = self.near(record.handle())
            return replace(self._group(record), whole=whole)

        return latest(attempt)

    def near(self, far: Handle) -> Handle:
        """Pull its blob and pin it. With no room for that, it stays far."""
        with suppress(OutOfMemory):
            return self._within(pulling.pull(self.member, far.storage.id), far)
        return far

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        """At least the first `length`, in no order."""
        prefix = max(prefix, CLUSTER_PREFIX, key=len)
        named = self._registry.scan(prefix, after, kind, length)
        found = [record.handle() for record in itertools.islice(named, length)]
        if kind == "tensor":
            found += itertools.islice(self._members(prefix, after), length)
        return found

    def put(
        self, binding: Binding, layout: Layout, chunks: Iterable[Chunk], seed: int | None
    ) -> Handle:
        record = records.new(binding.name, "tensor", _new_blob_id(), layout, seed=seed)
        return self._publish(binding, record, layout.nbytes, chunks)

    def put_group(
        self,
        binding: Binding,
        members: dict[str, GroupMember],
        key: str | None,
        nbytes: int,
        chunks: Iterable[Chunk],
    ) -> GroupHandle:
        manifest, inline = Manifest.of(members, key).encode()
        layout = as_bytes(nbytes)
        record = records.new(binding.name, "group", _new_blob_id(), layout, manifest=inline)
        contents = itertools.chain(chunks, [manifest])
        whole = self._publish(binding, record, nbytes + len(manifest), contents)
        return GroupHandle(whole, members, key)

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        self._registry.unbind(name, kind, if_version, new_receipt_key())

    def _publish(self, binding: Binding, new: Record, size: int, chunks: Iterable[Chunk]) -> Handle:
        member, receipt_key = self.member, new_receipt_key()
        survey = self._registry.survey(binding, new.kind, receipt_key)
        bound, pinned = survey.receipt, None
        if bound is None:
            with member.session.holding(keys.blob_key(new.blob)) as marker:
                placed = Placement(member, Blob(new.blob, size))
                placed.put(chunks)
                pinned = member.copies.open(new.blob)  # before another put can replace it
                bound = self._registry.bind(
                    binding, new, placed.blob, placed.holders, str(marker), receipt_key, survey
                )
        whole = pinned if bound.blob == new.blob else member.copies.open(bound.blob)
        return self._within(whole, bound.handle()) if whole else bound.handle()

    def _within(self, whole: Handle, far: Handle) -> Handle:
        window = replace(far.storage, id=whole.storage.id)
        near = self.member.copies.engine.attach(replace(far, storage=window))
        near.storage.seed = far.storage.seed
        return near

    def _members(self, prefix: str, after: str) -> Iterator[Handle]:
        """In the order of their names, which is not quite their groups': `g-2/a` precedes `g/a`."""
        start = max(prefix, after)
        # Of the groups that sort before the start, only these can have members after it.
        earlier = [start[:end] for end, sign in enumerate(f"{start}/") if sign <= "/"]
        groups = itertools.chain(
            self._registry.groups(name for name in earlier if name.startswith(CLUSTER_PREFIX)),
            self._registry.scan(prefix, start, "group", _GROUPS_PER_READ),
        )
        pending: list[tuple[str, str, GroupHandle]] = []

        def flush(before: str | None) -> Iterator[Handle]:
            while pending and (before is None or pending[0][0] < before):
                _, key, group = heapq.heappop(pending)
                yield group.member(key)

        for record in groups:
            yield from flush(record.name)
            with suppress(NotFound):
                group = self._group_or_successor(record)
                for key in group.members:
                    if (name := f"{record.name}/{key}") > after and name.startswith(prefix):
                        heapq.heappush(pending, (name, key, group))
        yield from flush(None)

    def _group_or_successor(self, record: Record) -> GroupHandle:
        """A listing that started over for each replaced group might never end."""
        try:
            with suppress(Superseded):
                return self._group(record)
            return latest(lambda: self._group(self._record_of_group(record.name)))
        except Lost as error:
            raise Unavailable(f"cannot list the members of {record.name!r}: {error}") from None

    def _record_of_group(self, name: str) -> Record:
        record = self._registry.find(name)
        if record is None or (record.name, record.kind) != (name, "group"):
            self.describe(name, "group")  # which says what it is instead
            raise Superseded("it has just become a group")
        return record

    def _read_group(self, record: Record) -> GroupHandle:
        whole = record.handle()
        manifest = Manifest.within(record) or Manifest.decode(
            pulling.read_tail(self.member, record.blob, whole.storage.capacity)
        )
        return manifest.group(whole)


def latest(attempt: Callable[[], T]) -> T:
    """Start again from the name if its version is replaced while we fetch it."""
    while True:
        with suppress(Superseded):
            return attempt()


def _new_blob_id() -> int:
    return FIRST_BLOB_ID + secrets.randbelow(FIRST_BLOB_ID)
