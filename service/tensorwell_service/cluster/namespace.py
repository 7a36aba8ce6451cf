"""The calls on cluster names, from the registry's records and the nodes' blobs."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from time import monotonic
from typing import Any, TypeVar

from tensorwell._cluster import ClusterMount, FarSnapshot, Source, check_device
from tensorwell_core import fibers
from tensorwell_core.backend import waited_in_vain
from tensorwell_core.binding import Kind, expect
from tensorwell_core.blueprint import GroupPlan
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, NotFound, OutOfMemory, Unavailable
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout
from tensorwell_core.names import FIRST_BLOB_ID, Binding
from tensorwell_core.operations.context import Access
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.snapshot import Snapshot
from tensorwell_core.stream import Chunk, Stream
from tensorwell_service.cluster import group_members, keys, pulling
from tensorwell_service.cluster.blobs import Blob
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.name_records import MAX_ATTRS_BYTES, Manifest, Record
from tensorwell_service.cluster.pulling import Lost, Superseded
from tensorwell_service.cluster.registry import receipt_key
from tensorwell_service.cluster.replication import Replication

T = TypeVar("T")

# Waits have threads of their own, so that a silent etcd holds up nothing else.
_lookups = ThreadPoolExecutor(16, "tensorwell-wait")


class ClusterNamespace(ClusterMount):
    def __init__(self, member: Member) -> None:
        self._member = member
        self._registry = member.registry
        self._group = lru_cache(maxsize=64)(self._read_group)

    def find(self, engine: Caller, name: str) -> Handle | None:
        def attempt() -> Handle | None:
            found = self._registry.find(name, engine.retry_step)
            if found is None or found.name == name:
                return found.handle() if found else None
            group, key = self._group(found), name.removeprefix(f"{found.name}/")
            return group.member(key) if key in group.members else None

        return _latest(attempt)

    def get(self, engine: Caller, name: str, kind: Kind) -> Handle:
        if kind == "table":
            raise InvalidArgument("a table is not available for a cluster's names")
        return _latest(lambda: self._near_if_room(expect(self.find(engine, name), name, kind)))

    def get_group(self, engine: Caller, name: str, version: int | None) -> GroupHandle:
        def attempt() -> GroupHandle:
            record = self._registry.find(name, engine.retry_step)
            if record is None or (record.name, record.kind) != (name, "group"):
                expect(self.find(engine, name), name, "group")
                raise Superseded("it has just become a group")
            if version not in (None, record.version):
                raise NotFound(f"a cluster keeps only the current version of {name!r}")
            whole = self._near_if_room(record.handle())
            return replace(self._group(record), whole=whole)

        return _latest(attempt)

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        prefix = max(prefix, self.prefix, key=len)
        named = map(Record.handle, self._registry.scan(prefix, after, kind, length))
        found = list(itertools.islice(named, length))
        if kind == "tensor":
            opened = self._group_or_successor
            found += group_members.page(self._registry, opened, prefix, after, length)
        return found

    def put(self, engine: Caller, source: Source, binding: Binding) -> Handle:
        seed = source.storage.seed if isinstance(source, Handle) else None
        _, layout = engine.source(source)
        record = _new_record(binding, "tensor", layout, seed=seed)
        return self._publish(engine, binding, record, layout.nbytes, _chunks(engine, source))

    def create_group(self, engine: Caller, plan: GroupPlan, binding: Binding) -> GroupHandle:
        check_device(plan.storage.device)
        manifest, inline = Manifest.of(plan).encode()
        record = _new_record(binding, "group", plan.storage.layout, manifest=inline)
        nbytes = plan.storage.layout.nbytes

        def chunks() -> Iterator[Chunk]:
            end = 0
            for key, source in plan.sources.items():
                layout, start = plan.members[key]
                yield bytes(start - end)
                yield from _chunks(engine, source)
                end = start + layout.nbytes
            yield bytes(nbytes - end) + manifest

        whole = self._publish(engine, binding, record, nbytes + len(manifest), chunks())
        return GroupHandle(whole, plan.members, plan.key, plan.by_once)

    def delete(self, engine: Caller, name: str, kind: Kind, if_version: int | None) -> None:
        self._registry.unbind(name, kind, if_version, receipt_key(engine.retry_step))

    def delete_prefix(self, prefix: str) -> int:
        return self._registry.unbind_all(max(prefix, self.prefix, key=len))

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        with self._member.presence.holding(f"claims/{name}") as marker:
            yield marker.is_there

    def wait(self, engine: Caller, name: str, newer_than: int, timeout: float | None) -> int:
        started = monotonic()
        while True:
            changed = self._member.mirror.subscribe(name)
            try:
                found = fibers.off_loop(partial(self.find, engine, name), _lookups)
                if found and found.version > newer_than:
                    return found.version
                left = timeout and max(started + timeout - monotonic(), 0)
                if not fibers.wait_for(changed, left):
                    raise waited_in_vain(name, newer_than, timeout)
            finally:
                changed.cancel()

    def near(self, handle: Handle) -> Handle:
        return self._within(pulling.pull(self._member, handle.storage.id), handle)

    def array(self, engine: Caller, handle: Handle, access: Access) -> Array:
        return engine.array(self.near(handle), access)

    def snapshot(self, engine: Caller, source: str | Handle, index: Index | None) -> Snapshot:
        if isinstance(source, str):
            return _latest(lambda: self._snapshot(self.get(engine, source, "tensor"), index))
        return self._snapshot(self._near_if_room(source), index)

    def receipt(self, engine: Caller) -> Handle | None:
        record = self._registry.receipt(receipt_key(engine.retry_step))
        return record.handle() if record else None

    def close(self) -> None:
        self._member.close()

    def _publish(
        self, engine: Caller, binding: Binding, new: Record, size: int, chunks: Iterable[Chunk]
    ) -> Handle:
        member, copies = self._member, self._member.store.copies
        survey = self._registry.survey(binding, new.kind, receipt_key(engine.retry_step))
        bound, pinned = survey.receipt, None
        if bound is None:
            with member.presence.holding(keys.blob_key(new.blob)) as marker:
                placed = Replication(member, Blob(new.blob, size))
                placed.put(chunks)
                pinned = copies.open(new.blob)  # before another put can replace it
                bound = self._registry.bind(survey, new, placed.blob, placed.holders, marker.value)
                marker.is_there = bound.blob != new.blob
        whole = pinned if bound.blob == new.blob else copies.open(bound.blob)
        return self._within(whole, bound.handle()) if whole else bound.handle()

    def _snapshot(self, handle: Handle, index: Index | None) -> Snapshot:
        if self.owns(handle):
            return FarSnapshot(handle, pulling.reading(self._member, handle, index))
        return self._member.engine.snapshot(handle, index)

    def _near_if_room(self, far: Handle) -> Handle:
        far.check_dtype()
        with suppress(OutOfMemory):
            return self.near(far)
        return far

    def _within(self, whole: Handle, far: Handle) -> Handle:
        window = far.detached()
        window.storage.id = whole.storage.id
        near = self._member.engine.attach(window)
        near.storage.seed = far.storage.seed
        return near

    def _group_or_successor(self, record: Record) -> GroupHandle:
        """A listing that started over for each replaced group might never end."""
        while True:
            try:
                return self._group(record)
            except Lost as error:
                raise Unavailable(f"cannot list the members of {record.name!r}: {error}") from None
            except Superseded:
                if not (successors := list(self._registry.groups([record.name]))):
                    raise
                [record] = successors

    def _read_group(self, record: Record) -> GroupHandle:
        whole = record.handle()
        manifest = Manifest.within(record) or Manifest.decode(
            pulling.read_tail(self._member, record.blob, whole.storage.capacity)
        )
        return manifest.group(whole)


def _latest(attempt: Callable[[], T]) -> T:
    """Start again from the name if its version is replaced while we fetch it."""
    while True:
        with suppress(Superseded):
            return attempt()


def _new_record(binding: Binding, kind: Kind, layout: Layout, **more: Any) -> Record:
    if (size := len((binding.attrs or "").encode())) > MAX_ATTRS_BYTES:
        raise InvalidArgument(
            f"a cluster name's attributes take at most {MAX_ATTRS_BYTES} bytes of JSON, not "
            f"{size}; put the rest in the data, as put_state does"
        )
    blob, dtype = FIRST_BLOB_ID + secrets.randbelow(FIRST_BLOB_ID), layout.dtype
    return Record(
        binding.name, kind, blob, dtype.name, dtype.itemsize, layout.shape, binding.attrs, **more
    )


def _chunks(engine: Caller, source: Source) -> Iterator[Chunk]:
    if isinstance(source, Handle):
        with engine.reading(source) as stream:
            yield from stream.chunks()
    else:
        yield from source.chunks() if isinstance(source, Stream) else copying.chunks(source)
