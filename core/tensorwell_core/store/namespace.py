"""What a namespace does, and the store's own. A cluster is a second, mounted at a prefix."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from tensorwell_core import fibers
from tensorwell_core.backend import waited_in_vain
from tensorwell_core.binding import Kind, kind_of_role
from tensorwell_core.blueprint import Blueprint, Contents, GroupPlan
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, OutOfMemory
from tensorwell_core.handle import GroupHandle, Handle, Role
from tensorwell_core.names import Binding
from tensorwell_core.operations.context import Access
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store.backing.pool import LARGE_BYTES
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.index.accounts import path_of
from tensorwell_core.store.index.schema import encode_members
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.snapshot import Snapshot


class Namespace(Protocol):
    """The engine has checked the caller's rights."""

    def find(self, engine: Caller, name: str) -> Handle | None:
        """Of any kind. The handle keeps nothing alive."""

    def get(self, engine: Caller, name: str, kind: Kind) -> Handle: ...

    def get_group(self, engine: Caller, name: str, version: int | None) -> GroupHandle: ...

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]: ...

    def create(
        self, engine: Caller, plan: Blueprint, contents: Contents, binding: Binding
    ) -> Handle: ...

    def create_group(self, engine: Caller, plan: GroupPlan, binding: Binding) -> GroupHandle: ...

    def link(self, engine: Caller, handle: Handle, binding: Binding) -> Handle: ...

    def delete(self, engine: Caller, name: str, kind: Kind, if_version: int | None) -> None: ...

    def claim(self, name: str) -> AbstractContextManager[bool]: ...

    def wait(self, engine: Caller, name: str, newer_than: int, timeout: float | None) -> int:
        """Alone of these, it may run in a fiber, and must then park: Note [Fibers]."""


class Mount(Namespace, Protocol):
    """A namespace whose tensors may lie elsewhere. Its handles are then far."""

    @property
    def prefix(self) -> str: ...

    def owns(self, handle: Handle) -> bool:
        """Whether the handle is far."""

    def near(self, handle: Handle) -> Handle:
        """A local copy, or else `OutOfMemory`."""

    def snapshot(self, engine: Caller, source: str | Handle, index: Index | None) -> Snapshot: ...

    def array(self, engine: Caller, handle: Handle, access: Access) -> Array:
        """Of a far handle."""

    def delete_prefix(self, prefix: str) -> int: ...

    def receipt(self, engine: Caller) -> Handle | None:
        """What an earlier attempt at the caller's step made."""

    def close(self) -> None: ...


class LocalNamespace:
    def __init__(self, store: LocalStore) -> None:
        self._store = store

    def find(self, engine: Caller, name: str) -> Handle | None:
        return self._store.lookup.find(name)

    def get(self, engine: Caller, name: str, kind: Kind) -> Handle:
        return self._store.lookup.get(name, kind)

    def get_group(self, engine: Caller, name: str, version: int | None) -> GroupHandle:
        return self._store.lookup.get_group(name, version)

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        return self._store.lookup.page(prefix, after, length, kind)

    def create(
        self, engine: Caller, plan: Blueprint, contents: Contents, binding: Binding | None
    ) -> Handle:
        store, plan.scope = self._store, engine.rights.prefix
        if plan.scope and store.header.limits:
            manifest = plan.manifest[1] if plan.manifest else None
            engine.check_descriptions(binding.attrs if binding else None, manifest)
        if binding:
            plan.path, plan.label = path_of(binding.name, plan.role), binding.name
            if plan.layout.end >= LARGE_BYTES or plan.device.durable:
                store.naming.check(binding, kind_of_role(plan.role))  # before any work is spent
        if (data := store.allocator.small_contents(plan, contents)) is not None:
            handle = engine.write(self._put, engine, plan, data, binding)
        else:
            name = partial(self._name, engine, binding) if binding else None
            handle = store.allocator.fill(plan, contents, name)
        if binding and store.header.disk_behind:
            engine.settle(binding.name)
        return handle

    def _put(
        self, engine: Caller, plan: Blueprint, data: memoryview, binding: Binding | None
    ) -> Handle:
        """The whole transaction of a small put."""
        store, journal, is_named = self._store, engine.journal, binding is not None
        needs_pin = not (journal and journal.keeps_result(is_named))
        handle, storage, _ = store.allocator.allocate(plan, data, needs_pin)
        if binding:
            store.naming.bind(binding, handle, storage, is_first=True)
        if journal:
            journal.record(handle, is_named)
        store.allocator.sweep_in_passing(storage.id)
        return handle

    def _name(self, engine: Caller, binding: Binding, handle: Handle) -> None:
        """The second transaction of a large one."""
        storage = self._store.lifetime.add_name(handle.storage.id)
        self._store.naming.bind(binding, handle, storage, is_first=True)
        engine.record(handle)

    def create_group(self, engine: Caller, plan: GroupPlan, binding: Binding | None) -> GroupHandle:
        """Without a binding, it is a draft."""
        manifest = (len(plan.members), encode_members(plan.members))
        storage = replace(plan.storage, frozen=bool(binding), manifest=manifest, role="group")
        if binding:
            binding.key, binding.by_once = plan.key, plan.by_once
        whole = self.create(engine, storage, plan.contents, binding)
        if binding is None and engine.journal:  # or a retry would take its room a second time
            engine.write(engine.record, whole)
        return GroupHandle(whole, plan.members, plan.key, plan.by_once, self.keep_of(whole))

    def keep_of(self, whole: Handle) -> int:
        entry = self._store.lookup.entry(whole.name) if whole.name else None
        return entry.record.keep if entry else 1

    def link(
        self, engine: Caller, handle: Handle, binding: Binding, group: GroupHandle | None = None
    ) -> Handle:
        store = self._store
        role: Role = "group" if group else "tensor" if handle.role == "tensor" else "view"
        if group:
            binding.key, binding.by_once = group.key, group.by_once
        named = Handle(handle.storage, handle.layout, role=role)
        engine.check_descriptions(binding.attrs)

        def change() -> Handle:
            store.budget.admit(0)
            storage = store.lifetime.add_name(named.storage.id, linked=True)
            if storage.spec is not None or (storage.members is not None and not storage.frozen):
                raise InvalidArgument("a table, or a part of a draft, takes no further name")
            store.naming.bind(binding, named, storage)
            return named

        return engine.change(change, binding.name)

    def delete(self, engine: Caller, name: str, kind: Kind, if_version: int | None) -> None:
        naming = self._store.naming
        delete = partial(naming.delete, name, kind, if_version)
        try:
            engine.change(delete, name)
        except OutOfMemory:  # a full filesystem has no room to log the end of a long history
            if kind != "group":
                raise
            while self._store.writer.run(naming.shorten_history, name, if_version):
                pass
            engine.change(delete, name)

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        with self._store.key_lock() as lock:
            yield lock.try_acquire(f"claim {name}")

    def wait(self, engine: Caller, name: str, newer_than: int, timeout: float | None) -> int:
        future = self._store.waiters.subscribe(name, newer_than, engine)
        try:
            if future.done() or fibers.wait_for(future, timeout):
                return future.result()
            raise waited_in_vain(name, newer_than, timeout)
        finally:
            future.cancel()
