"""What names mean now: one name, a group with its versions, or a range in order."""

import heapq
import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice

from tensorwell_core.binding import Kind, expect, kind_of_role
from tensorwell_core.errors import Conflict, InvalidArgument, NotFound
from tensorwell_core.handle import GroupHandle, Handle, Listed, Member
from tensorwell_core.memory.pin import damaged
from tensorwell_core.names import CLUSTER_PREFIX, ancestors, beyond
from tensorwell_core.store.index.database import Row
from tensorwell_core.store.index.schema import Entry, NameRecord, read_storage
from tensorwell_core.store.storages import Part

_Found = Row | tuple[Entry, Member]
"""A name's row, or a group and one of its members."""


class Lookup(Part):
    def entry(self, name: str) -> Entry | None:
        """Of any kind, a group's member included."""
        entry = self._index.cached(name) or self._index.name(name) or self._member(name)
        return None if entry is None or has_expired(entry) else entry

    def find(self, name: str) -> Handle | None:
        """The handle keeps nothing alive."""
        while entry := self.entry(name):
            if handle := self._versions.unless_changed(entry):
                return handle
        return None

    def again(self, seen: Handle) -> tuple[Entry, Handle]:
        """What a pinned handle has become. It must still have its name."""
        if seen.name is None:
            return self._nameless(seen)
        while entry := self.entry(seen.name):
            if entry.record.bound != seen.bound or entry.storage.id != seen.storage.id:
                break
            if current := self._versions.unless_changed(entry):
                return entry, current
        fate = "replaced" if entry else "deleted, or has expired"
        raise Conflict(f"{seen.name!r} was {fate} since this handle was taken")

    def describe(self, name: str, kind: Kind = "tensor") -> Handle:
        handle = self.find(name)
        if handle is None:
            self.check_local(name)
        return expect(handle, name, kind)

    def get(self, name: str, kind: Kind = "tensor") -> Handle:
        return self._pinned(name, kind)[1]

    def get_group(self, name: str, version: int | None = None) -> GroupHandle:
        while True:
            entry, whole = self._pinned(name, "group")
            if version is not None and version != whole.version:
                entry = self._version(name, version)
                whole = self._versions.handle(entry)
                whole.storage.keeper = self._pins.pin(entry)
            if whole.storage.keeper and (group := self.group(entry, whole)):
                return group

    def group(self, entry: Entry, whole: Handle) -> GroupHandle | None:
        """None if its storage is gone."""
        manifest, record = self._index.manifest(entry.storage), entry.record
        if manifest is None:
            return None
        return GroupHandle(whole, manifest.members, record.key, record.by_once, record.keep)

    def versions(self, name: str) -> list[Entry]:
        """Of a group, newest first."""
        while True:
            entry = self.entry(name)
            if entry is None or entry.record.role != "group":
                self.describe(name, "group")
                continue
            older = self._index.history(name) if entry.record.keep > 1 else []
            now = self.entry(name)
            if now and now.record.bound == entry.record.bound:
                return [entry, *older]

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        seen, walk = self._header.sequence, self._walk(prefix, after, kind, length)
        handles = (self._listed(name, found, kind, seen) for name, found in walk)
        return list(islice(filter(None, handles), length))

    def scan(self, prefix: str, after: str) -> Iterator[Listed]:
        for row in self._index.between(max(prefix, after + "\1"), beyond(prefix), first=1000):
            storage = read_storage(*row[2:4])
            members, on_disk = storage.members or 0, storage.file is not None
            yield Listed(row[0], row[1], storage.id, storage.size, members, on_disk)

    def group_above(self, name: str) -> Entry | None:
        """Also one that has expired."""
        for row in self._index.groups_named(ancestors(name)) if "/" in name else ():
            return self._index.name(row[0])
        return None

    def check_local(self, name: str) -> None:
        if name.startswith(CLUSTER_PREFIX) and self._header.clustered:
            raise InvalidArgument(
                f"on this node, names under {CLUSTER_PREFIX!r} belong to the cluster: reach them "
                "with connect() to a service that has --etcd, and put groups below that prefix"
            )

    def _nameless(self, seen: Handle) -> tuple[Entry, Handle]:
        entry = self._index.storage(seen.storage.id)
        if entry is None:
            raise damaged()
        current = self._versions.handle(entry)
        if entry.storage.members is not None:  # a member sees only its own part
            current.storage.start = seen.storage.start
            current.storage.capacity = seen.storage.capacity
        elif seen.role == "tensor":
            return entry, current
        return entry, current.view(seen.layout)

    def _pinned(self, name: str, kind: Kind) -> tuple[Entry, Handle]:
        while True:
            if (entry := self.entry(name)) is None:
                self.describe(name, kind)  # which raises, unless the name has just come
            elif handle := self._versions.unless_changed(entry):
                expect(handle, name, kind).check_dtype()
                handle.storage.keeper = pin = self._pins.pin(entry)
                if pin:
                    if self._header.limits:
                        self._recency.touch(entry.storage.id)
                    return entry, handle

    def _version(self, name: str, version: int) -> Entry:
        kept = self.versions(name)
        for entry in kept:
            if entry.record.bound == version:
                return entry
        listed = ", ".join(str(entry.record.bound) for entry in kept[:8])
        raise NotFound(f"{name!r} does not keep version {version}; its newest are {listed}")

    def _member(self, name: str) -> Entry | None:
        while (group := self.group_above(name)) and group.record.role == "group":
            if manifest := self._index.manifest(group.storage):
                member = manifest.members.get(name[len(str(group.name)) + 1 :])
                if member is None:
                    return None
                self._index.remember(entry := _member_entry(group, name, member))
                return entry
        return None

    def _listed(self, name: str, found: _Found, kind: Kind, seen: int) -> Handle | None:
        if isinstance(found[0], Entry):
            return self._versions.handle(_member_entry(found[0], name, found[1]))
        entry = self._index.entry(found, seen)
        if entry and (handle := self._versions.unless_changed(entry)):
            return handle
        handle = self.find(name)
        return handle if handle and kind_of_role(handle.role) == kind else None

    def _walk(
        self, prefix: str, after: str, kind: Kind, first: int
    ) -> Iterator[tuple[str, _Found]]:
        low, high = max(prefix, after + "\1"), beyond(prefix)
        if kind != "tensor":
            yield from ((row[0], row) for row in self._index.between(low, high, kind, first=first))
            return
        # The members of "g" come after "g-1" and "g.x", so a group waits for its turn.
        earlier = [low[:position] for position, character in enumerate(low) if character <= "/"]
        waiting = sorted(f"{row[0]}/" for row in self._index.groups_named(earlier))
        for row in chain(self._index.between(low, high, first=first), [(high, None)]):
            while waiting and waiting[0] < row[0]:
                yield from self._members(heapq.heappop(waiting), low, high)
            if row[1] == "group":
                heapq.heappush(waiting, f"{row[0]}/")
            elif row[1] == "tensor":
                yield row[0], row

    def _members(self, folder: str, low: str, high: str) -> Iterator[tuple[str, _Found]]:
        while True:
            group = self.entry(folder[:-1])
            if group is None or group.record.role != "group":
                return
            if manifest := self._index.manifest(group.storage):
                break
        keys = manifest.sorted_keys
        for position in range(bisect_left(keys, low, key=folder.__add__), len(keys)):
            if (name := folder + keys[position]) >= high:
                return
            yield name, (group, manifest.members[keys[position]])


def has_expired(entry: Entry) -> bool:
    expires = entry.record.expires
    return expires is not None and expires <= time.time()


def _member_entry(group: Entry, name: str, member: Member) -> Entry:
    window = (group.storage.start + member.start, member.layout.end)
    record = NameRecord("", group.record.bound, "member", group.record.expires, window)
    return Entry(group.seen, group.storage, member.layout, name, record)
