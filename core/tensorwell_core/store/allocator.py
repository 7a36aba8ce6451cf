"""The one path by which storages are made and grown, for every dtype and device."""

import traceback
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from tensorwell_core import blueprint
from tensorwell_core.blueprint import Blueprint, Contents
from tensorwell_core.errors import OutOfMemory, Timeout
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.memory.locks import Patience
from tensorwell_core.memory.pin import pin_of
from tensorwell_core.store.backing.pool import LARGE_BYTES
from tensorwell_core.store.index.schema import StorageRecord, encode_layout
from tensorwell_core.store.quotas import Crowded, Lingering, PastLimit, Quotas
from tensorwell_core.store.storages import Part, Storages

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

# A few probes per allocation keep up with temporaries that come and go.
_ROUTINE_PROBES = 3
_NAMED_PER_SWEEP = 16
_LONGEST_PAUSE_SECONDS = 0.05
_LINGERING_SECONDS = 0.5
_NOTHING = memoryview(b"")


class Allocator(Part):
    def __init__(
        self, storages: Storages, quotas: Quotas, make_room: Callable[[int | None], bool]
    ) -> None:
        """`make_room` frees what it can. Given bytes, it sheds a cached copy if that helps."""
        super().__init__(storages)
        self._quotas = quotas
        self._make_room = make_room
        self._unswept = 0

    def small_contents(self, plan: Blueprint, contents: Contents) -> memoryview | None:
        """The bytes, if they take so little time that a transaction may write them."""
        nbytes = plan.layout.end
        if plan.deferred or not plan.device.holds_data:
            return _NOTHING
        if nbytes >= LARGE_BYTES:
            self.free_a_spare(plan)
        if self._backings[plan.device.name].writes_inline(nbytes, contents):
            return blueprint.painted(contents, nbytes)
        return None

    def free_a_spare(self, plan: Blueprint) -> None:
        """What a sweep frees stays locked until its commit, so only a later one can recycle it."""
        has_spare = self._backings[plan.device.name].has_spare(plan.layout.end)
        if not (has_spare or self._database.is_busy) and self._index.loose(1):
            self._writer.run(self._lifetime.sweep, _ROUTINE_PROBES)

    def allocate(
        self, plan: Blueprint, data: memoryview | None, pin: bool = True
    ) -> tuple[Handle, StorageRecord, bool]:
        """In a transaction: make the row and the file. Says whether that is a recycled one.

        With `data` it is whole, and counts its name already. Without a `pin`, the same transaction
        must name or hold it.
        """
        layout, device, number = plan.layout, plan.device, self._header.next_number()
        backing, start = self._backings[device.name], len(plan.header)
        record = StorageRecord(
            number,
            number,
            backing.size_for(start + layout.end if data is None else len(data)),
            1 if plan.path and data is not None else 0,
            layout.end,
            encode_layout(layout),
            layout.numel * layout.dtype.itemsize,
            0,
            device.name,
            plan.dynamism,
            plan.deterministic,
            not plan.deferred,
            plan.frozen,
            plan.seed,
            plan.scope,
            start,
            None,
            plan.spec,
        )
        is_limited = self._header.limits and device.charged
        if is_limited:
            self._quotas.plan(record, plan.path, plan.staged, is_whole=data is not None)
        if plan.manifest:
            record.members, manifest = plan.manifest
            self._budget.admit(record.size * device.charged, len(manifest))
            self._index.set_members(number, manifest)
        file, recycled = backing.create(record, plan.label, data)
        self._index.add_storage(record)
        if is_limited and not record.names:
            self._quotas.enforce(number)
        storage = Storage(
            number,
            device,
            plan.dynamism,
            layout.end,
            record.allocated,
            plan.frozen,
            start,
            0,
            plan.seed,
            record.file,
            self._pins.adopt(record, file) if pin else None,
        )
        if pin and not plan.path:
            self._unswept = _NAMED_PER_SWEEP
            self._remind()
        handle = Handle(storage, layout, None, 0, plan.role, None, 0, None, plan.spec)
        return handle, record, recycled

    def sweep_in_passing(self, below: int) -> None:
        """After an allocation, in its transaction: at once for a temporary, or now and then."""
        self._unswept += 1
        if self._unswept >= _NAMED_PER_SWEEP:
            self._unswept = 0
            self._lifetime.sweep(_ROUTINE_PROBES, below)

    def fill(
        self, plan: Blueprint, contents: Contents, name: Callable[[Handle], None] | None = None
    ) -> Handle:
        """A storage that is written outside any transaction. Then `name` runs in one."""
        backing = self._backings[plan.device.name]
        backing.prepare(plan)
        handle, zeroed = self.with_room(self._reserve, plan, shed=plan.device.charged)
        try:
            backing.write(pin_of(handle), plan, contents, zeroed)
            if name:
                backing.flush(pin_of(handle))
                self.with_room(self._writer.run, name, handle)
            elif plan.scope and not plan.staged:
                self.with_room(self._writer.run, self._quotas.filled, handle.storage.id)
        except BaseException as error:
            self._abandon(handle, error)
            raise
        return handle

    def extend(
        self, handle: Handle, backed: int, nbytes: int, scope: str = "", may_evict: bool = True
    ) -> int:
        """Grow a storage from `backed` to `nbytes`. Returns where the new, zeroed pages start."""
        return self.with_room(self._extend, handle, backed, nbytes, scope, may_evict)

    def with_room(
        self, attempt: Callable[[*Arguments], T], *arguments: *Arguments, shed: bool = True
    ) -> T:
        """After a refusal for lack of room, make some and try again, while that may help."""
        waits: dict[type[PastLimit], Patience] | None = None
        while True:
            try:
                return attempt(*arguments)
            except OutOfMemory as error:
                if waits is None:  # the first: what has expired, or was let go, may still count
                    waits = {}
                    self._make_room(None)
                elif not isinstance(error, PastLimit):
                    if not self._make_room((error.requested or 0) if shed else None):
                        raise  # having freed what this attempt left
                elif self._has_waited(type(error), waits):
                    self._make_room(None)
                else:
                    refusal = (str(error), error.requested, error.free)
                    break
        raise OutOfMemory(*refusal)  # with no context, whose frames would keep tensors

    def _has_waited(self, kind: type[PastLimit], waits: dict[type[PastLimit], Patience]) -> bool:
        """A little, for what time may cure. False once its time is up."""
        seconds = {Crowded: self._database.lock_timeout, Lingering: _LINGERING_SECONDS}.get(kind, 0)
        try:
            waits.setdefault(kind, Patience(seconds, "room")).pause(_LONGEST_PAUSE_SECONDS)
        except Timeout:
            return False
        return True

    def _reserve(self, plan: Blueprint) -> tuple[Handle, bool]:
        """Says whether its pages are fresh."""
        handle, record, recycled = self._writer.run(self.allocate, plan, None)
        try:
            self._backings[plan.device.name].reserve(pin_of(handle), 0, record.size)
        except BaseException as error:
            self._abandon(handle, error)
            raise
        return handle, not recycled

    def _extend(self, handle: Handle, backed: int, nbytes: int, scope: str, may_evict: bool) -> int:
        backing, storage_id = self._backings[handle.storage.device.name], handle.storage.id
        size, charged = backing.size_for(nbytes), self._lifetime.record_of(storage_id).size
        if size <= charged:
            return backing.reserve(pin_of(handle), backed, charged)
        self._writer.run(self._charge, storage_id, size, scope, may_evict)
        try:
            return backing.reserve(pin_of(handle), backed, size)
        except BaseException:
            self._writer.run(self._charge, storage_id, charged, scope, False)
            raise

    def _charge(self, storage_id: int, size: int, scope: str, may_evict: bool) -> None:
        """A scoped token that grows a storage answers for it once it has no name."""
        storage = self._lifetime.record_of(storage_id)
        if size > storage.size:
            self._budget.admit(size - storage.size)
        self._index.update_storage(storage, size=size, scope=scope or storage.scope)
        is_limited = self._header.limits and size > storage.size
        if is_limited and self._quotas.enforce(storage_id, may_evict=may_evict):
            # Until the commit, a refusal still brings back what was evicted.
            self._backings[storage.device].check_room(size - storage.size)

    def _abandon(self, handle: Handle, error: BaseException) -> None:
        """Let go now, or whoever keeps the exception keeps the memory through its frames."""
        handle.storage.keeper = None
        traceback.clear_frames(error.__traceback__)
        self._remind()
