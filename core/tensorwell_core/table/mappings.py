"""One mapping of a table for all its users in a process, since making one costs many calls."""

import os
import threading
from functools import partial
from io import FileIO
from weakref import WeakValueDictionary

from tensorwell_core.handle import Handle
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.pin import damaged, pin_of
from tensorwell_core.memory.region import Region
from tensorwell_core.mutex import Mutex
from tensorwell_core.operations.context import Context
from tensorwell_core.table.mapped import MappedTable

_LINGER_SECONDS = 1.0
_MOST_VISITED = 64

_held: WeakValueDictionary[tuple[str, int], MappedTable] = WeakValueDictionary()


def held(engine: Context, handle: Handle) -> MappedTable:
    """A mapping that keeps the table alive, as do the rows that it lends."""
    key = (engine.store_id, handle.storage.id)
    if (table := _held.get(key)) is None:
        pin = pin_of(handle)
        memory = pin.writable(0, handle.storage.capacity)
        table = _held[key] = MappedTable(memory, pin.open, engine.lock_timeout)
    return table


class _Visited:
    """Mappings that stay for a moment after a request, but pin nothing: its handle does that."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._recent: dict[tuple[str, int], MappedTable] = {}
        self._older: dict[tuple[str, int], MappedTable] = {}
        self._mutex = Mutex()
        self._is_aging = False

    def __call__(self, engine: Context, handle: Handle) -> MappedTable:
        key = (engine.store_id, handle.storage.id)
        if table := self._recent.get(key):
            return table
        table = self._older.get(key) or _map_unpinned(handle, engine.lock_timeout)
        with self._mutex:
            if len(self._recent) < _MOST_VISITED:
                self._recent[key] = table
            if not self._is_aging:
                self._age_later()
        return table

    def _age_later(self) -> None:
        timer = threading.Timer(_LINGER_SECONDS, self._age)
        timer.name, timer.daemon = "tensorwell-tables", True
        timer.start()
        self._is_aging = True

    def _age(self) -> None:
        with self._mutex:
            self._older, self._recent, self._is_aging = self._recent, {}, False
            if self._older:
                self._age_later()


def _map_unpinned(handle: Handle, lock_seconds: float) -> MappedTable:
    open_file, nbytes = partial(_open, pin_of(handle).path), handle.storage.capacity
    with open_file() as file:
        memory = Region(file.fileno(), nbytes, shared=True).bytes(0, nbytes, writable=True)
    return MappedTable(memory, open_file, lock_seconds)


def _open(path: str) -> FileIO:
    try:
        return descriptors.open_file(path)
    except FileNotFoundError:
        raise damaged() from None


visited = _Visited()
os.register_at_fork(after_in_child=visited.reset)
