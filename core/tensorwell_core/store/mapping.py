"""From a handle to its memory: pinning one that came from elsewhere, and arrays with no copy."""

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.layout import contiguous
from tensorwell_core.memory.pin import Pin, pin_of
from tensorwell_core.operations.context import Access
from tensorwell_core.store import drafts
from tensorwell_core.store.index.schema import CLAIMED, Entry
from tensorwell_core.store.lifetime import gone
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.snapshot import catch_up_storage


def attach(store: LocalStore, claimed: Handle) -> Handle:
    """Trusts nothing that the handle says of its storage."""
    named = store.lookup.entry(claimed.name) if claimed.name else None
    is_named = named and named.storage.id == claimed.storage.id  # which saves a query
    entry = named if is_named else store.index.storage(claimed.storage.id)
    # Whether a sweep would spare it: the answer must not depend on when the last one ran.
    is_kept = entry and (
        entry.storage.names
        or entry.storage.id in store.pins.live
        or store.holds.is_held(entry.storage.id)
        or store.pins.is_pinned(entry.storage)
    )
    if not (entry and is_kept and (pin := store.pins.pin(entry))):
        raise gone()
    entry = Entry(entry.seen, entry.storage, claimed.layout, claimed.name, CLAIMED)
    handle, window = store.versions.handle(entry), claimed.storage
    storage = handle.storage
    storage.keeper = pin
    if storage.frozen or entry.storage.members is not None:
        if not storage.start <= window.start <= storage.start + storage.capacity - window.capacity:
            raise InvalidArgument("the handle reaches outside its group's storage")
        storage.start, storage.capacity = window.start, window.capacity
    if claimed.layout.end > storage.capacity:
        raise InvalidArgument(
            f"the layout needs {claimed.layout.end} bytes of a storage of {storage.capacity}"
        )
    handle.bound = claimed.bound
    if named and is_named and named.record.bound == claimed.bound:
        handle.expires, handle.attrs = named.record.expires, named.attrs
    else:
        handle.expires, handle.attrs = claimed.expires, claimed.attrs
    if handle.spec is not None:
        handle.role = "table"
    else:
        handle.role = "view" if claimed.role == "table" else claimed.role
    return handle


def array(store: LocalStore, handle: Handle, access: Access) -> Array:
    storage, layout, pin = handle.storage, handle.layout, pin_of(handle)
    catch_up_storage(store, handle).check_readable()
    unit = layout.dtype.itemsize
    skip = min(layout.offset * unit, layout.end)
    start, length = storage.start + skip, layout.end - skip
    if access == "read":
        memory = pin.read_only(start, length, unit)
    elif access == "copy_on_write":
        member = handle.name if handle.role in ("member", "group") else None
        memory = pin.copy_on_write(start, length, member, unit)
    elif (entry := store.index.storage(storage.id)) and entry.storage.members is not None:
        memory = drafts.writable(store, handle, start, length)
    else:
        memory = pin.writable(start, length, unit)
    return arrays.view(memory, layout, -skip)


def frozen_copy(store: LocalStore, handle: Handle, below: int) -> Array | None:
    """What never changes needs no lock and no look-up. None says to take a snapshot after all."""
    dtype, shape, strides, offset, numel, _ = handle.layout
    pin, itemsize = handle.storage.keeper, dtype.itemsize
    if type(pin) is not Pin or not 0 < numel * itemsize < below or dtype.kind == "opaque":
        return None
    if numel > 1 and strides != contiguous(dtype, shape).strides:
        return None
    if store.header.limits:
        store.recency.touch(handle.storage.id)
    copy = np.empty(shape, dtype.numpy)
    return copy if pin.read_into(copy, handle.storage.start + offset * itemsize) else None
