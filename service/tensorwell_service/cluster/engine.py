"""The engine of a node: names under `cluster/` go to the cluster, and all else stays local."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeGuard, TypeVar

from tensorwell_core.backend import waited_in_vain
from tensorwell_core.binding import Kind
from tensorwell_core.blueprint import Blueprint, Contents
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, NotFound, OutOfMemory, Timeout
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, Binding, reaches_cluster
from tensorwell_core.operations import Operation, copies, entries, groups, in_place
from tensorwell_core.operations.fields import Ref, Template
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.reading import Snapshot
from tensorwell_core.stream import Chunk, Stream
from tensorwell_service.cluster.names import ClusterNames, latest
from tensorwell_service.cluster.pulling import RemoteSnapshot

T = TypeVar("T")

# Not the loop's own threads, which /readyz and /metrics need while etcd is silent.
_lookups = ThreadPoolExecutor(16, "tensorwell-wait")


class ClusterEngine(Engine):
    def __init__(self, cluster: ClusterNames, *, deterministic: bool, read_only: bool) -> None:
        super().__init__(cluster.member.site, deterministic=deterministic, read_only=read_only)
        self._cluster = cluster

    def run(self, operation: Operation[T]) -> T:
        try:
            result: T = self._run(operation)
        except (NotFound, InvalidArgument, OutOfMemory):
            # A retry may fail over its source before it gets to see that it has run already.
            name = getattr(operation, "name", None) or getattr(operation, "prefix", None)
            receipt = (
                operation.operands and _is_shared(name) and self._cluster.member.registry.receipt()
            )
            if not receipt:
                raise
            return operation.replay(self, receipt.handle())
        return result

    def is_local(self, name: str) -> bool:
        return not _is_shared(name)

    def describe(self, name: str) -> Handle:
        return self._cluster.describe(name) if _is_shared(name) else super().describe(name)

    def attach(self, handle: Handle) -> Handle:
        if not _is_far(handle):
            return super().attach(handle)
        handle.storage.frozen = True
        return handle

    def resolve(self, ref: Ref) -> Handle:
        return self._cluster.get(ref) if _is_shared(ref) else super().resolve(ref)

    def template(self, ref: Template) -> tuple[Layout, Device]:
        return (self.describe(ref).layout, SHM) if _is_shared(ref) else super().template(ref)

    def snapshot(
        self, source: Ref, index: Index | None = None, wait: float | None = None
    ) -> Snapshot:
        if not (_is_shared(source) or _is_far(source)):
            return super().snapshot(source, index, wait)
        if wait == 0:
            raise Timeout("the cluster has to be asked")
        if isinstance(source, Handle):
            return self._snapshot_of(source, index)
        return latest(lambda: self._snapshot_of(self.describe(source), index))

    def create(self, plan: Blueprint, contents: Contents, binding: Binding | None) -> Handle:
        if binding is None or not _is_shared(binding.name):
            return super().create(plan, contents, binding)
        _check_device(plan.device)
        if plan.deferred:
            raise InvalidArgument("a cluster's tensor never changes, so it cannot be deferred")
        return self._put(binding, super().create(plan, contents, None), plan.seed)

    def alias(self, handle: Handle, binding: Binding | None) -> Handle:
        if binding and _is_shared(binding.name):
            return self._put(binding, handle, handle.storage.seed)
        if binding and _is_far(handle) and _is_far(handle := self._cluster.near(handle)):
            raise OutOfMemory("a local name needs a local copy, and this node has no room for one")
        return super().alias(handle, binding)

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        if _is_shared(name):
            self._check_rights()
            self._cluster.delete(name, kind, if_version)
        else:
            super().delete(name, kind, if_version)

    async def wait_async(self, name: str, newer_than: int, timeout: float | None) -> int:
        if not _is_shared(name):
            return await super().wait_async(name, newer_than, timeout)
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while True:
            changed = self._cluster.member.mirror.subscribe(name)
            try:
                found = await loop.run_in_executor(_lookups, self._cluster.find, name)
                if found and found.version > newer_than:
                    return found.version
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await asyncio.wrap_future(changed)
                    continue
                raise waited_in_vain(name, newer_than, timeout)
            finally:
                changed.cancel()

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        if _is_shared(name):
            self._check_rights()
            with self._cluster.member.session.holding(f"claims/{name}") as marker:
                yield marker is not None
        else:
            with super().claim(name) as ours:
                yield ours

    def _run(self, operation: Operation[Any]) -> Any:
        match operation:
            case entries.Get(name=name) if _is_shared(name):
                return self._cluster.get(name)
            case entries.Find(name=name) if _is_shared(name):
                return self._cluster.find(name)
            case groups.GetGroup(prefix=prefix) if _is_shared(prefix):
                return self._cluster.get_group(prefix)
            case entries.List(prefix=prefix) if reaches_cluster(prefix):
                return self._list(operation)
            # These two stream, so that they also pass through a node that has no room.
            case copies.Put(name=name, dtype=None) if _is_shared(name):
                _check_device(operation.device or SHM)
                return self._put(operation.binding(), self.source(operation.data)[0])
            case groups.PutGroup(prefix=prefix) if _is_shared(prefix):
                return self._put_group(operation)
            case in_place.InPlace(tensor=name) if _is_shared(name):
                self.describe(name).check_mutable()
        return super().run(operation)

    def _list(self, operation: entries.List) -> entries.Page:
        local, limit = super().run(operation), operation.limit
        kind: Kind = "group" if operation.groups else "tensor"
        shared = self._cluster.page(operation.prefix, operation.cursor, limit + 1, kind)
        found = sorted(local.entries + shared, key=lambda handle: str(handle.name))
        has_more = local.cursor is not None or len(found) > limit
        return entries.Page(found[:limit], found[limit - 1].name if has_more else None)

    def _snapshot_of(self, far: Handle, index: Index | None) -> Snapshot:
        handle = self._cluster.near(far)
        if _is_far(handle):
            return RemoteSnapshot(self._cluster.member, handle, index)
        return super().snapshot(handle, index)

    def _put(
        self, binding: Binding, source: Array | Stream | Handle, seed: int | None = None
    ) -> Handle:
        self._check_rights()
        _, layout = self.source(source)
        packed = contiguous(layout.dtype, layout.shape)
        return self._cluster.put(binding, packed, self._chunks(source), seed)

    def _put_group(self, operation: groups.PutGroup) -> GroupHandle:
        self._check_rights()
        _check_device(operation.device)
        _, sources, members, nbytes = operation.arrange(self)

        def chunks() -> Iterator[Chunk]:
            end = 0
            for key, source in sources.items():
                layout, start = members[key]
                yield bytes(start - end)
                yield from self._chunks(source)
                end = start + layout.nbytes
            yield bytes(nbytes - end)

        return self._cluster.put_group(
            operation.binding(), members, operation.key, nbytes, chunks()
        )

    def _chunks(self, source: Array | Stream | Handle) -> Iterator[Chunk]:
        if isinstance(source, Handle):
            with self.reading(source) as stream:
                yield from stream.chunks()
        else:
            yield from source.chunks() if isinstance(source, Stream) else copying.chunks(source)


def _is_shared(ref: object) -> TypeGuard[str]:
    return isinstance(ref, str) and ref.startswith(CLUSTER_PREFIX)


def _is_far(ref: object) -> TypeGuard[Handle]:
    return isinstance(ref, Handle) and ref.storage.id >= FIRST_BLOB_ID


def _check_device(device: Device) -> None:
    if device is not SHM:
        raise InvalidArgument(f"a cluster's tensors are in memory, not on the {device.name} device")
