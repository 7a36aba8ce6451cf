"""A store as one process has it open: its parts, wired together once per directory."""

import atexit
import os
import time
from contextlib import suppress
from weakref import WeakValueDictionary

from tensorwell_core.errors import InvalidArgument, TensorwellError
from tensorwell_core.handle import Usage
from tensorwell_core.memory import descriptors, host, pages
from tensorwell_core.memory.locks import KeyLock
from tensorwell_core.store.allocator import Allocator
from tensorwell_core.store.catalog import Catalog, create_database
from tensorwell_core.store.directory import Directory, read_note
from tensorwell_core.store.disk import Disk
from tensorwell_core.store.janitor import Janitor
from tensorwell_core.store.leases import Leases
from tensorwell_core.store.namespace import Namespace
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.receipts import Receipts
from tensorwell_core.store.reclaimer import POOL_IDLE_SECONDS, Reclaimer
from tensorwell_core.store.waiting import Waiters

_DEFAULT_LOCK_TIMEOUT = 30.0

_sites: WeakValueDictionary[tuple[str, str | None], "Site"] = WeakValueDictionary()


class Site:
    def __init__(self, path: str) -> None:
        self.directory = directory = Directory(path)
        with pages.reporting_full(path, 0):
            self.id = directory.keep_note("id", os.urandom(16).hex())
            create_database(directory)
            directory.make_file("claims")
            self.catalog = catalog = Catalog(directory, _lock_timeout())
            self.pins = Pins(catalog)
        self.janitor = Janitor(self._tidy_routinely)
        self.reclaimer = Reclaimer(catalog, self.pins, self.janitor.remind)
        self.receipts = Receipts(catalog)
        self.names = Namespace(
            catalog, self.pins, self.reclaimer, self.receipts, self.janitor.remind
        )
        self.disk = Disk(catalog, self.names)
        self.leases = Leases(catalog, self.reclaimer)
        self.allocator = Allocator(
            catalog, self.pins, self.reclaimer, self.disk, self.make_room, self.leases.shed_cache
        )
        self.waiters = Waiters(catalog)
        self.users = 0
        if not catalog.board.counter:
            catalog.write(self._initialise)
        self.remind_if_untidy()

    @staticmethod
    def open(path: str) -> "Site":
        site = _sites.get((path, read_note(path, "id")))
        if site is None:
            site = Site(path)
            site = _sites.setdefault((path, site.id), site)
        site.users += 1
        return site

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self.janitor.stop()
            self.leave()
            self.janitor.stop()
            self.catalog.disconnect()

    def leave(self) -> None:
        """Give back the pool: there may be nobody left to notice that it is idle."""
        with suppress(TensorwellError, OSError):
            if self._is_untidy():
                self.make_room()

    def set_capacity(self, capacity: int) -> None:
        self.catalog.write(setattr, self.catalog.board, "capacity", capacity)

    def key_lock(self) -> KeyLock:
        return KeyLock(descriptors.open_file(self.directory / "claims"))

    def remind_if_untidy(self) -> None:
        """Take on what other processes have left, in case they are gone."""
        if self._is_untidy():
            self.janitor.remind()

    def settle(self) -> None:
        """After a name has changed: make that durable if it is on disk, and free the old file."""
        if self.disk.settle():
            self.catalog.write(self.reclaimer.sweep)

    def tidy(self) -> None:
        """Unbind what has expired, and take back every storage that nobody has."""
        catalog = self.catalog
        if (self.names.next_expiry() or float("inf")) <= time.time():
            while catalog.write(self.names.expire):
                pass
        self.disk.settle()
        if self.reclaimer.has_loose() or catalog.board.sequence & 1:
            below = catalog.write(self.reclaimer.sweep)
            while below is not None:
                below = catalog.write(self.reclaimer.sweep, below=below)

    def make_room(self) -> None:
        self.tidy()
        self.catalog.write(self.reclaimer.drain_pool)

    def usage(self) -> Usage:
        self.tidy()
        [(named, held, pooled, disk, tensors, groups)] = self.catalog.rows(
            """SELECT ifnull(sum(size * (file IS NULL AND names > 0)), 0),
                      ifnull(sum(size * (file IS NULL AND names = 0 AND NOT pooled)), 0),
                      ifnull(sum(size * (pooled > 0)), 0),
                      ifnull(sum(size * (file IS NOT NULL)), 0),
                      (SELECT count(*) FROM names WHERE role != 'group'),
                      (SELECT count(*) FROM names WHERE role = 'group')
               FROM storages"""
        )
        capacity = self.catalog.board.capacity
        free = max(capacity - named - held, 0)
        return Usage(named + held, named, held, pooled, free, capacity, tensors, groups, disk)

    def _initialise(self) -> None:
        board = self.catalog.board
        if not board.counter:
            board.capacity = host.default_capacity(self.directory.path)
            board.ballast_spent = True  # so that the first allocation lays it down
            board.next_number()

    def _is_untidy(self) -> bool:
        killed_writer = bool(self.catalog.board.sequence & 1)
        return killed_writer or self.reclaimer.has_loose() or self.names.next_expiry() is not None

    def _tidy_routinely(self) -> bool:
        if read_note(self.directory.path, "id") != self.id:
            return False
        self.tidy()
        if self.reclaimer.has_loose():
            self.catalog.write(self.reclaimer.drain_pool, POOL_IDLE_SECONDS)
        return self._is_untidy()


def _lock_timeout() -> float:
    text = os.environ.get("TENSORWELL_LOCK_TIMEOUT") or _DEFAULT_LOCK_TIMEOUT
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise InvalidArgument(f"TENSORWELL_LOCK_TIMEOUT must be a number of seconds, not {text!r}")


@atexit.register
def _leave_all() -> None:
    for site in list(_sites.values()):
        if site.users and read_note(site.directory.path, "id") == site.id:
            site.leave()
