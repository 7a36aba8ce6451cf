"""Who is asking, and which namespace has the name: the half of the engine that deals in names.

Every name passes `_namespace`, and every storage that a caller claims `may_reach`, so rights are
checked there.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar, TypeVarTuple

from tensorwell_core import fibers
from tensorwell_core.binding import Kind, expect
from tensorwell_core.devices import SHM, Device
from tensorwell_core.errors import (
    Conflict,
    InvalidArgument,
    TensorwellError,
    Unauthorized,
    WouldBlock,
)
from tensorwell_core.handle import GroupHandle, Handle, Holder, Limit, Listed, Usage
from tensorwell_core.limits import MAX_INT64
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.pin import pin_of
from tensorwell_core.names import Binding, ancestors, beyond
from tensorwell_core.operations import Operation, groups
from tensorwell_core.operations.context import BRIEF_BYTES, ENTRY_BYTES
from tensorwell_core.rights import ALL, Rights
from tensorwell_core.store import holders
from tensorwell_core.store.caller import Caller, Result
from tensorwell_core.store.journal import Journal
from tensorwell_core.store.leases import LOAN
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.namespace import LocalNamespace, Mount, Namespace

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Router(Caller):
    journal: Journal | None = None

    def __init__(
        self,
        store: LocalStore,
        *,
        deterministic: bool = True,
        rights: Rights = ALL,
        mounts: Sequence[Mount] = (),
    ) -> None:
        self.store, self.store_id = store, store.id
        self.deterministic = deterministic
        self.rights = rights
        self.mounts = mounts
        self._own = LocalNamespace(store)

    @property
    def lock_timeout(self) -> float:
        return self.store.lock_timeout

    @property
    def retry_step(self) -> tuple[str, int] | None:
        journal = self.journal
        return (journal.digest, len(journal.results)) if journal and journal.digest else None

    @property
    def retry_key(self) -> str | None:
        return f"{step[0]}{step[1]:08x}" if (step := self.retry_step) else None

    def expect_work(self, nbytes: int = MAX_INT64, device: Device = SHM) -> None:
        if (nbytes >= BRIEF_BYTES or device.durable) and (self._is_joined or fibers.is_awaited()):
            raise WouldBlock("this call needs a thread, and a transaction, of its own")

    # Names.

    def is_local(self, name: str) -> bool:
        return not any(name.startswith(mount.prefix) for mount in self.mounts)

    def find(self, name: str) -> Handle | None:
        return self._namespace(name).find(self, name)

    def describe(self, name: str) -> Handle:
        """A tensor's metadata. For a local name, it waits for no other process."""
        if (namespace := self._namespace(name)) is self._own:
            return self.store.lookup.describe(name)
        return expect(namespace.find(self, name), name, "tensor")

    def get(self, name: str, kind: Kind = "tensor") -> Handle:
        handle = self._namespace(name).get(self, name, kind)
        if self.rights.prefix and handle.role == "member":
            self._check_groups_above()
        return handle

    def get_group(self, name: str, version: int | None = None) -> GroupHandle:
        group = self._namespace(name).get_group(self, name, version)
        self.expect_work(len(group.members) * ENTRY_BYTES // 8)
        return group

    def history(self, name: str) -> list[Handle]:
        if (namespace := self._namespace(name)) is not self._own:
            return [expect(namespace.find(self, name), name, "group")]
        return list(map(self.store.versions.handle, self.store.lookup.versions(name)))

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        prefix = self.rights.narrowed(prefix)
        mounts = self._mounts_under(prefix)
        self.expect_work(MAX_INT64 if mounts else length * ENTRY_BYTES)
        if not mounts:
            return self._own.page(prefix, after, length, kind)
        pages = [space.page(prefix, after, length, kind) for space in (self._own, *mounts)]
        return list(islice(heapq.merge(*(sorted(p, key=_name) for p in pages), key=_name), length))

    def scan(self, prefix: str = "", after: str = "") -> Iterator[Listed]:
        """This store's own names, without the members of groups."""
        return self.store.lookup.scan(self.rights.narrowed(prefix), after)

    def alias(self, handle: Handle, binding: Binding | None) -> Handle:
        if binding is None:
            return handle
        self.expect_work(0, handle.storage.device)
        namespace = self._namespace(binding.name, write=True)
        if namespace is self._own and (mount := self._mount_of(handle)):
            handle = mount.near(handle)
        return namespace.link(self, handle, binding)

    def link_group(self, group: GroupHandle, binding: Binding) -> GroupHandle:
        whole = group.whole
        if not (self.is_local(binding.name) and self.is_local(str(whole.name))):
            return self.create_group(groups.plan_copy(self, group, binding.name), binding)
        self._namespace(binding.name, write=True)
        self.expect_work(0, whole.storage.device)
        linked = self._own.link(self, whole, binding, group)
        return replace(group, whole=linked, keep=self._own.keep_of(linked))

    def set_attrs(self, name: str, attrs: str | None, if_version: int | None = None) -> Handle:
        self._check_own(name, "set_attrs")
        if attrs:  # taking them away is always allowed
            self.check_descriptions(attrs)
        change = partial(self.store.naming.set_attrs, name, attrs, if_version)
        return self._change_between_writes(change, name)

    def rename(self, name: str, new_name: str) -> Handle:
        self._check_own(name, "rename")
        self._check_own(new_name, "rename")
        return self._change_between_writes(
            partial(self.store.naming.rename, name, new_name), name, new_name
        )

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        self._namespace(name, write=True).delete(self, name, kind, if_version)

    def delete_prefix(self, prefix: str) -> int:
        self._namespace(prefix, write=True)
        self.expect_work()
        shared = sum(mount.delete_prefix(prefix) for mount in self._mounts_under(prefix))
        return self._free(lambda: shared + self.store.naming.delete_prefix(prefix), None)

    # Limits, and who has the memory.

    def usage(self, prefix: str = "") -> Usage:
        self.expect_work()
        return self.store.usage(self.rights.narrowed(prefix))

    def set_limit(self, prefix: str, size: int | None, evict: bool) -> int:
        if self.rights.prefix:
            raise Unauthorized("a token of a prefix may not set limits, not even its own")
        self._check_own(prefix, "a limit")
        self.store.lookup.check_local(prefix)
        self.expect_work()
        return self._free(partial(self.store.quotas.set, prefix, size, evict))

    def limits(self) -> list[Limit]:
        self.expect_work()
        self.store.tidy()
        return [it for it in self.store.limits() if it.prefix.startswith(self.rights.prefix)]

    def holders(self, name: str | None) -> list[Holder]:
        self.expect_work()
        if name is not None and self._namespace(name) is not self._own:
            raise InvalidArgument("a cluster's name has holders on each node: leave the name out")
        return holders.holders(self.store, self.rights, name)

    # What the store's parts ask of a caller.

    def may_reach(self, storage_id: int, name: str | None = None) -> bool:
        """Whether a storage has a name under the caller's prefix, or was made or is held there."""
        prefix, store = self.rights.prefix, self.store
        if not prefix:
            return True
        entry, named = store.index.storage(storage_id), name and store.lookup.entry(name)
        return entry is not None and bool(
            (named and named.storage.id == storage_id and named.record.role != "member")
            or (entry.storage.scope.startswith(prefix) and not entry.storage.names)
            or store.holds.is_held_between(storage_id, f"{prefix}\t", f"{prefix}\n")
            or store.holds.is_held_between(storage_id, f"{LOAN}{prefix}\t", f"{LOAN}{prefix}\n")
            or store.index.is_named_between(storage_id, prefix, beyond(prefix))
        )

    def check_descriptions(self, *texts: Sized | None) -> None:
        adding = sum(len(text) for text in texts if text)
        self.store.quotas.check_descriptions(self.rights.prefix, adding, self.expect_work)

    def within(self, journal: Journal) -> Self:
        engine = object.__new__(type(self))
        engine.__dict__.update(self.__dict__, journal=journal)
        return engine

    def write(self, change: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if self.journal and self.journal.is_joined:
            return change(*arguments)
        return self.store.allocator.with_room(self.store.writer.run, change, *arguments)

    def change(self, change: Callable[[], Result], *names: str | None) -> Result:
        def recorded() -> Result:
            self.record(result := change())
            return result

        result = self.write(recorded)
        self.settle(*names)
        return result

    def record(self, result: Handle | int) -> None:
        if self.journal:
            self.journal.record(result)

    def settle(self, *names: str | None) -> None:
        if self.store.header.disk_behind:
            if self._is_joined:
                raise Conflict("a step that reaches the disk needs a transaction of its own")
            for name in names:
                fibers.off_loop(partial(self.store.settle, name))

    def receipt_elsewhere(self, operation: Operation[Any]) -> Handle | None:
        name = getattr(operation, "name", None) or getattr(operation, "prefix", None)
        for mount in self.mounts if name and operation.operands else ():
            if str(name).startswith(mount.prefix):
                return fibers.off_loop(partial(mount.receipt, self))
        return None

    @property
    def _is_joined(self) -> bool:
        return self.journal is not None and self.journal.is_joined

    def _namespace(self, name: str, *, write: bool = False, parks: bool = False) -> Namespace:
        rights = self.rights
        if rights.prefix or (write and rights.read_only):
            rights.check(name)
            if write:
                rights.check_write()
        for mount in self.mounts:
            if name.startswith(mount.prefix):
                if not parks:
                    self.expect_work()
                return mount
        return self._own

    def _mount_of(self, source: str | Handle) -> Mount | None:
        if isinstance(source, str):
            namespace = self._namespace(source)
            return next((mount for mount in self.mounts if mount is namespace), None)
        for mount in self.mounts:
            if mount.owns(source):
                self.expect_work()
                return mount
        return None

    def _check_groups_above(self) -> None:
        """A handle of a member opens its group's whole storage, so all of that must be in reach."""
        owner = type(self)(self.store, mounts=self.mounts)
        for name in ancestors(self.rights.prefix.removesuffix("/")):
            if (found := owner.find(name)) and found.role == "group":
                raise Unauthorized(
                    "that is a member of a group whose name lies outside this token's prefix: it "
                    "can be read by its name, but gives no handle"
                )

    def _is_named_far(self, handle: Handle) -> bool:
        """Nothing holds a far handle, so only its name can show that it is within reach."""
        found, ours = handle.name and self.find(handle.name), handle.storage
        if not found or found.storage.id != ours.id:
            return False
        end = found.storage.start + found.storage.capacity
        return found.storage.start <= ours.start <= end - max(ours.capacity, handle.layout.end)

    def _mounts_under(self, prefix: str) -> list[Mount]:
        """Those with names that may start with it."""
        return [m for m in self.mounts if m.prefix.startswith(prefix[: len(m.prefix)])]

    def _check_own(self, name: str, feature: str) -> None:
        if self._namespace(name, write=True, parks=True) is not self._own:
            raise InvalidArgument(f"{feature} is not available for a cluster's names")

    def _free(self, change: Callable[[], int], *names: str | None) -> int:
        """For a change that may unbind more than one transaction can take back."""
        count = self.change(change, *names)
        with suppress(TensorwellError):  # the janitor will get to it
            self.store.tidy()
        return count

    def _change_between_writes(
        self, change: Callable[[], Handle], name: str, *others: str
    ) -> Handle:
        with suppress(WouldBlock):
            return self.change(change, *others, name)
        while True:  # the writer's gate has a queue, so a busy writer cannot starve this
            written = self.store.lookup.get(name)
            with StorageLock(pin_of(written).open()) as lock, suppress(WouldBlock):
                lock.enter_gate(self.lock_timeout, write=False)
                return self.change(change, *others, name)


def _name(handle: Handle) -> str:
    return str(handle.name)
