"""The embedded backend: who is asking, and which namespace has the name.

Every name passes `_namespace`, and every handle from elsewhere `attach`, so rights are checked
there. `operations.context.Context` says what each method does.
"""

import heapq
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar, TypeVarTuple

import numpy as np

from tensorwell_core import arrays, blueprint, dtypes, fibers
from tensorwell_core.backend import Outcome
from tensorwell_core.binding import Kind, expect
from tensorwell_core.blueprint import Blueprint, Contents, GroupPlan
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    NotFound,
    TensorwellError,
    Unauthorized,
    Unavailable,
    WouldBlock,
)
from tensorwell_core.handle import GroupHandle, Handle, Holder, Limit, Listed, Usage
from tensorwell_core.layout import contiguous
from tensorwell_core.limits import MAX_INT64, KiB
from tensorwell_core.memory.pin import Pin, pin_of
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.names import Binding, ancestors, beyond
from tensorwell_core.operations import Operation, groups, in_place
from tensorwell_core.operations.base import Waiting
from tensorwell_core.operations.context import Access, Context
from tensorwell_core.operations.fields import Earlier, Ref
from tensorwell_core.rights import ALL, Rights
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store import drafts, holders, mapping
from tensorwell_core.store.backing.pool import LARGE_BYTES
from tensorwell_core.store.caller import Journal
from tensorwell_core.store.directory import StrPath
from tensorwell_core.store.edit import Edit, current_handle, look_again
from tensorwell_core.store.leases import LOAN, Lease
from tensorwell_core.store.lifetime import gone
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.namespace import LocalNamespace, Mount, Namespace
from tensorwell_core.store.request import Request
from tensorwell_core.store.snapshot import Snapshot, read_small
from tensorwell_core.stream import Stream

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

_BRIEF_BYTES = 256 * KiB
"""Less work than this takes less time than the hop to a thread."""
_ENTRY_BYTES = KiB
"""As much work as one name or member is."""


class Engine(Context):
    maps_memory = True
    journal: Journal | None = None
    _closed = False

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

    @staticmethod
    def open(
        path: StrPath | None = None,
        *,
        capacity: int | str | None = None,
        disk_dir: StrPath | None = None,
        group: str | int | None = None,
        deterministic: bool = True,
        read_only: bool = False,
        prefix: str = "",
    ) -> "Engine":
        store = LocalStore.open(path, capacity, disk_dir, group)
        return Engine(store, deterministic=deterministic, rights=Rights(read_only, prefix))

    @property
    def read_only(self) -> bool:
        return self.rights.read_only

    @property
    def lock_timeout(self) -> float:
        return self.store.lock_timeout

    @property
    def retry_step(self) -> tuple[str, int] | None:
        return self.journal.retry_step if self.journal else None

    @property
    def retry_key(self) -> str | None:
        return f"{step[0]}{step[1]:08x}" if (step := self.retry_step) else None

    # The backend's interface. In a fiber it parks where it would wait: Note [Fibers].

    def run(self, operation: Operation[T]) -> T:
        if isinstance(operation, Waiting) and fibers.is_awaited():
            parked: T = operation.run_parking(self, partial(self._call, operation.run, self))
            return parked
        return self._call(operation.run, self)

    def run_batch(
        self,
        operations: Iterable[Operation[Any]],
        request: str | None = None,
        lease: Lease | None = None,
    ) -> Outcome:
        self.check_open()
        return Request(self, operations, request, lease).run()

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if index is None and out is None and type(source) is Handle and source.storage.frozen:
            self.check_open()
            if (copy := mapping.frozen_copy(self.store, source, _BRIEF_BYTES)) is not None:
                return copy
        return self._call(self._read, source, index, out)

    @contextmanager
    def reading(self, source: Handle | str) -> Iterator[Stream]:
        with self._call(self.snapshot, source, None, self.lock_timeout) as snapshot:
            yield snapshot.stream()

    def array(self, handle: Handle, access: Access) -> Array:
        self.check_open()
        if access == "write":
            self.rights.check_write()
            handle.check_mutable()
            if not handle.storage.allocated:
                self.run(in_place.Reserve(tensor=handle, nbytes=0))
        for mount in self.mounts:
            if mount.owns(handle):
                return mount.array(self, handle, access)
        return mapping.array(self.store, handle, access)

    def wait(self, name: str, newer_than: int, timeout: float | None) -> int:
        self.check_open()
        return self._namespace(name, parks=True).wait(self, name, newer_than, timeout)

    def claim(self, name: str) -> AbstractContextManager[bool]:
        return self._namespace(name, write=True, parks=True).claim(name)

    def end_lease(self, lease: str) -> None:
        self.store.leases.end(self.rights.scoped(lease))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.store.waiters.dismiss(self, Unavailable("this store was closed"))
            for mount in self.mounts:
                mount.close()
            self.store.close()

    def check_open(self) -> None:
        if self._closed:
            raise Unavailable("this store is closed")

    def expect_work(self, nbytes: int = MAX_INT64, device: Device = SHM) -> None:
        if (nbytes >= _BRIEF_BYTES or device.durable) and (self._is_joined or fibers.is_awaited()):
            raise WouldBlock("this call needs a thread, and a transaction, of its own")

    # Names.

    def is_local(self, name: str) -> bool:
        return not any(name.startswith(mount.prefix) for mount in self.mounts)

    def find(self, name: str) -> Handle | None:
        return self._namespace(name).find(self, name)

    def describe(self, name: str) -> Handle:
        """A tensor's metadata. For a local name, it waits for no other process."""
        if (namespace := self._namespace(name)) is self._own:
            return self.store.names.describe(name)
        return expect(namespace.find(self, name), name, "tensor")

    def get(self, name: str, kind: Kind = "tensor") -> Handle:
        handle = self._namespace(name).get(self, name, kind)
        if self.rights.prefix and handle.role == "member":
            self._check_groups_above()
        return handle

    def get_group(self, name: str, version: int | None = None) -> GroupHandle:
        group = self._namespace(name).get_group(self, name, version)
        self.expect_work(len(group.members) * _ENTRY_BYTES // 8)
        return group

    def history(self, name: str) -> list[Handle]:
        if (namespace := self._namespace(name)) is not self._own:
            return [expect(namespace.find(self, name), name, "group")]
        return list(map(self.store.versions.handle, self.store.names.versions(name)))

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        prefix = self.rights.narrowed(prefix)
        mounts = self._mounts_under(prefix)
        self.expect_work(MAX_INT64 if mounts else length * _ENTRY_BYTES)
        if not mounts:
            return self._own.page(prefix, after, length, kind)
        pages = [space.page(prefix, after, length, kind) for space in (self._own, *mounts)]
        return list(islice(heapq.merge(*(sorted(p, key=_name) for p in pages), key=_name), length))

    def scan(self, prefix: str = "", after: str = "") -> Iterator[Listed]:
        """This store's own names, without the members of groups."""
        return self.store.names.scan(self.rights.narrowed(prefix), after)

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
        self._check_attrs(attrs)
        return self._change(partial(self.store.naming.set_attrs, name, attrs, if_version), name)

    def rename(self, name: str, new_name: str) -> Handle:
        self._check_own(name, "rename")
        self._check_own(new_name, "rename")
        return self._change(partial(self.store.naming.rename, name, new_name), new_name, name)

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        self._namespace(name, write=True).delete(self, name, kind, if_version)

    def delete_prefix(self, prefix: str) -> int:
        self._namespace(prefix, write=True)
        self.expect_work()
        shared = sum(mount.delete_prefix(prefix) for mount in self._mounts_under(prefix))
        count = self._change(lambda: shared + self.store.naming.delete_prefix(prefix), None)
        with suppress(TensorwellError):  # the janitor will get to it
            self.store.tidy()
        return count

    # Limits, and who has the memory.

    def usage(self, prefix: str = "") -> Usage:
        self.expect_work()
        return self.store.usage(self.rights.narrowed(prefix))

    def set_limit(self, prefix: str, size: int | None, evict: bool) -> int:
        if self.rights.prefix:
            raise Unauthorized("a token of a prefix may not set limits, not even its own")
        self._check_own(prefix, "a limit")
        self.store.names.check_local(prefix)
        self.expect_work()
        evicted = self._change(partial(self.store.quotas.set, prefix, size, evict))
        with suppress(TensorwellError):  # the janitor will get to it
            self.store.tidy()
        return evicted

    def limits(self) -> list[Limit]:
        self.expect_work()
        self.store.tidy()
        return [it for it in self.store.limits() if it.prefix.startswith(self.rights.prefix)]

    def holders(self, name: str | None) -> list[Holder]:
        self.expect_work()
        if name is not None and self._namespace(name) is not self._own:
            raise InvalidArgument("a cluster's name has holders on each node: leave the name out")
        return holders.holders(self.store, self.rights, name)

    # Handles.

    def resolve(self, ref: Ref) -> Handle:
        if isinstance(ref, Handle):
            return ref if isinstance(ref.storage.keeper, Pin) else self.attach(ref)
        if isinstance(ref, Earlier):
            raise InvalidArgument("only a later step of the same batch can use a step's result")
        return self.get(ref)

    def attach(self, handle: Handle) -> Handle:
        handle.check_dtype()
        if handle.name is not None:
            self.rights.check(handle.name)
        if self.mounts and any(mount.owns(handle) for mount in self.mounts):
            if self.rights.prefix and not fibers.off_loop(partial(self._is_named_far, handle)):
                raise gone()
            handle.storage.frozen = True
            return handle
        if not self.may_reach(handle.storage.id, handle.name):
            raise gone()  # which does not tell whether anyone else has such a storage
        return mapping.attach(self.store, handle)

    def may_reach(self, storage_id: int, name: str | None = None) -> bool:
        """Whether a storage has a name under the caller's prefix, or was made or is held there."""
        prefix, store = self.rights.prefix, self.store
        if not prefix:
            return True
        entry, named = store.index.storage(storage_id), name and store.names.entry(name)
        return entry is not None and bool(
            (named and named.storage.id == storage_id and named.record.role != "member")
            or (entry.storage.scope.startswith(prefix) and not entry.storage.names)
            or store.holds.is_held_between(storage_id, f"{prefix}\t", f"{prefix}\n")
            or store.holds.is_held_between(storage_id, f"{LOAN}{prefix}\t", f"{LOAN}{prefix}\n")
            or store.index.is_named_between(storage_id, prefix, beyond(prefix))
        )

    def group_of(self, whole: Handle) -> GroupHandle | None:
        if whole.name and not self.is_local(whole.name):
            with suppress(NotFound):
                return self.get_group(whole.name, whole.version)
            return None
        if self._mount_of(whole) or not (entry := self.store.index.storage(whole.storage.id)):
            return None
        with suppress(NotFound):  # its key and attributes belong to the name
            for kept in self.store.names.versions(whole.name) if whole.name else ():
                if kept.record.bound == whole.bound and kept.storage.id == whole.storage.id:
                    entry, whole.attrs = kept, kept.attrs
        is_whole = (whole.storage.start, whole.layout) == (entry.storage.start, entry.layout)
        return self.store.names.group(entry, whole) if is_whole else None

    def refresh(self, handle: Handle) -> Handle:
        if not handle.storage.frozen:
            try:
                current = current_handle(self.store, look_again(self.store, handle), handle)
                handle.catch_up(current)
            except Conflict:  # its name is gone, and with it any newer layout
                entry = look_again(self.store, handle.view(handle.layout))
                handle.storage.catch_up(self.store.versions.handle(entry).storage)
        return handle

    def flush(self, handle: Handle) -> None:
        if handle.storage.device.durable:
            self.expect_work()
            self.store.backings[handle.storage.device.name].flush(pin_of(handle))

    def lend(self, handle: Handle, ticket: str, seconds: float) -> None:
        self.store.leases.update(
            LOAN + self.rights.scoped(ticket), seconds, {"": handle.storage.id}
        )
        self.store.janitor.remind()

    def end_loan(self, ticket: str) -> None:
        self.store.leases.end(LOAN + self.rights.scoped(ticket))

    # Data.

    def create(self, plan: Blueprint, contents: Contents, binding: Binding | None) -> Handle:
        if plan.layout.end >= _BRIEF_BYTES or plan.device is not SHM:
            self.expect_work(plan.layout.end * plan.device.holds_data, plan.device)
        if binding is None:
            self.rights.check_write()
            return self._own.create(self, plan, contents, None)
        return self._namespace(binding.name, write=True).create(self, plan, contents, binding)

    def create_group(self, plan: GroupPlan, binding: Binding | None) -> GroupHandle:
        work = plan.storage.layout.end + len(plan.members) * _ENTRY_BYTES
        has_streams = any(isinstance(source, Stream) for source in plan.sources.values())
        self.expect_work(MAX_INT64 if has_streams else work, plan.storage.device)
        if binding is None or binding.keep is not None:
            self._check_own(plan.storage.label, "keep=" if binding else "a draft")
        if binding is None:
            return self._own.create_group(self, plan, None)
        return self._namespace(binding.name, write=True).create_group(self, plan, binding)

    def publish(self, draft: GroupHandle, extra: dict[str, Array], binding: Binding) -> GroupHandle:
        self._check_own(binding.name, "a draft")
        self._check_attrs(binding.attrs)
        self.expect_work(sum(array.nbytes for array in extra.values()), draft.whole.storage.device)
        group = drafts.publish(self, draft, extra, binding)
        return replace(group, keep=self._own.keep_of(group.whole))

    def create_table(self, nbytes: int, contents: Contents, binding: Binding, spec: str) -> Handle:
        self._check_own(binding.name, "a table")
        self.expect_work(nbytes)
        plan = Blueprint(contiguous(dtypes.UINT8, (nbytes,)), SHM, "static", spec=spec)
        while True:
            with suppress(AlreadyExists):
                return self._own.create(self, plan, contents, binding, "table")
            with suppress(NotFound):  # it was deleted meanwhile
                return self.get(binding.name, "table")

    def read_small(
        self, source: Ref, index: Index | None, below: int = HUGE_PAGE
    ) -> tuple[Handle, Array] | None:
        self.check_open()
        found: list[Handle] = []
        array = self._read_small(source, below, found) if index is None else None
        return None if array is None else (found[0], array)

    def snapshot(
        self, source: Ref, index: Index | None = None, wait: float | None = None
    ) -> Snapshot:
        """Whoever gives a `wait` also sees to it that a large read leaves the event loop."""
        self.check_open()
        if self._is_joined:
            self.expect_work()  # nothing waits inside a transaction
        named = source if isinstance(source, str) else self.resolve(source)
        mount = self._mount_of(named)
        if mount is not None:
            if wait == 0:
                raise WouldBlock("the cluster has to be asked")
            return mount.snapshot(self, named, index)
        snapshot = Snapshot(self.store, named, index, self.lock_timeout if wait is None else wait)
        try:
            if wait is None:
                self.expect_work(snapshot.layout.nbytes, snapshot.handle.storage.device)
        except BaseException:
            snapshot.close()
            raise
        return snapshot

    def edit(
        self,
        handle: Handle,
        deterministic: bool | None = None,
        if_version: int | None = None,
        *,
        appending: bool = False,
    ) -> Edit:
        if self.rights.read_only:
            self.rights.check_write()
        choice = self.deterministic if deterministic is None else deterministic
        return Edit(self, handle, choice, if_version, appending)

    def stage(self, source: Array | Stream) -> Array:
        layout = source.layout if isinstance(source, Stream) else arrays.layout_of(source)
        contents = source if isinstance(source, Stream) else blueprint.copy_of(layout, source)

        def copy() -> Array:
            # A slow sender could otherwise keep memory that the capacity does not count.
            if layout.nbytes < (_BRIEF_BYTES if isinstance(source, Stream) else LARGE_BYTES):
                return arrays.view(np.array(blueprint.painted(contents, layout.nbytes)), layout)
            staged = self.store.allocator.create(
                Blueprint(layout),
                contents,
                lambda *_: None,
                path=None,
                scope=self.rights.prefix,
                staged=True,
            )
            return mapping.array(self.store, staged, "write")

        is_brief = layout.nbytes < _BRIEF_BYTES and not isinstance(source, Stream)
        return copy() if is_brief else fibers.off_loop(copy)

    # What the store's parts ask of a caller.

    def within(self, journal: Journal) -> Self:
        engine = object.__new__(type(self))
        engine.__dict__.update(self.__dict__, journal=journal)
        return engine

    def write(self, change: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return change(*arguments) if self._is_joined else self.store.writer.run(change, *arguments)

    def record(self, result: Handle | int, *, is_applied: bool = True) -> None:
        if self.journal:
            self.journal.record(result, is_applied=is_applied)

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
        owner = Engine(self.store, mounts=self.mounts)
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

    def _check_attrs(self, attrs: str | None) -> None:
        if attrs:
            self.store.quotas.check_descriptions(self.rights.prefix, len(attrs), self.expect_work)

    def _change(self, change: Callable[[], T], *names: str | None) -> T:
        def recorded() -> Any:
            result: Any = change()
            self.record(result)
            return result

        result: T = self.store.allocator.with_room(self.write, recorded)
        self.settle(*names)
        return result

    def _call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if self._closed:
            self.check_open()
        try:
            return function(*arguments)
        except WouldBlock:
            if self._is_joined or not fibers.is_awaited():
                raise
        except BaseException as error:
            # A shell keeps the last traceback, and its frames may hold a lock: Note [Interrupts].
            if not isinstance(error, TensorwellError):
                traceback.clear_frames(error.__traceback__)
            raise
        return fibers.off_loop(lambda: self._call(function, *arguments))

    def _read_small(self, source: Ref, below: int, found: list[Handle] | None) -> Array | None:
        if below > _BRIEF_BYTES and fibers.is_awaited():
            below = _BRIEF_BYTES
        if isinstance(source, str):
            if self._namespace(source, parks=True) is self._own:
                return read_small(self.store, source, below, found)
        elif isinstance(source, Handle) and isinstance(source.storage.keeper, Pin):
            return read_small(self.store, source, below, found)
        return None

    def _read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if out is None and index is None:
            small = self._read_small(source, HUGE_PAGE, None)
            if small is not None:
                return small
        with self.snapshot(source, index) as snapshot:
            destination = arrays.destination(snapshot.layout, out)
            keeper = snapshot.handle.storage.keeper
            if out is not None and isinstance(keeper, Pin) and keeper.aliases(out):
                out[...] = snapshot.copy_to(arrays.private(snapshot.layout))
                return out
            return snapshot.copy_to(destination)


def _name(handle: Handle) -> str:
    return str(handle.name)
