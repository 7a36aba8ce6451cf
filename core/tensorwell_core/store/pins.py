"""Turning what the index says into a storage that cannot go away. See Note [Pins]."""

import fcntl
from collections import deque
from functools import partial
from io import SEEK_END, FileIO
from weakref import ref

from tensorwell_core.errors import Unauthorized
from tensorwell_core.memory import descriptors, locks
from tensorwell_core.memory.pin import Pin, damaged
from tensorwell_core.store.backing import disk
from tensorwell_core.store.backing.base import Backing
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.schema import Entry, StorageRecord

# A handle that is soon dropped should cost no mapping, so the newest pins keep a descriptor.
_UNMAPPED = 8


class Pins:
    def __init__(self, database: Database, index: Index, backings: dict[str, Backing]) -> None:
        self._database = database
        self._index = index
        self._backings = backings
        self._newest: deque[ref[Pin]] = deque()
        self.live: dict[int, ref[Pin]] = {}

    def path(self, storage: StorageRecord) -> str:
        return self._backings[storage.device].path(storage)

    def adopt(self, storage: StorageRecord, pinned: FileIO) -> Pin:
        if len(self._newest) >= _UNMAPPED and (oldest := self._newest.popleft()()):
            oldest.give_up_descriptor()
        pin = Pin(self._backings[storage.device].path(storage), pinned, storage.size)
        # A WeakValueDictionary forgets in Python code, which would swallow a Ctrl-C.
        self.live[storage.id] = reference = ref(pin, partial(self.live.pop, storage.id))
        self._newest.append(reference)
        return pin

    def pin(self, entry: Entry) -> Pin | None:
        """None if the storage was freed after the look-up.

        Between the look-up and the lock, the file may have gone to another tensor. So ask again
        once the lock is held.
        """
        storage = entry.storage
        if (known := self.live.get(storage.id)) and (pin := known()):
            return pin
        backing = self._backings[storage.device]
        try:
            file = descriptors.open_file(backing.path(storage))
        except (FileNotFoundError, PermissionError) as error:
            if not backing.is_visible:
                raise disk.missing() from None
            if isinstance(error, PermissionError):
                raise Unauthorized("this user may not open that tensor's file") from None
            if self._exists(entry):  # a file leaves only after its row
                raise damaged(entry.name) from None
            return None
        try:
            if not locks.try_flock(file, fcntl.LOCK_SH):
                self._wait_for(file)
            if not self._exists(entry):
                return None
            if storage.size and file.seek(0, SEEK_END) < needed_length(storage):
                raise damaged(entry.name)
            with self._database.mutex:  # another thread may have been as fast
                known = self.live.get(storage.id)
                return (known and known()) or self.adopt(storage, file)
        finally:
            del file  # or an exception's frames would keep it pinned

    def is_pinned(self, storage: StorageRecord) -> bool:
        """By any process."""
        if storage.id in self.live:
            return True
        try:
            file = descriptors.open_file(self.path(storage))
        except FileNotFoundError:
            return False
        with file:
            is_held = not locks.try_flock(file, fcntl.LOCK_EX)
            fcntl.flock(file, fcntl.LOCK_UN)  # a child between fork and exec has a copy
        return is_held

    def _exists(self, entry: Entry) -> bool:
        return self._index.is_current(entry) or self._index.storage(entry.storage.id) is not None

    def _wait_for(self, file: FileIO) -> None:
        database = self._database
        with database.mutex:  # nothing waits inside a transaction
            seconds = 0 if database.is_busy else database.lock_timeout
        locks.flock(file, fcntl.LOCK_SH, seconds, "the tensor")


def needed_length(storage: StorageRecord) -> int:
    return storage.start + storage.capacity if storage.allocated and storage.size else 0
