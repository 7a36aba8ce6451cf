"""A read that copies, and so must see one version. See Note [Ordering reads and writes]."""

import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.memory import descriptors, pages
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.pin import damaged, file_size, pin_of
from tensorwell_core.rules import indexing
from tensorwell_core.rules.indexing import Index
from tensorwell_core.rules.memory_formats import is_contiguous
from tensorwell_core.store.header import SLOT_WORDS, slot_of
from tensorwell_core.store.local import LocalStore
from tensorwell_core.stream import Chunk, Stream


class Snapshot:
    """Keeps writers off the selected elements until it is closed."""

    _gather: tuple[Any, ...] | None
    handle: Handle
    layout: Layout
    """Of the result, row-major."""
    array: Array
    """The selected elements where they lie, before any integer-array index is applied."""

    def __init__(
        self, store: LocalStore, source: Handle | str, index: Index | None, wait: float
    ) -> None:
        self._lock: StorageLock | None = None
        try:
            self.handle = handle = self._enter(store, source, wait)
            handle.check_readable()
            if store.header.limits:
                store.recency.touch(handle.storage.id)
            self._check_file()
            viewed, self._gather, shape = (
                indexing.select(handle.layout, index)
                if index is not None
                else (handle.layout, None, handle.layout.shape)
            )
            self.layout = contiguous(viewed.dtype, shape)
            check_readout(store, handle, self.layout)
            start = handle.storage.start
            if self._lock:
                self._lock.read_up_to(viewed.end)
            self.array = arrays.view(pin_of(handle).writable(start, viewed.end), viewed)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def blocks_a_writer(self) -> bool:
        return self._lock is not None and not self._lock.file.closed and self._lock.writer_waits()

    @property
    def lies_ready(self) -> bool:
        """Whether its chunks are the shared memory itself, and so take no time to get."""
        in_memory = not self.handle.storage.device.durable
        return in_memory and self._gather is None and self.array.flags.c_contiguous

    def stream(self) -> Stream:
        return Stream(self.layout, self._chunks, blocks_a_writer=self.blocks_a_writer)

    def as_source(self) -> Array | Stream:
        return self.array

    def copy_to(self, out: Array) -> Array:
        if self._gather is None:
            copying.copy(out, self.array)
        else:
            copying.gather(out, self.array, self._gather)
        return out

    def _chunks(self) -> Iterator[Chunk]:
        if self._gather is None:
            return copying.chunks(self.array)
        return copying.gather_chunks(self.array, self._gather, self.layout.shape)

    def _check_file(self) -> None:
        """Reading past the end of a file that was cut short since it was mapped raises SIGBUS."""
        try:
            size = (
                file_size(self._lock.file.fileno())
                if self._lock
                else os.stat(pin_of(self.handle).path).st_size
            )
        except FileNotFoundError:
            return  # a removed file is whole for as long as it is mapped
        if size < self.handle.storage.end:
            raise damaged(self.handle.name)

    def _enter(self, store: LocalStore, source: Handle | str, wait: float) -> Handle:
        """Take the gate, and return the handle as it is while no writer is at work."""
        while True:
            handle = store.lookup.get(source) if isinstance(source, str) else source
            if handle.storage.frozen:
                return handle
            self._lock = StorageLock(pin_of(handle).open())
            self._lock.enter_gate(wait, write=False)
            if not isinstance(source, str):
                return catch_up_storage(store, handle)
            current = store.lookup.describe(source)
            if current.storage.id == handle.storage.id:
                current.storage.keeper = handle.storage.keeper
                return current
            self._lock.release()
            self._lock = None


def read_small(store: LocalStore, source: Handle | str, below: int) -> tuple[Handle, Array] | None:
    """A small tensor and a copy of it, with no lock, pin or mapping. See Note [Slots].

    It gives None for whatever is not plain, or has changed meanwhile, and a `Snapshot` then waits
    or explains.
    """
    entry = (
        store.lookup.entry(source)
        if isinstance(source, str)
        else store.index.storage(source.storage.id)
    )
    if entry is None:
        return None
    storage, position = entry.storage, slot_of(entry.storage.id)
    slot = store.header.slots[position : position + SLOT_WORDS]
    before = slot.tolist()
    changed, owner, pending = before[:3]
    if (
        changed > entry.seen
        or storage.pending
        or (pending > storage.written and owner == storage.id)
    ):
        return None
    present = store.versions.handle(entry)
    handle = present if isinstance(source, str) else source
    layout, start = handle.layout, handle.storage.start
    # An append may be writing past the present end, and marks no slot until it is over.
    if handle.role in ("group", "table") or layout.end > present.layout.end:
        return None
    dtype = layout.dtype
    nbytes = layout.numel * dtype.itemsize
    is_plain = storage.device == "shm" and storage.allocated and dtype.kind != "opaque"
    if not (is_plain and 0 < nbytes < below and is_contiguous(layout)):
        return None
    if store.header.limits:
        store.recency.touch(storage.id)
    array = np.empty(layout.shape, dtype.numpy)
    try:
        file = descriptors.File(store.memory.path(storage))
    except OSError:
        return None
    buffers: list[Any] = [array]
    length = os.preadv(file.fileno(), buffers, start + layout.offset * dtype.itemsize)
    if storage.linked and storage.dynamism != "static" and StorageLock(file).writer_is_inside():
        return None  # it may be an append, and one that is over by now has changed the slot
    return (handle, array) if length == nbytes and slot.tolist() == before else None


def catch_up_storage(store: LocalStore, handle: Handle) -> Handle:
    """Another process may have ended a deferral that this handle still remembers."""
    if not handle.storage.allocated and (entry := store.index.storage(handle.storage.id)):
        handle.storage.catch_up(store.versions.handle(entry).storage)
    return handle


def check_readout(store: LocalStore, handle: Handle, layout: Layout) -> None:
    """Strides can make a few bytes look like more than anyone could ever copy or visit."""
    nbytes, capacity = layout.nbytes, handle.storage.capacity
    if nbytes > capacity and nbytes > (limit := max(store.capacity, capacity)):
        raise pages.out_of_memory(nbytes, limit, "the capacity (--capacity)")
