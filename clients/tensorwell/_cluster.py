"""The cluster's names, as a namespace of a node's engine.

A service has etcd behind it. A process that maps the node's store has that service behind it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.backend import Backend
from tensorwell_core.binding import Kind
from tensorwell_core.blueprint import Blueprint, Contents, Copy, GroupPlan
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, NotFound, OutOfMemory
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.kernels import copying
from tensorwell_core.lazy import cached_attribute
from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, Binding
from tensorwell_core.operations import copies, entries, groups
from tensorwell_core.operations.context import Access
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.snapshot import Snapshot
from tensorwell_core.stream import Stream

Source: TypeAlias = Array | Stream | Handle


class ClusterMount(ABC):
    """A far handle has a blob's id for its storage: this node has no room for a copy."""

    prefix = CLUSTER_PREFIX

    def owns(self, handle: Handle) -> bool:
        return handle.storage.id >= FIRST_BLOB_ID

    def create(
        self, engine: Caller, plan: Blueprint, contents: Contents, binding: Binding
    ) -> Handle:
        check_device(plan.device)
        if plan.deferred:
            raise InvalidArgument("a cluster's tensor never changes, so it cannot be deferred")
        # Only a put replaces. It streams where it can, and so passes through a full node.
        source: Source | None = _as_it_is(plan, contents) if binding.replace else None
        if source is None:  # made outside the request, which would hold it as its result
            source = Engine(engine.store, rights=engine.rights).create(plan, contents, None)
        return self.put(engine, source, binding)

    def link(self, engine: Caller, handle: Handle, binding: Binding) -> Handle:
        return self.put(engine, handle, binding)

    @abstractmethod
    def put(self, engine: Caller, source: Source, binding: Binding) -> Handle:
        """A row-major copy."""


class ServiceMount(ClusterMount):
    """The node's service resolves the names, and this process maps the results."""

    def __init__(self, store_id: str, connect: Callable[[], Backend]) -> None:
        self._store_id = store_id
        self._connect = connect

    def find(self, engine: Caller, name: str) -> Handle | None:
        return self._service.run(entries.Find(name=name))

    def get(self, engine: Caller, name: str, kind: Kind) -> Handle:
        if kind == "group":
            return self.get_group(engine, name, None).whole
        if kind == "table":
            raise InvalidArgument("a table is not available for a cluster's names")
        return self._mapped(engine, self._service.run(entries.Get(name=name)))

    def get_group(self, engine: Caller, name: str, version: int | None) -> GroupHandle:
        group = self._service.run(groups.GetGroup(prefix=name, version=version))
        self._mapped(engine, group.whole)
        return group

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        found: list[Handle] = []
        prefix, cursor = max(prefix, self.prefix, key=len), None if kind == "table" else after
        while cursor is not None and len(found) < length:
            limit = min(length - len(found), MAX_PAGE_LENGTH)
            asked = entries.List(prefix=prefix, cursor=cursor, limit=limit, groups=kind == "group")
            more, cursor = self._service.run(asked)
            found += more
        return found

    def put(self, engine: Caller, source: Source, binding: Binding) -> Handle:
        named: dict[str, Any] = _options(binding) | {"name": binding.name}
        if binding.replace or not isinstance(source, Handle):
            put = copies.Put(data=source, if_version=binding.if_version, **named)
            return self._mapped(engine, self._service.run(put))
        return self._mapped(engine, self._service.run(entries.Link(tensor=source, **named)))

    def create_group(self, engine: Caller, plan: GroupPlan, binding: Binding) -> GroupHandle:
        sources = {id(plan.members[key]): source for key, source in plan.sources.items()}
        put = groups.PutGroup(
            prefix=binding.name,
            members={key: sources[id(member)] for key, member in plan.members.items()},
            if_version=binding.if_version,
            key=plan.key,
            by_once=plan.by_once,
            device=plan.storage.device,
            **_options(binding),
        )
        group = self._service.run(put)
        self._mapped(engine, group.whole)
        return group

    def delete(self, engine: Caller, name: str, kind: Kind, if_version: int | None) -> None:
        if kind == "group":
            self._service.run(groups.DeleteGroup(prefix=name, if_version=if_version))
        else:
            self._service.run(entries.Delete(name=name, if_version=if_version))

    def delete_prefix(self, prefix: str) -> int:
        return self._service.run(entries.DeletePrefix(prefix=max(prefix, self.prefix, key=len)))

    def claim(self, name: str) -> AbstractContextManager[bool]:
        return self._service.claim(name)

    def wait(self, engine: Caller, name: str, newer_than: int, timeout: float | None) -> int:
        return self._service.wait(name, newer_than, timeout)

    def near(self, handle: Handle) -> Handle:
        raise no_room()

    def array(self, engine: Caller, handle: Handle, access: Access) -> Array:
        return self._service.array(handle, access)

    def snapshot(self, engine: Caller, source: str | Handle, index: Index | None) -> Snapshot:
        handle = self.get(engine, source, "tensor") if isinstance(source, str) else source
        if not self.owns(handle):
            return Snapshot(engine.store, handle, index, engine.lock_timeout)
        return FarSnapshot(handle, self._reading(source, index))

    def receipt(self, engine: Caller) -> None:
        """Only a service's requests are retried."""

    def close(self) -> None:
        if "_service" in vars(self):
            self._service.close()

    @cached_attribute
    def _service(self) -> Backend:
        """Made on first use, so that local names work while the service is down."""
        service = self._connect()
        if service.store_id != self._store_id:
            service.close()
            raise NotFound("the service now has another store than the one that is mapped here")
        return service

    def _mapped(self, engine: Caller, handle: Handle) -> Handle:
        if not self.owns(handle):
            handle.storage.keeper = engine.attach(handle).storage.keeper
        return handle

    @contextmanager
    def _reading(self, source: str | Handle, index: Index | None) -> Iterator[Stream]:
        if index is None:
            with self._service.reading(source) as stream:
                yield stream
        else:
            array = self._service.read(source, index, None)
            yield Stream.of(array)


class FarSnapshot(Snapshot):
    """A holder does the read, and its bytes pass through."""

    def __init__(self, handle: Handle, reading: AbstractContextManager[Stream]) -> None:
        self._lock, self._open = None, ExitStack()
        self._stream = self._open.enter_context(reading)
        self.handle, self.layout = handle, self._stream.layout

    @property
    def array(self) -> Array:  # type: ignore[override]
        raise no_room()

    @property
    def lies_ready(self) -> bool:
        return False

    def close(self) -> None:
        self._open.close()

    def stream(self) -> Stream:
        return self._stream

    def as_source(self) -> Stream:
        return self._stream

    def copy_to(self, out: Array) -> Array:
        """By way of a private array: a transfer can break off, and must leave `out` as it was."""
        packed = arrays.private(self.layout)
        self._stream.pour(arrays.as_bytes(packed))
        copying.copy(out, packed)
        return out


def check_device(device: Device) -> None:
    if device is not SHM:
        raise InvalidArgument(f"a cluster's tensors are in memory, not on the {device.name} device")


def no_room() -> OutOfMemory:
    return OutOfMemory("this node has no room for a copy, so it can only pass the bytes on")


def _options(binding: Binding) -> dict[str, Any]:
    return {"ttl": binding.ttl, "attrs": binding.attrs}


def _as_it_is(plan: Blueprint, contents: Contents) -> Array | Stream | None:
    if isinstance(contents, memoryview):
        return arrays.view(np.frombuffer(contents, np.uint8), plan.layout)
    if isinstance(contents, Copy) and arrays.layout_of(contents.source) == plan.layout:
        return contents.source
    return contents if isinstance(contents, Stream) else None
