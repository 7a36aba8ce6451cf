"""Binding names to storages, and unbinding them. Whatever changes one runs in a transaction."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from tensorwell_core.binding import (
    Kind,
    check_binding,
    check_version,
    expect,
    in_a_group,
    in_the_way,
    kind_of_role,
)
from tensorwell_core.errors import AlreadyExists, Conflict, NotFound, WouldBlock
from tensorwell_core.handle import Handle
from tensorwell_core.names import Binding, beyond
from tensorwell_core.store.index.accounts import path_of
from tensorwell_core.store.index.schema import Entry, NameRecord, StorageRecord, encode_layout
from tensorwell_core.store.lifetime import PROBES
from tensorwell_core.store.lookup import Lookup, has_expired
from tensorwell_core.store.quotas import Quotas
from tensorwell_core.store.storages import Part, Storages

_VERSIONS_AT_ONCE = 100


class Naming(Part):
    def __init__(self, storages: Storages, lookup: Lookup, quotas: Quotas) -> None:
        super().__init__(storages)
        self._lookup = lookup
        self._quotas = quotas

    def check(self, binding: Binding, kind: Kind) -> tuple[Entry | None, list[Entry]]:
        """Raise what binding would. Returns the predecessor, and expired names in the way."""
        name = binding.name
        self._lookup.check_local(f"{name}/" if kind == "group" else name)
        old, expired = self._index.name(name), []
        if old is None:
            if "/" in name and (group := self._lookup.group_above(name)):
                if not has_expired(group):
                    raise in_a_group(name)
                expired.append(group)
        elif has_expired(old):
            expired.append(old)
            old = None
        is_plain = binding.replace and binding.if_version is None
        if not (is_plain and (old is None or kind_of_role(old.record.role) == kind)):
            check_binding(binding, kind, self._versions.latest(old) if old else None)
        if kind == "group" and old is None:
            for entry in self._under(f"{name}/"):
                if not has_expired(entry):
                    raise in_the_way(entry.name, name)
                expired.append(entry)
        return old, expired

    def bind(
        self, binding: Binding, handle: Handle, storage: StorageRecord, *, is_first: bool = False
    ) -> None:
        """Give `handle` the name. Its storage's count of names includes this one already."""
        name, attrs = binding.name, binding.attrs
        old, expired = self.check(binding, kind_of_role(handle.role))
        if attrs:
            self._budget.admit(0, len(attrs))
        for entry in expired:
            self._lifetime.unbind(entry)
        keep = binding.keep or (old.record.keep if old else 1)
        if old and keep > 1:
            self._lifetime.trim_history(name, keep - 2)
            self._index.move_to_history(old)
            if binding.ttl or old.record.expires or keep != old.record.keep:
                self._index.unsettled.note_history(name)
        elif old:
            self._lifetime.unbind(old, leave_row=True)
        handle.name, handle.bound, handle.attrs = name, self._header.next_number(), attrs
        if binding.ttl is not None:
            handle.expires = time.time() + binding.ttl
            self._remind()
        window = (handle.storage.start, handle.storage.capacity) if storage.frozen else None
        record = NameRecord(
            "" if is_first else encode_layout(handle.layout),
            handle.bound,
            handle.role,
            handle.expires,
            window,
            attrs is not None,
            binding.key,
            binding.by_once,
            keep,
        )
        self._index.add_name(name, record, storage, attrs)
        is_only_name = storage.names == 1  # or else dropping the predecessor may change the count
        if self._header.limits:
            storage = self._quotas.named(storage, path_of(name, handle.role), handle.expires)
        if is_only_name:
            entry = Entry(self._header.sequence + 1, storage, handle.layout, name, record, attrs)
            self._index.expect(entry)

    def delete(self, name: str, kind: Kind, if_version: int | None) -> Handle:
        """Tensors and tables go by the same call."""
        entry = self._existing(name, kind)
        handle = self._versions.latest(entry)
        if not (kind == "tensor" and handle.role == "table"):
            expect(handle, name, kind)
        check_version(name, handle.version, if_version)
        if handle.role == "member":
            raise in_a_group(name)
        self._lifetime.unbind(entry)
        return handle

    def shorten_history(self, name: str, if_version: int | None) -> bool:
        """Drop a few of a group's oldest versions. Says whether it has more."""
        check_version(name, self._existing(name, "group").record.bound, if_version)
        length = max(self._index.history_length(name) - _VERSIONS_AT_ONCE, 0)
        self._lifetime.trim_history(name, length)
        return length > 0

    def delete_prefix(self, prefix: str) -> int:
        group = self._lookup.group_above(prefix)
        if group and not has_expired(group):
            raise in_a_group(prefix)
        entries = list(self._under(prefix))
        for entry in entries:
            self._lifetime.unbind(entry)
        return sum(not has_expired(entry) for entry in entries)

    def rename(self, name: str, new_name: str) -> Handle:
        entry = self._existing(name)
        if entry.record.role == "member":
            raise in_a_group(name)
        if self._lookup.entry(new_name):
            raise AlreadyExists(f"the name {new_name!r} is taken")
        if entry.record.layout and not entry.layout.numel:  # out= may be giving it a shape
            entry = self._between_writes(entry)
        self._budget.admit(0)
        self._index.drop_name(entry)
        for expired in self.check(Binding(new_name), kind_of_role(entry.record.role))[1]:
            self._lifetime.unbind(expired)
        record = replace(entry.record, bound=self._header.next_number())
        self._index.add_name(new_name, record, entry.storage, entry.attrs)
        versions = [entry, *self._index.rename_history(name, new_name)]
        if self._header.limits:
            self._quotas.renamed(versions, name, new_name)
        return self._versions.handle(replace(entry, name=new_name, record=record))

    def set_attrs(self, name: str, attrs: str | None, if_version: int | None) -> Handle:
        entry = self._existing(name)
        if entry.record.role in ("group", "member"):
            raise Conflict(f"{name!r} is a group or a member, whose attributes never change")
        check_version(name, self._versions.latest(entry).version, if_version)
        entry = self._between_writes(entry)  # a higher version would hide that write
        self._budget.admit(0, len(attrs or ""))
        record, storage, version = entry.record, entry.storage, self._header.next_number()
        if storage.frozen:  # its version is also that of a group, which must not change
            record = replace(record, bound=version, has_attrs=attrs is not None)
            self._index.drop_name(entry, leave_row=True)
            self._index.add_name(name, record, storage, attrs)
        else:
            self._index.set_attrs(entry, attrs)
            updated = replace(self._versions.caught_up(storage), written=version)
            self._index.replace_storage(storage, updated)
        return self._versions.handle(self._existing(name))

    def expire(self) -> bool:
        """Unbind some of the names whose time is up. Says whether there may be more."""
        due = self._index.expired(PROBES)
        for name in due:
            if entry := self._index.name(name):
                self._lifetime.unbind(entry)
        return len(due) == PROBES

    def _existing(self, name: str, kind: str = "tensor, group or table") -> Entry:
        entry = self._lookup.entry(name)
        if entry is None:
            self._lookup.check_local(name)
            raise NotFound(f"no {kind} is named {name!r}")
        return entry

    def _between_writes(self, entry: Entry) -> Entry:
        if not self._versions.pending(entry.storage):
            return entry
        if not self._versions.record(entry.storage.id):
            raise WouldBlock("a write is in progress")
        return self._existing(str(entry.name))

    def _under(self, prefix: str) -> Iterator[Entry]:
        rows = self._index.between(prefix, beyond(prefix), first=16, expired=True)
        return filter(None, map(self._index.entry, rows))
