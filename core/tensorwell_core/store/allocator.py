"""The one path by which storages are made and grown, for every dtype and device."""

import fcntl
import os
import traceback
from collections.abc import Callable
from io import FileIO
from typing import ParamSpec, TypeAlias, TypeVar

import numpy as np

from tensorwell_core.blueprint import Blueprint, Contents, painted
from tensorwell_core.devices import DISK, SHM, Device
from tensorwell_core.errors import OutOfMemory
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.kernels import copying
from tensorwell_core.memory import descriptors, host, locks, pages
from tensorwell_core.memory.pin import Pin, file_size
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.directory import removed
from tensorwell_core.store.disk import Disk
from tensorwell_core.store.pins import Pins, pin_of
from tensorwell_core.store.reclaimer import POOL_MIN_BYTES, Reclaimer
from tensorwell_core.store.tables import add_name, insert_storage

P = ParamSpec("P")
T = TypeVar("T")

Publisher: TypeAlias = Callable[[Handle], None]

# A few probes per allocation keep up with temporaries that come and go.
_ROUTINE_SWEEP_LENGTH = 3


class Allocator:
    def __init__(
        self,
        catalog: Catalog,
        pins: Pins,
        reclaimer: Reclaimer,
        disk: Disk,
        remind: Callable[[], None],
        make_room: Callable[[], None],
        shed_cache: Callable[[int], bool],
    ) -> None:
        self._catalog = catalog
        self._pins = pins
        self._reclaimer = reclaimer
        self._disk = disk
        self._remind = remind
        self._make_room = make_room
        self._shed_cache = shed_cache
        self._memory = pages.Memory(catalog.directory.path)

    def create(self, plan: Blueprint, contents: Contents, publish: Publisher | None) -> Handle:
        """A new storage with its contents. `publish` names it once it is whole."""
        nbytes = plan.layout.end
        if plan.deferred or not plan.device.holds_data:
            nbytes, contents = 0, memoryview(b"")
        # What a sweep frees stays locked until its commit, so only a later one can recycle it.
        if (nbytes >= POOL_MIN_BYTES or plan.device is DISK) and self._reclaimer.has_loose(
            pooled=False
        ):
            self._catalog.write(self._reclaimer.sweep, _ROUTINE_SWEEP_LENGTH)
        if nbytes < HUGE_PAGE and plan.device is not DISK:
            # Writing ordinary pages beats mapping them, and this few need only one transaction.
            data = painted(contents, nbytes)
            return self._with_room(
                SHM, self._catalog.write, self._create_small, plan, data, publish
            )
        handle, zeroed = self._with_room(
            plan.device, self._reserve, plan, len(plan.header) + nbytes
        )
        try:
            _write(handle, plan.header, contents, zeroed=zeroed)
            if publish:
                if plan.device is DISK:
                    self._disk.flush(handle)
                self._catalog.write(self._publish, handle, publish)
        except BaseException as error:
            self._abandon(handle, error)
            raise
        return handle

    def extend(self, handle: Handle, backed: int, nbytes: int) -> int:
        """Grow a storage from `backed` to `nbytes`. Returns where the new, zeroed pages start."""
        return self._with_room(SHM, self._extend, handle, backed, pages.round_up(nbytes))

    def _with_room(
        self, device: Device, attempt: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        is_retry = False
        while True:
            try:
                return attempt(*args, **kwargs)
            except OutOfMemory as error:
                self._make_room()  # which also frees what this attempt left
                if is_retry and (device is DISK or not self._shed_cache(error.requested or 0)):
                    raise
                is_retry = True

    def _create_small(self, plan: Blueprint, data: memoryview, publish: Publisher | None) -> Handle:
        size = pages.round_up(len(data))
        handle, _ = self._start(plan, size, data, names=int(publish is not None))
        if publish:
            publish(handle)
        if size < POOL_MIN_BYTES:
            self._reclaimer.sweep(_ROUTINE_SWEEP_LENGTH)
        return handle

    def _reserve(self, plan: Blueprint, nbytes: int) -> tuple[Handle, bool]:
        size = nbytes if plan.device is DISK else pages.round_up(nbytes)
        handle, recycled = self._catalog.write(self._start, plan, size, None, names=0)
        try:
            self._back(handle, 0, size)
        except BaseException as error:
            self._abandon(handle, error)
            raise
        return handle, not recycled

    def _start(
        self, plan: Blueprint, size: int, data: memoryview | None, names: int
    ) -> tuple[Handle, bool]:
        """Make the row and the file, and pin it. Says whether the file is a recycled one."""
        catalog, layout = self._catalog, plan.layout
        file = self._disk.new_file(plan.label) if plan.device is DISK else None
        storage_id = catalog.board.next_number()
        path = self._pins.path(storage_id, file)
        may_recycle = size >= POOL_MIN_BYTES and file is None
        recycled = self._reclaimer.recycle(size, path) if may_recycle else None
        try:
            with recycled or self._create_file(path) as opened:
                if file is None:
                    self._charge(size)
                fd = opened.fileno()
                if not recycled:
                    catalog.share(fd)
                locks.flock(fd, fcntl.LOCK_SH, catalog.lock_timeout, "a new storage")
                if data is not None:
                    self._memory.expect(size - file_size(fd) if recycled else size)
                if data:
                    pages.write(fd, data)
                    if size >= POOL_MIN_BYTES:
                        os.ftruncate(fd, size)  # the pool takes only files of whole pages
                pin = Pin(path, fd, size, shared=data is None)
        except FileNotFoundError:
            raise removed() from None
        except OSError as error:
            if pages.is_full(error):
                raise pages.filesystem_full(os.path.dirname(path), size, error) from None
            raise
        storage = Storage(
            storage_id,
            plan.device,
            plan.dynamism,
            layout.end,
            not plan.deferred,
            plan.frozen,
            len(plan.header),
            0,
            plan.seed,
            file,
            pin,
        )
        insert_storage(catalog, storage, layout, size, names, deterministic=plan.deterministic)
        self._pins.remember(storage_id, pin)
        return Handle(storage, layout), recycled is not None

    def _create_file(self, path: str) -> FileIO:
        file = descriptors.open_file(path, create=True)
        self._catalog.effects.created.append(path)
        return file

    def _charge(self, size: int) -> None:
        catalog = self._catalog
        free = catalog.board.capacity - catalog.effects.charged
        if size > max(free, 0):
            rooms = (host.filesystem_room(catalog.directory.path), host.memory_room())
            tightest = min(rooms, key=lambda room: room.total)
            remedy = f"the capacity (--capacity) and, where that is too small, {tightest.remedy}"
            raise pages.out_of_memory(size, free, remedy)
        catalog.keep_ballast()
        catalog.effects.charged += size

    def _back(self, handle: Handle, backed: int, size: int) -> int:
        """Reserve every page from `backed` to `size`, or none. Returns the file's old length."""
        with pin_of(handle).open() as file:
            fd = file.fileno()
            before, folder = file_size(fd), os.path.dirname(pin_of(handle).path)
            if handle.storage.device is DISK:
                pages.check_room(folder, size - before)
            try:
                if before > size:
                    os.ftruncate(fd, size)  # only a recycled file, which nobody else maps
                elif before < size and handle.storage.device is SHM:
                    if (
                        not backed
                        and before % HUGE_PAGE
                        and pages.round_up(before, HUGE_PAGE) <= size
                    ):
                        # Or a recycled file that once was short would be slow for good.
                        os.ftruncate(fd, before := before - before % HUGE_PAGE)
                    self._memory.reserve(fd, pin_of(handle).region(size), before, size)
                # This also closes the holes that a killed process may have left.
                if backed < size:
                    with pages.reporting_full(folder, size):
                        os.posix_fallocate(fd, backed, size - backed)
            except BaseException:
                os.ftruncate(fd, min(before, size))
                raise
        return before

    def _extend(self, handle: Handle, backed: int, size: int) -> int:
        sql = "SELECT size FROM storages WHERE id = ?"
        [(charged,)] = self._catalog.rows(sql, (handle.storage.id,))
        if size <= charged:
            return self._back(handle, backed, charged)
        self._catalog.write(self._resize_row, handle, charged, size)
        try:
            return self._back(handle, backed, size)
        except BaseException:
            self._catalog.write(self._resize_row, handle, size, charged)
            raise

    def _resize_row(self, handle: Handle, old_size: int, size: int) -> None:
        if size > old_size:
            self._charge(size - old_size)
        else:
            self._catalog.effects.charged -= old_size - size
        self._catalog.rows("UPDATE storages SET size = ? WHERE id = ?", (size, handle.storage.id))

    def _publish(self, handle: Handle, publish: Publisher) -> None:
        add_name(self._catalog, handle.storage.id)
        publish(handle)

    def _abandon(self, handle: Handle, error: BaseException) -> None:
        """Let go now, or whoever keeps the exception keeps the memory through its frames."""
        handle.storage.keeper = None
        traceback.clear_frames(error.__traceback__)
        self._remind()


def _write(handle: Handle, header: bytes, contents: Contents, *, zeroed: bool) -> None:
    pin, start, nbytes = pin_of(handle), len(header), handle.storage.capacity
    if header:
        pin.writable(0, start)[:] = np.frombuffer(header, np.uint8)
    if handle.storage.device is SHM and nbytes % HUGE_PAGE:
        pin.region(nbytes).prefault(nbytes - nbytes % HUGE_PAGE, nbytes)
    memory = pin.writable(start, nbytes)
    if isinstance(contents, memoryview):
        copying.copy(memory, np.frombuffer(contents, np.uint8))
    else:
        contents(memory, zeroed)
