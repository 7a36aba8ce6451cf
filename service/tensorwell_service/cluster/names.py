"""The calls on cluster names, from the directory's records and the nodes' blobs.

A tensor's blob is its row-major bytes. A group's is its storage, followed by its members as JSON.
"""

import itertools
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from tensorwell_core import binding as rules
from tensorwell_core import documents
from tensorwell_core.binding import Kind
from tensorwell_core.devices import SHM
from tensorwell_core.errors import NotFound, OutOfMemory
from tensorwell_core.handle import GroupHandle, Handle, Storage
from tensorwell_core.handle import Member as GroupMember
from tensorwell_core.layout import Layout
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, Binding
from tensorwell_core.stream import Chunk
from tensorwell_service.cluster import keys, pulling
from tensorwell_service.cluster.copies import Blob, as_bytes
from tensorwell_service.cluster.directory import new_receipt_key
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.placing import Placement
from tensorwell_service.cluster.pulling import Lost, Superseded

T = TypeVar("T")


class ClusterNames:
    """Its handles are far, with a blob's id, until `near` has turned them into local ones."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self._directory = member.directory
        self._manifest = lru_cache(maxsize=64)(self._read_manifest)

    def find(self, name: str) -> Handle | None:
        def attempt() -> Handle | None:
            found = self._directory.find(name)
            if found is None or found.name == name:
                return found
            group, key = self.group(found), name.removeprefix(f"{found.name}/")
            return group.member(key) if key in group.members else None

        return latest(attempt)

    def describe(self, name: str, kind: Kind = "tensor") -> Handle:
        return rules.expect(self.find(name), name, kind)

    def get(self, name: str) -> Handle:
        return latest(lambda: self.near(self.describe(name)))

    def get_group(self, prefix: str) -> GroupHandle:
        def attempt() -> GroupHandle:
            far = self.describe(prefix, "group")
            whole = self.near(far)
            return replace(self.group(far), whole=whole)

        return latest(attempt)

    def near(self, far: Handle) -> Handle:
        """Pull its blob and pin it. With no room for that, it stays far."""
        with suppress(OutOfMemory):
            return self._within(pulling.pull(self.member, far.storage.id), far)
        return far

    def group(self, whole: Handle) -> GroupHandle:
        return GroupHandle(whole, *self._manifest(whole.storage.id, whole.storage.capacity))

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        """At least the first `length`, in no order."""
        prefix = max(prefix, CLUSTER_PREFIX, key=len)
        found = self._directory.page(prefix, after, length, kind)
        if kind == "tensor":
            found += itertools.islice(self._members(prefix, after), length)
        return found

    def put(
        self, binding: Binding, layout: Layout, chunks: Iterable[Chunk], seed: int | None
    ) -> Handle:
        return self._publish(binding, _far(binding.name, layout, seed), layout.nbytes, chunks)

    def put_group(
        self,
        binding: Binding,
        members: dict[str, GroupMember],
        key: str | None,
        nbytes: int,
        chunks: Iterable[Chunk],
    ) -> GroupHandle:
        whole = _far(binding.name, as_bytes(nbytes))
        whole.role = "group"
        manifest = json.dumps(documents.of_group(GroupHandle(whole, members, key))).encode()
        contents = itertools.chain(chunks, [manifest])
        whole = self._publish(binding, whole, nbytes + len(manifest), contents)
        return GroupHandle(whole, members, key)

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        self._directory.unbind(name, kind, if_version, new_receipt_key())

    def _publish(self, binding: Binding, far: Handle, size: int, chunks: Iterable[Chunk]) -> Handle:
        member, receipt_key, blob_id = self.member, new_receipt_key(), far.storage.id
        survey = self._directory.survey(binding, rules.kind_of(far), receipt_key)
        if survey.receipt:
            far = survey.receipt
        else:
            with member.session.holding(keys.blob_key(blob_id)) as marker:
                placement = Placement(member, Blob(blob_id, size))
                placement.put(chunks)
                pinned = member.copies.open(blob_id)  # before another put can replace it
                far = self._directory.bind(
                    binding,
                    far,
                    placement.blob,
                    placement.holders,
                    str(marker),
                    receipt_key,
                    survey,
                )
                if pinned and far.storage.id == blob_id:
                    return self._within(pinned, far)
        whole = member.copies.open(far.storage.id)
        return self._within(whole, far) if whole else far

    def _within(self, whole: Handle, far: Handle) -> Handle:
        window = replace(far.storage, id=whole.storage.id)
        near = self.member.copies.engine.attach(replace(far, storage=window))
        near.storage.seed = far.storage.seed
        return near

    def _members(self, prefix: str, after: str) -> Iterator[Handle]:
        """In the order of their names, without those of groups that have no replica left."""
        groups = self._directory.page(prefix, "", 0, "group")
        enclosing = self._directory.find(prefix) if prefix != CLUSTER_PREFIX else None
        if enclosing and enclosing.role == "group" and enclosing.name != prefix:
            groups.append(enclosing)
        for whole in sorted(groups, key=lambda whole: f"{whole.name}/"):
            if f"{whole.name}0" > after:  # "0" follows "/"
                with suppress(Lost, NotFound):
                    group = self._group_or_successor(whole)
                    for key in sorted(group.members):
                        name = f"{whole.name}/{key}"
                        if name > after and name.startswith(prefix):
                            yield group.member(key)

    def _group_or_successor(self, whole: Handle) -> GroupHandle:
        """A listing that started over for each replaced group might never end."""
        with suppress(Superseded):
            return self.group(whole)
        return latest(lambda: self.group(self.describe(str(whole.name), "group")))

    def _read_manifest(self, blob_id: int, start: int) -> tuple[dict[str, GroupMember], str | None]:
        group = documents.to_group(json.loads(pulling.read_tail(self.member, blob_id, start)))
        return group.members, group.key


def latest(attempt: Callable[[], T]) -> T:
    """Start again from the name if its version is replaced while we fetch it."""
    while True:
        with suppress(Superseded):
            return attempt()


def _far(name: str, layout: Layout, seed: int | None = None) -> Handle:
    blob_id = FIRST_BLOB_ID + secrets.randbelow(FIRST_BLOB_ID)
    return Handle(
        Storage(blob_id, SHM, "static", layout.nbytes, frozen=True, seed=seed), layout, name
    )
