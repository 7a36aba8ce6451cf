"""Turning what the catalog says into a storage that cannot go away. See Note [Pins]."""

import fcntl
import os
from functools import partial
from weakref import ref

from tensorwell_core.errors import InvalidArgument, NotFound, TensorwellError, Unauthorized
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.memory import descriptors, locks
from tensorwell_core.memory.pin import Pin, damaged, file_size
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.schema import SELECT_UNNAMED, to_handle


class Pins:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.folder = catalog.directory.make_folder("storages").path
        self.live: dict[int, ref[Pin]] = {}

    def remember(self, storage_id: int, pin: Pin) -> None:
        """A WeakValueDictionary forgets in Python code, which would swallow a Ctrl-C."""
        self.live[storage_id] = ref(pin, partial(self.live.pop, storage_id))

    def path(self, storage_id: int, file: str | None) -> str:
        return f"{self.folder}/{storage_id}" if file is None else self.disk_path(file)

    def disk_path(self, file: str) -> str:
        return self._catalog.directory / f"disk/{file}"

    def sees_disk(self) -> bool:
        """Another container or user may lack the disk directory, and so cannot judge its files."""
        return os.path.isdir(self.disk_path("names"))

    def pin(self, handle: Handle, sequence: int, *, shared: bool) -> bool:
        """Pin what a lookup found after reading `sequence`. False if it was freed meanwhile.

        Between the lookup and the lock, the file may have gone to another tensor. So unless the
        store has not changed at all, look again once the lock is held.
        """
        storage = handle.storage
        if storage.id in self.live and (pin := self._live_pin(storage.id)):
            storage.keeper = pin
            return True
        path = self.path(storage.id, storage.file)
        try:
            file = descriptors.open_file(path)
        except (FileNotFoundError, PermissionError) as error:
            if storage.file is not None and not self.sees_disk():
                raise disk_missing() from None
            if isinstance(error, PermissionError):
                raise Unauthorized("this user may not open that tensor's file") from None
            if self._catalog.board.unchanged_since(sequence) or self._is_lost(storage):
                raise damaged(handle.name) from None
            return False
        with file:
            fd = file.fileno()
            locks.flock(fd, fcntl.LOCK_SH, self._catalog.lock_timeout, "the tensor")
            if not (self._catalog.board.unchanged_since(sequence) or self._exists(storage.id)):
                return False
            size = file_size(fd)
            if size < storage.end:
                raise damaged(handle.name)
            pin = Pin(path, fd, size, shared=shared)
        with self._catalog.mutex:  # another thread may have been as fast
            storage.keeper = pin = self._live_pin(storage.id) or pin
            self.remember(storage.id, pin)
        return True

    def attach(self, claimed: Handle) -> Handle:
        """Pin a handle that came from elsewhere, trusting nothing that it says of its storage."""
        claimed.check_dtype()
        sequence = self._catalog.board.sequence
        rows = self._catalog.rows(
            SELECT_UNNAMED + "WHERE id = ? AND NOT pooled", (claimed.storage.id,)
        )
        found = to_handle(rows[0]) if rows else None
        if not (found and self._is_kept(found.storage) and self.pin(found, sequence, shared=True)):
            raise NotFound("this handle's storage is gone: it had no name, and nobody held it")
        storage, window = found.storage, claimed.storage
        if storage.frozen:
            if (
                not storage.start
                <= window.start
                <= storage.start + storage.capacity - window.capacity
            ):
                raise InvalidArgument("the handle reaches outside its group's storage")
            storage.start, storage.capacity = window.start, window.capacity
        if claimed.layout.end > storage.capacity:
            raise InvalidArgument(
                f"the layout needs {claimed.layout.end} bytes of a storage of {storage.capacity}"
            )
        return Handle(
            storage, claimed.layout, claimed.name, claimed.bound, claimed.role, claimed.expires
        )

    def _live_pin(self, storage_id: int) -> Pin | None:
        reference = self.live.get(storage_id)
        return None if reference is None else reference()

    def _exists(self, storage_id: int) -> bool:
        sql = "SELECT 1 FROM storages WHERE id = ? AND NOT pooled"
        return bool(self._catalog.rows(sql, (storage_id,)))

    def _is_lost(self, storage: Storage) -> bool:
        """A file leaves only after its last name does, so one that is missing earlier was taken."""
        return bool(
            self._catalog.rows("SELECT 1 FROM storages WHERE id = ? AND names", (storage.id,))
        )

    def _is_kept(self, storage: Storage) -> bool:
        """Whether a sweep would spare it. The answer must not depend on when the last one ran."""
        sql = "SELECT 1 FROM storages WHERE id = ? AND (names OR holds)"
        is_named = bool(self._catalog.rows(sql, (storage.id,)))
        return is_named or self.is_pinned(storage.id, storage.file)

    def is_pinned(self, storage_id: int, disk_file: str | None = None) -> bool:
        """By any process."""
        if storage_id in self.live:
            return True
        try:
            file = descriptors.open_file(self.path(storage_id, disk_file))
        except FileNotFoundError:
            return False
        with file:
            is_held = not locks.try_flock(file.fileno(), fcntl.LOCK_EX)
            fcntl.flock(file, fcntl.LOCK_UN)  # a child between fork and exec has a copy
        return is_held


def disk_missing() -> TensorwellError:
    return TensorwellError(
        "the disk directory is missing, or another store has it now: is it mounted at the same "
        "path, and open to this user?"
    )


def pin_of(handle: Handle) -> Pin:
    keeper = handle.storage.keeper
    if not isinstance(keeper, Pin):
        raise InvalidArgument("this handle belongs to another store")
    return keeper
