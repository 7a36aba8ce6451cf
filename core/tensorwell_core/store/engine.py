"""The embedded backend: it runs operations on a site, and gives them the few steps they need."""

import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from tensorwell_core import arrays, blueprint
from tensorwell_core.backend import Access, Outcome, waited_in_vain
from tensorwell_core.binding import Kind
from tensorwell_core.blueprint import Blueprint, Contents
from tensorwell_core.devices import DISK, SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import (
    Conflict,
    InvalidArgument,
    NotFound,
    TensorwellError,
    Unauthorized,
    Unavailable,
)
from tensorwell_core.formats import safetensors
from tensorwell_core.handle import GroupHandle, Handle, Member
from tensorwell_core.layout import Layout
from tensorwell_core.memory.pin import Pin
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.names import Binding
from tensorwell_core.operations import Operation, in_place
from tensorwell_core.operations.fields import Earlier, Ref, Source, Template
from tensorwell_core.rules.indexing import Index
from tensorwell_core.sizes import parse_size
from tensorwell_core.store import access, batches, directory, disk_records, tables
from tensorwell_core.store.allocator import Publisher
from tensorwell_core.store.directory import StrPath
from tensorwell_core.store.editing import Edit, look_again
from tensorwell_core.store.pins import pin_of
from tensorwell_core.store.reading import Snapshot, catch_up_storage, read_unmapped
from tensorwell_core.store.reclaimer import POOL_MIN_BYTES
from tensorwell_core.store.site import Site
from tensorwell_core.stream import Stream

T = TypeVar("T")


class Engine:
    maps_memory = True

    def __init__(self, site: Site, *, deterministic: bool = True, read_only: bool = False) -> None:
        self.site = site
        self.store_id = site.id
        self.deterministic = deterministic
        self.read_only = read_only
        self._closed = False

    @staticmethod
    def open(
        path: StrPath | None = None,
        *,
        capacity: int | str | None = None,
        disk_dir: StrPath | None = None,
        group: str | int | None = None,
        deterministic: bool = True,
        read_only: bool = False,
    ) -> "Engine":
        """`group` opens the store to a Unix group, given by name or id, and it stays open."""
        limit = None if capacity is None else parse_size(capacity)
        group_id = None if group is None else access.group_id(group)
        if disk_dir:  # checked first, so that a refusal leaves no new store behind
            disk_records.FORMAT.inspect(directory.locate(disk_dir), group_id)
        site = Site.open(directory.locate(path), group_id)
        try:
            if group_id is not None:
                site.open_to(group_id)
            if disk_dir:
                site.disk.use(directory.locate(disk_dir))
                site.remind_if_untidy()  # some of what it adopted may expire
            if limit is not None:
                site.set_capacity(limit)
        except BaseException:
            site.close()
            raise
        return Engine(site, deterministic=deterministic, read_only=read_only)

    # The backend's interface.

    def run(self, operation: Operation[T]) -> T:
        self._check_open()
        try:
            return operation.run(self)
        except BaseException as error:
            _let_go(error)
            raise

    def run_batch(
        self, operations: Iterable[Operation[Any]], request: str | None = None
    ) -> Outcome:
        self._check_open()
        return batches.run(self, operations, request)

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        try:
            return self._read(source, index, out)
        except BaseException as error:
            _let_go(error)
            raise

    @contextmanager
    def reading(self, source: Handle | str) -> Iterator[Stream]:
        with self.snapshot(source) as snapshot:
            yield snapshot.stream()

    def array(self, handle: Handle, access: Access) -> Array:
        storage, pin = handle.storage, pin_of(handle)
        if access == "write":
            self._check_rights()
            handle.check_mutable()
            if not storage.allocated:
                self.run(in_place.Reserve(tensor=handle, nbytes=0))
        catch_up_storage(self.site, handle).check_readable()
        layout = handle.layout
        if access == "read":
            return arrays.view(pin.read_only(storage.start, layout.end), layout)
        if access == "write":
            return arrays.view(pin.writable(storage.start, layout.end), layout)
        skip = min(layout.offset * layout.dtype.itemsize, layout.end)
        member = handle.name if handle.role in ("member", "group") else None
        memory = pin.copy_on_write(storage.start + skip, layout.end - skip, member)
        return arrays.view(memory, layout._replace(offset=0))

    def wait(self, name: str, newer_than: int, timeout: float | None) -> int:
        self._check_open()
        future = self.site.waiters.subscribe(name, newer_than, self)
        try:
            return future.result(timeout and min(timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            raise waited_in_vain(name, newer_than, timeout) from None
        finally:
            future.cancel()

    async def wait_async(self, name: str, newer_than: int, timeout: float | None) -> int:
        import asyncio  # slow to import, and loaded already if this runs

        self._check_open()
        future = self.site.waiters.subscribe(name, newer_than, self)
        if future.done():
            return future.result()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), timeout)
        except TimeoutError:
            raise waited_in_vain(name, newer_than, timeout) from None

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        self._check_rights()
        with self.site.key_lock() as lock:
            yield lock.try_acquire(f"claim {name}")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.site.waiters.dismiss(self, Unavailable("this store was closed"))
            self.site.close()

    # What operations are made of.

    def describe(self, name: str) -> Handle:
        """A tensor's metadata. For a local name, it waits for no other process."""
        return self.site.names.describe(name)

    def is_local(self, name: str) -> bool:
        return True

    def attach(self, handle: Handle) -> Handle:
        """Check and pin a handle that came from elsewhere."""
        return self.site.pins.attach(handle)

    def is_deterministic(self, choice: bool | None) -> bool:
        return self.deterministic if choice is None else choice

    def resolve(self, ref: Ref) -> Handle:
        """A pinned handle."""
        if isinstance(ref, Handle):
            return ref if isinstance(ref.storage.keeper, Pin) else self.attach(ref)
        if isinstance(ref, Earlier):
            raise InvalidArgument("only a later step of the same batch can use a step's result")
        return self.site.names.get(ref, shared=True)

    def attach_if_present(self, handle: Handle) -> Handle:
        with suppress(NotFound):
            return self.attach(handle)
        return handle

    def template(self, ref: Template) -> tuple[Layout, Device]:
        if isinstance(ref, Layout):
            return ref, SHM
        handle = self.resolve(ref)
        return handle.layout, handle.storage.device

    def source(self, data: Source) -> tuple[Array | Stream | Handle, Layout]:
        if isinstance(data, np.ndarray):
            return data, arrays.layout_of(data)
        resolved = data if isinstance(data, Stream) else self.resolve(data)
        return resolved, resolved.layout

    def snapshot(
        self, source: Ref, index: Index | None = None, wait: float | None = None
    ) -> Snapshot:
        self._check_open()
        seconds = self.site.catalog.lock_timeout if wait is None else wait
        named = source if isinstance(source, str) else self.resolve(source)
        return Snapshot(self.site, named, index, seconds)

    def read_small(
        self, source: Ref, index: Index | None, below: int = HUGE_PAGE
    ) -> tuple[Handle, Array] | None:
        """Quicker than a snapshot, and it never waits. None says to take a snapshot after all."""
        self._check_open()
        if type(source) is str and index is None:
            return read_unmapped(self.site, source, below)
        return None

    def refresh(self, handle: Handle) -> Handle:
        if not handle.storage.frozen:
            try:
                handle.catch_up(look_again(self.site, handle))
            except Conflict:  # its name is gone, and with it any newer layout
                handle.storage.catch_up(look_again(self.site, handle.view(handle.layout)).storage)
        return handle

    def contents_from(self, layout: Layout, source: Array | Stream) -> Contents:
        if not isinstance(source, Stream):
            return blueprint.copy_of(layout, source)
        if source.layout == layout:
            return blueprint.pouring(source)
        return blueprint.copy_of(layout, self.stage(source))

    def stage(self, source: Array | Stream) -> Array:
        """A whole copy that nothing else can change. A large one counts against the capacity."""
        layout = source.layout if isinstance(source, Stream) else arrays.layout_of(source)
        contents = self.contents_from(layout, source)
        if layout.nbytes < POOL_MIN_BYTES:
            return arrays.view(np.array(blueprint.painted(contents, layout.nbytes)), layout)
        return self.array(self.create(Blueprint(layout), contents, None), "write")

    def create(self, plan: Blueprint, contents: Contents, binding: Binding | None) -> Handle:
        if plan.device is DISK:
            label = binding.name if binding else plan.label
            header, _ = safetensors.header({label: plan.layout}, {}, extended=True)
            plan = plan._replace(label=label, header=header)

        def publish(handle: Handle) -> None:
            if binding:
                self.site.names.bind(binding, handle)

        return self._allocate(plan, contents, binding, publish)

    def create_group(
        self,
        plan: Blueprint,
        contents: Contents,
        binding: Binding,
        members: dict[str, Member],
        key: str | None,
    ) -> GroupHandle:
        def publish(whole: Handle) -> None:
            whole.role = "group"
            self.site.names.bind_group(binding, GroupHandle(whole, members, key))

        return GroupHandle(self._allocate(plan, contents, binding, publish), members, key)

    def alias(self, handle: Handle, binding: Binding | None) -> Handle:
        """The handle under a further name, if there is one to give."""
        if binding is None:
            return handle
        self._check_rights()
        named = Handle(
            handle.storage, handle.layout, role="tensor" if handle.role == "tensor" else "view"
        )

        def link() -> None:
            tables.add_name(self.site.catalog, named.storage.id)
            self.site.names.bind(binding, named)

        self.site.catalog.write(link)
        self.site.settle(binding.name)
        return named

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        self._check_rights()
        self.site.catalog.write(self.site.names.delete, name, kind, if_version)
        self.site.settle(name)

    def edit(
        self,
        handle: Handle,
        deterministic: bool | None = None,
        if_version: int | None = None,
        *,
        appending: bool = False,
    ) -> Edit:
        self._check_rights()
        return Edit(
            self.site, handle, self.is_deterministic(deterministic), if_version, appending=appending
        )

    @contextmanager
    def feeding(
        self, edit: Edit, source: Array | Stream | Handle, region: Layout | None = None
    ) -> Iterator[Array | None]:
        """Open `edit`, and give the source as it was before the write began."""
        target = edit.handle
        if not target.storage.device.holds_data:
            with edit:
                yield None
        elif not isinstance(source, Handle):
            data = self.stage(source) if isinstance(source, Stream) else source
            with edit:
                yield self.stage(data) if pin_of(target).aliases(data) else data
        elif source.storage.id == target.storage.id:
            with edit:
                catch_up_storage(self.site, source).check_readable()
                data = self.array(source, "write")
                yield data if region and _are_apart(region, source.layout) else self.stage(data)
        elif source.storage.id < target.storage.id:  # always in this order, or two copies deadlock
            with self.snapshot(source) as snapshot, edit:
                yield snapshot.array
        else:
            with edit, self.snapshot(source) as snapshot:
                yield snapshot.array

    def _read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if out is None and (small := self.read_small(source, index)):
            return small[1]
        with self.snapshot(source, index) as snapshot:
            destination = arrays.destination(snapshot.layout, out)
            if out is not None and pin_of(snapshot.handle).aliases(out):
                out[...] = snapshot.copy_to(arrays.private(snapshot.layout))
                return out
            return snapshot.copy_to(destination)

    def _allocate(
        self, plan: Blueprint, contents: Contents, binding: Binding | None, publish: Publisher
    ) -> Handle:
        self._check_rights()
        if binding is None:
            self.site.janitor.remind()
            return self.site.allocator.create(plan, contents, None)
        if plan.layout.end >= POOL_MIN_BYTES or plan.device is DISK:  # before any work is spent
            self.site.names.check(binding, "group" if plan.frozen else "tensor")
        handle = self.site.allocator.create(plan, contents, publish)
        self.site.settle(binding.name)
        return handle

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("this store is closed")

    def _check_rights(self) -> None:
        if self.read_only:
            raise Unauthorized("this token is read-only")


def _let_go(error: BaseException) -> None:
    """A shell keeps the last traceback, and its frames may hold a lock. See Note [Interrupts]."""
    if not isinstance(error, TensorwellError):
        traceback.clear_frames(error.__traceback__)


def _are_apart(one: Layout, other: Layout) -> bool:
    return (
        one.end <= other.offset * other.dtype.itemsize
        or other.end <= one.offset * one.dtype.itemsize
    )
