"""Groups that are filled in place: a draft is a group's storage with no name, not yet frozen.

A process that maps a draft writably says so with a lock that lasts as long as that mapping. So
publishing can tell whether any such array exists, and whoever asks for one later finds it frozen.
"""

from tensorwell_core import arrays, dtypes
from tensorwell_core.blueprint import MEMBER_ALIGNMENT
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, InvalidArgument
from tensorwell_core.handle import GroupHandle, Handle, Member
from tensorwell_core.kernels import copying
from tensorwell_core.layout import contiguous
from tensorwell_core.memory import pages
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.pin import pin_of
from tensorwell_core.names import Binding
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.index.schema import encode_layout, encode_members
from tensorwell_core.store.local import LocalStore


def writable(store: LocalStore, handle: Handle, start: int, length: int) -> Array:
    unit = handle.layout.dtype.itemsize
    memory = pin_of(handle).declared_writable(start, length, unit, store.lock_timeout)
    if store.lifetime.record_of(handle.storage.id).frozen:
        del memory
        raise _published()
    return memory


def publish(
    engine: Caller, draft: GroupHandle, extra: dict[str, Array], binding: Binding
) -> GroupHandle:
    store, storage_id = engine.store, draft.whole.storage.id
    with StorageLock(pin_of(draft.whole).open()) as lock:
        lock.enter_gate(store.lock_timeout, write=True)
        entry = store.index.storage(storage_id)
        if entry is None or entry.storage.frozen:
            raise _published()
        if not lock.try_forbid_writable():
            raise Conflict(
                "some process still has a writable array of this draft: drop the arrays and "
                "tensors that writable=True gave, in every process, before publishing"
            )
        if entry.storage.torn or store.versions.pending(entry.storage):
            raise Conflict("a process died in the middle of a write to this draft: start another")
        store.naming.check(binding, "group")
        binding.key, binding.by_once = draft.key, draft.by_once
        whole = store.versions.handle(entry)
        whole.storage.keeper, whole.role = pin_of(draft.whole), "group"
        members = _with_extra(store, whole, draft.members, extra) if extra else draft.members
        manifest = encode_members(members) if extra else b""
        store.backings[entry.storage.device].flush(pin_of(whole))

        def change() -> Handle:
            store.budget.admit(0, len(manifest))
            if manifest:
                store.index.set_members(storage_id, manifest)
            storage = store.lifetime.add_name(
                storage_id,
                frozen=True,
                members=len(members),
                capacity=whole.storage.capacity,
                layout=encode_layout(whole.layout),
            )
            whole.storage.frozen = True
            store.naming.bind(binding, whole, storage)
            return whole

        engine.change(change, binding.name)
    return GroupHandle(whole, members, draft.key, draft.by_once)


def _with_extra(
    store: LocalStore, whole: Handle, members: dict[str, Member], extra: dict[str, Array]
) -> dict[str, Member]:
    """Write further members behind the others, and let `whole` reach over them."""
    if not whole.storage.device.resizable:
        raise InvalidArgument(f"a draft on the {whole.storage.device.name} device cannot grow")
    if taken := members.keys() & extra.keys():
        raise InvalidArgument(f"the draft has a member {min(taken)!r} already")
    start = end = whole.storage.capacity
    added = {}
    for key, array in extra.items():
        added[key] = Member(arrays.layout_of(array), end)
        end += pages.round_up(array.nbytes, MEMBER_ALIGNMENT)
    store.allocator.extend(whole, start, end)
    memory = pin_of(whole).memory(end)
    memory[start:end] = 0
    for key, array in extra.items():
        copying.copy(arrays.view(memory, *added[key]), array)
    whole.storage.capacity, whole.layout = end, contiguous(dtypes.UINT8, (end,))
    return members | added


def _published() -> Conflict:
    return Conflict("this draft has been published, and a group never changes")
