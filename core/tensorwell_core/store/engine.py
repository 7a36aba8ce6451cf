"""The embedded backend: it runs operations, and gives them handles and data.

`operations.context.Context` says what each method does.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from tensorwell_core import arrays, blueprint, dtypes, fibers
from tensorwell_core.backend import Outcome
from tensorwell_core.blueprint import Blueprint, Contents, GroupPlan
from tensorwell_core.devices import SHM
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    NotFound,
    TensorwellError,
    Unavailable,
    WouldBlock,
)
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.layout import contiguous
from tensorwell_core.limits import MAX_INT64
from tensorwell_core.memory.pin import Pin, pin_of
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.names import Binding
from tensorwell_core.operations import Operation, in_place
from tensorwell_core.operations.base import Waiting
from tensorwell_core.operations.context import BRIEF_BYTES, ENTRY_BYTES, Access
from tensorwell_core.operations.fields import Earlier, Ref
from tensorwell_core.rights import Rights
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store import drafts, mapping
from tensorwell_core.store.backing.pool import LARGE_BYTES
from tensorwell_core.store.directory import StrPath
from tensorwell_core.store.edit import Edit
from tensorwell_core.store.leases import LOAN, Lease
from tensorwell_core.store.lifetime import gone
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.request import Request
from tensorwell_core.store.routing import Router
from tensorwell_core.store.snapshot import Snapshot, read_small
from tensorwell_core.stream import Stream

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Engine(Router):
    maps_memory = True
    _closed = False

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
            if (copy := mapping.frozen_copy(self.store, source, BRIEF_BYTES)) is not None:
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

    # Handles.

    def resolve(self, ref: Ref) -> Handle:
        if isinstance(ref, Handle):
            return ref if isinstance(ref.storage.keeper, Pin) else self.attach(ref)
        if isinstance(ref, Earlier):
            raise InvalidArgument(
                f"step {ref.step} is not an earlier step of the same batch that gives a tensor"
            )
        return self.get(ref)

    def attach(self, handle: Handle) -> Handle:
        handle.check_dtype()
        if handle.name is not None:
            self.rights.check(handle.name)
        if self.mounts and any(mount.owns(handle) for mount in self.mounts):
            if self._is_joined:
                self.expect_work()  # nothing waits inside a transaction
            if self.rights.prefix and not fibers.off_loop(partial(self._is_named_far, handle)):
                raise gone()
            handle.storage.frozen = True
            return handle
        if not self.may_reach(handle.storage.id, handle.name):
            raise gone()  # which does not tell whether anyone else has such a storage
        return mapping.attach(self.store, handle)

    def group_of(self, whole: Handle) -> GroupHandle | None:
        if whole.name and not self.is_local(whole.name):
            with suppress(NotFound):
                return self.get_group(whole.name, whole.version)
            return None
        if self._mount_of(whole) or not (entry := self.store.index.storage(whole.storage.id)):
            return None
        with suppress(NotFound):  # its key and attributes belong to the name
            for kept in self.store.lookup.versions(whole.name) if whole.name else ():
                if kept.record.bound == whole.bound and kept.storage.id == whole.storage.id:
                    entry, whole.attrs = kept, kept.attrs
        is_whole = (whole.storage.start, whole.layout) == (entry.storage.start, entry.layout)
        return self.store.lookup.group(entry, whole) if is_whole else None

    def refresh(self, handle: Handle) -> Handle:
        if not handle.storage.frozen:
            try:
                handle.catch_up(self.store.lookup.again(handle)[1])
            except Conflict:  # its name is gone, and with it any newer layout
                _, view = self.store.lookup.again(handle.view(handle.layout))
                handle.storage.catch_up(view.storage)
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
        if plan.layout.end >= BRIEF_BYTES or plan.device is not SHM:
            self.expect_work(plan.layout.end * plan.device.holds_data, plan.device)
        if binding is None:
            self.rights.check_write()
            return self._own.create(self, plan, contents, None)
        return self._namespace(binding.name, write=True).create(self, plan, contents, binding)

    def create_group(self, plan: GroupPlan, binding: Binding | None) -> GroupHandle:
        work = plan.storage.layout.end + len(plan.members) * ENTRY_BYTES
        has_streams = any(isinstance(source, Stream) for source in plan.sources.values())
        self.expect_work(MAX_INT64 if has_streams else work, plan.storage.device)
        if binding is None or binding.keep is not None:
            self._check_own(plan.storage.label, "keep=" if binding else "a draft")
        if binding is None:
            return self._own.create_group(self, plan, None)
        return self._namespace(binding.name, write=True).create_group(self, plan, binding)

    def publish(self, draft: GroupHandle, extra: dict[str, Array], binding: Binding) -> GroupHandle:
        self._check_own(binding.name, "a draft")
        if binding.attrs:
            self.check_descriptions(binding.attrs)
        self.expect_work(sum(array.nbytes for array in extra.values()), draft.whole.storage.device)
        group = drafts.publish(self, draft, extra, binding)
        return replace(group, keep=self._own.keep_of(group.whole))

    def create_table(self, nbytes: int, contents: Contents, binding: Binding, spec: str) -> Handle:
        self._check_own(binding.name, "a table")
        self.expect_work(nbytes)
        plan = Blueprint(
            contiguous(dtypes.UINT8, (nbytes,)), SHM, "static", spec=spec, role="table"
        )
        while True:
            with suppress(AlreadyExists):
                return self._own.create(self, plan, contents, binding)
            with suppress(NotFound):  # it was deleted meanwhile
                return self.get(binding.name, "table")

    def read_small(
        self, source: Ref, index: Index | None, below: int = HUGE_PAGE
    ) -> tuple[Handle, Array] | None:
        self.check_open()
        if index is not None:
            return None
        if below > BRIEF_BYTES and fibers.is_awaited():
            below = BRIEF_BYTES
        if isinstance(source, str):
            if self._namespace(source, parks=True) is self._own:
                return read_small(self.store, source, below)
        elif isinstance(source, Handle) and isinstance(source.storage.keeper, Pin):
            return read_small(self.store, source, below)
        return None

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
        source: Array | Stream | Handle | None = None,
    ) -> Edit:
        self.rights.check_write()
        choice = self.deterministic if deterministic is None else deterministic
        return Edit(self, handle, choice, if_version, appending, source)

    def stage(self, source: Array | Stream) -> Array:
        layout = source.layout if isinstance(source, Stream) else arrays.layout_of(source)
        contents = source if isinstance(source, Stream) else blueprint.copy_of(layout, source)

        def copy() -> Array:
            # A slow sender could otherwise keep memory that the capacity does not count.
            if layout.nbytes < (BRIEF_BYTES if isinstance(source, Stream) else LARGE_BYTES):
                return arrays.view(np.array(blueprint.painted(contents, layout.nbytes)), layout)
            plan = Blueprint(layout, scope=self.rights.prefix, staged=True)
            self.store.allocator.free_a_spare(plan)
            staged = self.store.allocator.fill(plan, contents)
            return mapping.array(self.store, staged, "write")

        is_brief = layout.nbytes < BRIEF_BYTES and not isinstance(source, Stream)
        return copy() if is_brief else fibers.off_loop(copy)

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

    def _read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if out is None and (small := self.read_small(source, index)):
            return small[1]
        with self.snapshot(source, index) as snapshot:
            destination = arrays.destination(snapshot.layout, out)
            keeper = snapshot.handle.storage.keeper
            if out is not None and isinstance(keeper, Pin) and keeper.aliases(out):
                out[...] = snapshot.copy_to(arrays.private(snapshot.layout))
                return out
            return snapshot.copy_to(destination)
